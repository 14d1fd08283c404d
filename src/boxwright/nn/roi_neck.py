"""The neck of Fast and Faster R-CNN: the feature maps that all regions of an image are pooled from."""

from collections.abc import Sequence

from torch import Tensor, nn

from boxwright.nn.backbones.base import Backbone
from boxwright.nn.fpn import PYRAMID_CHANNELS, FeaturePyramid
from boxwright.nn.layers import select_block_factory

OUT_CHANNELS = {"fast": 48, "accurate": 96}  # by preset
SINGLE_LEVEL_STRIDE = 16


class RoiFeatureNeck(nn.Module):
    """Projects a feature pyramid, or the backbone level nearest to stride 16, to `out_channels` channels."""

    def __init__(self, backbone: Backbone, preset: str, use_pyramid: bool) -> None:
        super().__init__()
        blocks = select_block_factory(backbone.is_transformer)
        self.out_channels = OUT_CHANNELS[preset]
        self.pyramid = FeaturePyramid(backbone, PYRAMID_CHANNELS[preset], blocks) if use_pyramid else None
        nearest_stride = min(backbone.strides, key=lambda stride: abs(stride - SINGLE_LEVEL_STRIDE))
        self._level_index = backbone.strides.index(nearest_stride)
        self.strides = self.pyramid.strides if self.pyramid else (nearest_stride,)
        in_channels = PYRAMID_CHANNELS[preset] if self.pyramid else (backbone.channels[self._level_index],)
        self.outputs = nn.ModuleList(blocks.create_conv(count, self.out_channels, relu=True) for count in in_channels)

    def forward(self, image: Tensor, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        levels = self.pyramid(image, features) if self.pyramid else [features[self._level_index]]
        return tuple(output(level) for output, level in zip(self.outputs, levels, strict=True))
