"""The interface of a backbone."""

from typing import Self

from torch import nn

from boxwright.artifacts.card import HubFile
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.onnx_graphs.weight_linking import LowRankUpdate

PYRAMID_STRIDES = (8, 16, 32)
TRANSFORMER_LR = 2e-5
BATCH_NORM_CNN_LR = 1.5e-3
UNNORMALIZED_CNN_LR = 5e-5  # VGG, AlexNet and ConvNeXt have no batch normalization to absorb large updates.


class Backbone(nn.Module):
    """Maps uint8 (B, H, W, 3) images to feature maps (B, channels[i], H / strides[i], W / strides[i])."""

    channels: tuple[int, ...]
    strides: tuple[int, ...]
    size_divisor: int  # The input height and width must be multiples of this.
    min_input_size = 1
    has_fixed_size = False  # The only valid input is `size_divisor` × `size_divisor`.
    is_transformer = False
    has_unmodified_weights = False  # The weights equal a pinned hub file, so checkpoints omit them.
    published_weights: HubFile | None = None  # that file, if exported graphs can refer to it
    has_adapters = False  # Fine-tuning changes only added parameters, which `has_unmodified_weights` does not cover.
    inherent_score_shift = 0.0  # noise in a model's scores even in float32, which the precision parity check tolerates
    from_scratch_lr: float | None = None  # for backbone and head, if the architecture has no pretrained weights

    @property
    def fine_tuning_lr(self) -> float:
        """The base learning rate for pretrained weights."""
        if self.is_transformer:
            return TRANSFORMER_LR
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in self.modules())
        return BATCH_NORM_CNN_LR if has_batch_norm else UNNORMALIZED_CNN_LR

    def require_convolutional(self, subject: str) -> None:
        """Raise if the backbone is a transformer or has a fixed input size. `subject` starts the message."""
        if self.is_transformer or self.has_fixed_size:
            raise BoxwrightError(
                f"{subject} needs a convolutional {format_parameter('backbone')} that accepts any input size, "
                "such as resnet18 or vgg16."
            )

    def unfreeze_layers(self) -> None:
        """Make the layers that benefit from fine-tuning trainable."""
        raise NotImplementedError

    def merge_adapters(self) -> Backbone:
        """Return an equivalent backbone whose adapters are part of its weights, for export."""
        return self

    def list_low_rank_updates(self) -> list[LowRankUpdate]:
        """Return the weights that `merge_adapters` changes."""
        return []

    def freeze(self) -> None:
        self.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep frozen batch normalization layers in evaluation mode."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and not module.weight.requires_grad:
                module.eval()
        return self
