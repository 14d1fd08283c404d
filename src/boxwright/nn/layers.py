"""Small convolutional blocks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class ChannelNorm(nn.LayerNorm):
    """Layer normalization over the channels of a (B, C, H, W) feature map."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Residual(nn.Sequential):
    """A sequence of layers with an identity shortcut."""

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


@dataclass(frozen=True)
class ConvBlockFactory:
    """Creates convolutional blocks that share one type of normalization layer."""

    norm_layer: Callable[[int], nn.Module]

    def create_conv(
        self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, relu: bool = False
    ) -> nn.Sequential:
        """Create a convolution, a normalization layer and an optional ReLU. Only 3×3 kernels are padded."""
        padding = 1 if kernel_size == 3 else 0
        convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        block = nn.Sequential(convolution, self.norm_layer(out_channels))
        if relu:
            block.append(nn.ReLU(inplace=self.norm_layer is nn.BatchNorm2d))
        return block

    def create_separable(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, relu: bool = True
    ) -> nn.Sequential:
        """Create a depthwise convolution followed by a pointwise block."""
        padding = kernel_size // 2
        depthwise = nn.Conv2d(in_channels, in_channels, kernel_size, stride, padding, groups=in_channels, bias=False)
        return nn.Sequential(depthwise, *self.create_conv(in_channels, out_channels, relu=relu))

    def create_residual(self, channels: int, kernel_size: int = 3) -> Residual:
        """Create two depthwise separable blocks with an identity shortcut."""
        return Residual(
            self.create_separable(channels, channels, kernel_size),
            self.create_separable(channels, channels, relu=False),
        )


def select_block_factory(is_transformer: bool) -> ConvBlockFactory:
    """Select the blocks for a backbone.

    Batch normalization folds into the convolutions at export. A transformer's feature statistics vary too much between
    images for it, so those get layer normalization.
    """
    return ConvBlockFactory(ChannelNorm if is_transformer else nn.BatchNorm2d)


def create_output_layer(in_channels: int, out_channels: int, bias: float) -> nn.Conv2d:
    """Create a 1×1 convolution whose initial output is close to `bias`."""
    layer = nn.Conv2d(in_channels, out_channels, 1)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.get_parameter("bias"), bias)
    return layer


class InputNormalization(nn.Module):
    """Converts uint8 (B, H, W, 3) to standardized float (B, 3, H, W) in channels-last memory format."""

    mean: Tensor
    inverse_std: Tensor

    def __init__(self, mean: tuple[float, ...] = IMAGENET_MEAN, std: tuple[float, ...] = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("inverse_std", 1 / (255 * torch.tensor(std).view(1, 3, 1, 1)), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():  # Runtimes fold this form into the first convolution.
            return (image.permute(0, 3, 1, 2).float() - self.mean) * self.inverse_std
        # PyTorch broadcasts several times faster over whole rows than over three channels.
        row_mean = self.mean.flatten().repeat(image.shape[2])
        row_inverse_std = self.inverse_std.flatten().repeat(image.shape[2])
        normalized_rows = image.flatten(2).float().sub_(row_mean).mul_(row_inverse_std)
        return normalized_rows.view(image.shape).permute(0, 3, 1, 2)


def upsample_to(coarse: Tensor, fine: Tensor) -> Tensor:
    """Upsample `coarse` by 2 and crop it to the size of `fine`, which may be odd."""
    return F.interpolate(coarse, scale_factor=2.0)[..., : fine.shape[-2], : fine.shape[-1]]
