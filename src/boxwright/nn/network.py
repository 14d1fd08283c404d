"""The network of every family: a backbone, and a head on its feature maps."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta
from torch import Tensor, nn

from boxwright.artifacts.tensor_names import IMAGE
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.targets import Targets

PositiveFloats = Annotated[tuple[Annotated[float, Meta(gt=0, le=1e4)], ...], Meta(min_length=1, max_length=16)]


@dataclass(frozen=True)
class Options:
    """The hyperparameters of a family. Field names are the option names stored in the model card."""


@dataclass(frozen=True, kw_only=True)
class ExportSpec:
    """The inputs and outputs of a head's ONNX graphs."""

    input_name: str = IMAGE
    takes_proposals: bool = False  # The decoding graph calls `decode_proposals` instead of `decode_outputs`.
    extra_output_names: tuple[str, ...] = ()  # decoded outputs after the boxes and scores
    is_batched: bool = False  # The graphs have a dynamic batch axis.
    has_masks: bool = False  # A graph that runs after NMS calls `predict_masks`.


class Head[Outputs = Any](nn.Module):
    """A detection head. `forward(image, *features)` returns `Outputs`, a NamedTuple of tensors.

    `forward` may run in reduced precision. Decoding and losses run in float32.
    """

    export_spec = ExportSpec()
    nms_iou = 0.6
    voting_iou = 0.0  # of box voting on the host, after NMS; 0 for none
    has_region_layers = False  # `compute_losses` runs layers, which may use reduced precision as in `forward`.
    fine_tunes_backbone = True  # False: a pretrained backbone stays frozen.
    min_step_count = 0  # The planner reduces the input size until this many steps fit in the time budget.

    def decode_outputs(self, outputs: Outputs) -> tuple[Tensor, ...]:
        """Decode one image into boxes, scores, and the tensors of `export_spec.extra_output_names`.

        Boxes are (1, N, 4) or (1, N, C, 4) in input pixels, and scores are (1, N, C).
        """
        raise NotImplementedError

    def decode_proposals(self, outputs: Outputs, proposals: Tensor) -> tuple[Tensor, ...]:
        """Decode one image's (N, 4) external proposals into (1, N, C, 4) boxes and (1, N, C) scores."""
        raise NotImplementedError

    def predict_masks(self, outputs: Outputs, boxes: Tensor, labels: Tensor) -> Tensor:
        """Return (K, m, m) mask probabilities, each spanning one of the (K, 4) boxes."""
        raise NotImplementedError

    def compute_losses(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        """Return the weighted scalar losses of a batch by name."""
        raise NotImplementedError

    def get_yolo_modules(self) -> dict[str, str]:
        """Map the path of each module that can start from a YOLO head's weights to its path in that head."""
        return {}

    def get_class_specific_layers(self) -> list[nn.Module]:
        """Return the layers whose parameters have a block of rows for each class."""
        raise NotImplementedError


class Network(nn.Module):
    """Maps uint8 (B, H, W, 3) images to the head's outputs."""

    def __init__(self, backbone: Backbone, head: Head) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, image: Tensor) -> Any:
        return self.head(image, *self.backbone(image))
