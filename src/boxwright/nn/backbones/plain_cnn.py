"""The two networks of OverFeat (Sermanet et al., 2014), and a small unpadded CNN. None has pretrained weights."""

from math import prod
from typing import NamedTuple

from torch import Tensor, nn

from boxwright.nn.backbones.base import Backbone
from boxwright.nn.layers import InputNormalization


class LayerSpec(NamedTuple):
    """A convolution with a ReLU, or a max pooling layer if `out_channels` is None."""

    out_channels: int | None
    kernel_size: int
    stride: int = 1
    padding: int = 0


class ClassifierSpec(NamedTuple):
    """A window classifier: max pooling, then fully connected layers implemented as convolutions."""

    pool_size: int
    kernel_size: int  # of the first layer; the others are 1×1
    hidden_channels: tuple[int, ...]


POOL_2 = LayerSpec(None, 2, 2)
POOL_3 = LayerSpec(None, 3, 3)
CONV_512 = LayerSpec(512, 3, padding=1)
CONV_1024 = LayerSpec(1024, 3, padding=1)

ARCHITECTURES = {
    "overfeat-fast": (
        [LayerSpec(96, 11, 4), POOL_2, LayerSpec(256, 5), POOL_2, CONV_512, CONV_1024, CONV_1024],
        ClassifierSpec(2, 6, (3072, 4096)),
    ),
    "overfeat-accurate": (
        [LayerSpec(96, 7, 2), POOL_3, LayerSpec(256, 7), POOL_2, CONV_512, CONV_512, CONV_1024, CONV_1024],
        ClassifierSpec(3, 5, (4096, 4096)),
    ),
    "unpadded": (
        [LayerSpec(24, 5, 2), POOL_2, LayerSpec(48, 3), POOL_2, LayerSpec(96, 3)],
        ClassifierSpec(2, 3, (256, 128)),
    ),
}


def create_conv_relu(
    in_channels: int, out_channels: int, kernel_size: int, *, stride: int = 1, padding: int = 0, dilation: int = 1
) -> list[nn.Module]:
    """Create a convolution and a ReLU, with the Kaiming initialization that a network without normalization needs."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return [convolution, nn.ReLU()]


class PlainCnn(Backbone):
    """A CNN whose unpadded feature map is smaller than input / stride, so only the window families can use it."""

    size_divisor = 1
    from_scratch_lr = 5e-4

    def __init__(self, name: str) -> None:
        super().__init__()
        layer_specs, self.classifier_spec = ARCHITECTURES[name]
        self.normalize = InputNormalization()
        self.layers = nn.Sequential()
        in_channels = 3
        for out_channels, kernel_size, stride, padding in layer_specs:
            if out_channels is None:
                self.layers.append(nn.MaxPool2d(kernel_size))
            else:
                convolution = create_conv_relu(in_channels, out_channels, kernel_size, stride=stride, padding=padding)
                self.layers.extend(convolution)
                in_channels = out_channels
        self.channels = (in_channels,)
        self.strides = (prod(spec.stride for spec in layer_specs),)
        self.min_input_size = self.classifier_spec.pool_size * self.classifier_spec.kernel_size
        for spec in reversed(layer_specs):
            self.min_input_size = (self.min_input_size - 1) * spec.stride + spec.kernel_size - 2 * spec.padding

    def unfreeze_layers(self) -> None:
        self.requires_grad_(True)

    def forward(self, image: Tensor) -> tuple[Tensor]:
        return (self.layers(self.normalize(image)),)
