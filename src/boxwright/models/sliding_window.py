"""The sliding window detector: classify every window on every level of an image pyramid.

The window is the predicted box. Other sizes and aspect ratios come from resizing the image.
"""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta
from torch import Tensor

from boxwright.artifacts.tensor_names import SCORE_MAP
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.backbones.plain_cnn import ClassifierSpec
from boxwright.nn.network import ExportSpec, PositiveFloats
from boxwright.nn.targets import Targets
from boxwright.nn.window_geometry import WindowGeometry
from boxwright.nn.windows import FEATURE_STRIDE, WindowHead, WindowLogits, WindowOptions, window_targets

CLASSIFIER_SPEC = ClassifierSpec(pool_size=2, kernel_size=3, hidden_channels=(128, 128))
OBJECT_SIZE = CLASSIFIER_SPEC.pool_size * CLASSIFIER_SPEC.kernel_size * FEATURE_STRIDE  # in pixels
TARGET_IOU_RANGE = (0.4, 0.75)


@dataclass(frozen=True)
class SlidingWindowOptions(WindowOptions):
    scales: Annotated[int, Meta(ge=1, le=32)] | None = None  # None: derived from the object sizes
    aspects: PositiveFloats | None = None  # height / width; None: derived from the object shapes


class SlidingWindowHead(WindowHead[WindowLogits]):
    export_spec = ExportSpec(extra_output_names=(SCORE_MAP,), is_batched=True)
    nms_iou = 0.3

    def __init__(self, backbone: Backbone, class_count: int, preset: str, options: SlidingWindowOptions) -> None:
        super().__init__(
            backbone,
            class_count,
            CLASSIFIER_SPEC,
            use_offsets=True,
            use_padding=False,
            use_fine_levels=options.small_window,
        )
        self.fine_tunes_backbone = options.should_fine_tune(backbone, preset)
        self.windows = WindowGeometry(
            window_size=self.window_size,
            stride=self.stride,
            object_size=self.window_size,
            scale_count=options.scales,
            aspect_ratios=options.aspects,
        )

    def forward(self, image: Tensor, *features: Tensor) -> WindowLogits:
        return self.classify_windows(self.pool_features(features))

    def decode_outputs(self, outputs: WindowLogits) -> tuple[Tensor, ...]:
        return self.score_boxes(outputs, self.create_window_boxes(outputs).expand(outputs.classes.shape[0], -1, 4))

    def compute_losses(self, outputs: WindowLogits, targets: Targets) -> dict[str, Tensor]:
        """Return the class loss of a batch of single windows, or of pyramid crops for hard negative mining."""
        matches = window_targets(self.create_window_boxes(outputs), len(outputs.classes), targets, TARGET_IOU_RANGE)
        return {"class": self.compute_class_loss(outputs, matches, targets)}
