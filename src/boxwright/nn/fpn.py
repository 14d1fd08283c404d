"""A small feature pyramid network at strides 8, 16 and 32, over any backbone.

Lin et al., "Feature Pyramid Networks for Object Detection", 2017.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from boxwright.nn.backbones.base import PYRAMID_STRIDES, Backbone
from boxwright.nn.layers import ConvBlockFactory, InputNormalization, upsample_to

PYRAMID_CHANNELS = {"fast": (48, 96, 128), "accurate": (48, 128, 128)}  # by preset, from fine to coarse


class MultiScaleLaterals(nn.Module):
    """The lateral connections of a backbone that has a feature map at each pyramid stride."""

    def __init__(self, in_channels: Sequence[int], out_channels: Sequence[int], blocks: ConvBlockFactory) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(blocks.create_conv(*pair) for pair in zip(in_channels, out_channels, strict=True))

    def forward(self, image: Tensor, features: Sequence[Tensor]) -> list[Tensor]:
        return [lateral(level) for lateral, level in zip(self.laterals, features, strict=True)]


class SingleScaleLaterals(nn.Module):
    """Builds three levels from one coarse feature map. The finest comes from the pixels, to localize edges."""

    def __init__(self, in_channels: int, stride: int, out_channels: Sequence[int], blocks: ConvBlockFactory) -> None:
        super().__init__()
        fine_channels, middle_channels, coarse_channels = out_channels
        self.stride = stride
        self.pixels = nn.Sequential(
            InputNormalization(),
            blocks.create_conv(3, 16, kernel_size=4, stride=4, relu=True),
            blocks.create_conv(16, fine_channels, kernel_size=3, stride=2),
        )
        self.tokens = nn.Sequential(
            blocks.create_conv(in_channels, middle_channels), blocks.create_residual(middle_channels)
        )
        self.shrink = nn.Sequential(
            blocks.create_separable(middle_channels, coarse_channels, stride=2, relu=False),
            blocks.create_residual(coarse_channels, kernel_size=5),
        )

    def forward(self, image: Tensor, features: Sequence[Tensor]) -> list[Tensor]:
        middle = self.tokens(features[-1])
        if self.stride != 16:
            middle = F.interpolate(middle, ((image.shape[1] + 15) // 16, (image.shape[2] + 15) // 16), mode="bilinear")
        return [self.pixels(image), middle, self.shrink(middle)]


class FeaturePyramid(nn.Module):
    """Lateral connections and a top-down pathway. Returns three feature maps, from fine to coarse."""

    strides = PYRAMID_STRIDES

    def __init__(self, backbone: Backbone, out_channels: Sequence[int], blocks: ConvBlockFactory) -> None:
        super().__init__()
        self.levels: nn.Module
        if backbone.strides == PYRAMID_STRIDES:
            self.levels = MultiScaleLaterals(backbone.channels, out_channels, blocks)
        else:
            self.levels = SingleScaleLaterals(backbone.channels[-1], backbone.strides[-1], out_channels, blocks)
        self.narrow = nn.ModuleList(
            blocks.create_conv(out_channels[level + 1], out_channels[level]) for level in range(2)
        )
        self.blend = nn.ModuleList(blocks.create_residual(channels) for channels in out_channels)

    def forward(self, image: Tensor, features: Sequence[Tensor]) -> list[Tensor]:
        fine, middle, coarse = self.levels(image, features)
        coarse = self.blend[2](coarse)
        middle = self.blend[1](middle + upsample_to(self.narrow[1](coarse), middle))
        fine = self.blend[0](fine + upsample_to(self.narrow[0](middle), fine))
        return [fine, middle, coarse]
