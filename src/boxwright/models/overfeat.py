"""OverFeat (Sermanet et al., 2014): a sliding window with box regression, so a few scales and one shape suffice."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from msgspec import Meta
from torch import Tensor, nn

from boxwright.artifacts.tensor_names import SCORE_MAP
from boxwright.geometry import BoxCoder, area, centres, iou, iou_loss
from boxwright.geometry.boxes import build_boxes_from_centers
from boxwright.nn.anchor_points import flatten_levels
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.backbones.plain_cnn import ClassifierSpec
from boxwright.nn.layers import create_output_layer
from boxwright.nn.network import ExportSpec
from boxwright.nn.targets import Targets
from boxwright.nn.window_geometry import WindowGeometry
from boxwright.nn.windows import (
    FEATURE_STRIDE,
    WindowHead,
    WindowLogits,
    WindowOptions,
    create_classifier_layers,
    window_targets,
)

CLASSIFIER_SPEC = ClassifierSpec(pool_size=3, kernel_size=3, hidden_channels=(128, 128))
OBJECT_FRACTION = 0.55  # of the window size; the remainder is context
OBJECT_SIZE = OBJECT_FRACTION * CLASSIFIER_SPEC.pool_size * CLASSIFIER_SPEC.kernel_size * FEATURE_STRIDE  # in pixels
MIN_SCALE_COUNT = 6  # the paper's
TARGET_IOU_RANGE = (0.3, 0.55)
MAX_REGRESSOR_CHANNELS = 1024
BOX_CODER = BoxCoder(centre_weight=2)
BOX_LOSS_WEIGHT = 2.0


@dataclass(frozen=True)
class OverFeatOptions(WindowOptions):
    scales: Annotated[int, Meta(ge=1, le=32)] | None = None  # None: derived from the object sizes
    offsets: bool = True  # pool at every offset


class OverFeatOutputs(NamedTuple):
    logits: WindowLogits
    box_deltas: Tensor  # (B, 4, rows, columns), shared by all classes


class OverFeatHead(WindowHead[OverFeatOutputs]):
    export_spec = ExportSpec(extra_output_names=(SCORE_MAP,))
    nms_iou = 0.45

    def __init__(self, backbone: Backbone, class_count: int, preset: str, options: OverFeatOptions) -> None:
        super().__init__(
            backbone,
            class_count,
            CLASSIFIER_SPEC,
            use_offsets=options.offsets,
            use_padding=True,
            use_fine_levels=options.small_window,
        )
        hidden_channels = tuple(min(count, MAX_REGRESSOR_CHANNELS) for count in self.classifier_spec.hidden_channels)
        spec = self.classifier_spec._replace(hidden_channels=hidden_channels)
        hidden_layers = create_classifier_layers(self.channels, spec, options.offsets, not self.has_plain_backbone)
        self.regressor = nn.Sequential(*hidden_layers, create_output_layer(hidden_channels[-1], 4, 0.0))
        self.fine_tunes_backbone = options.should_fine_tune(backbone, preset)
        self.windows = WindowGeometry(
            window_size=self.window_size,
            stride=self.stride,
            object_size=OBJECT_FRACTION * self.window_size,
            scale_count=options.scales,
            aspect_ratios=(1.0,),
            min_scale_count=MIN_SCALE_COUNT,
        )

    def forward(self, image: Tensor, *features: Tensor) -> OverFeatOutputs:
        pooled = self.pool_features(features)
        return OverFeatOutputs(self.classify_windows(pooled), self.regressor(pooled))

    def _decode_boxes(self, outputs: OverFeatOutputs) -> Tensor:
        return BOX_CODER.decode(flatten_levels([outputs.box_deltas]), self.create_window_boxes(outputs.logits))

    def decode_outputs(self, outputs: OverFeatOutputs) -> tuple[Tensor, ...]:
        return self.score_boxes(outputs.logits, self._decode_boxes(outputs))

    def compute_losses(self, outputs: OverFeatOutputs, targets: Targets) -> dict[str, Tensor]:
        # Windows are matched to squares of the objects' areas, so that matching does not depend on the aspect ratio.
        squares = build_boxes_from_centers(centres(targets.boxes), area(targets.boxes).sqrt()[:, None])
        windows = self.create_window_boxes(outputs.logits)
        matches = window_targets(windows, len(outputs.box_deltas), replace(targets, boxes=squares), TARGET_IOU_RANGE)
        is_positive = matches.scores > 0
        boxes = self._decode_boxes(outputs)[is_positive]
        gt_boxes = targets.boxes[matches.gt_indices[is_positive]]
        weights = matches.scores[is_positive]
        # Scaling the target score by the IoU ranks well-localized boxes first.
        positive_scores = (weights * iou(boxes.detach(), gt_boxes)).clamp(min=1e-3)
        matches = matches._replace(scores=matches.scores.masked_scatter(is_positive, positive_scores))
        classification_loss = self.compute_class_loss(outputs.logits, matches, targets)
        regression_loss = BOX_LOSS_WEIGHT * (weights * iou_loss(boxes, gt_boxes, "giou")).sum()
        return {"class": classification_loss, "box": regression_loss / weights.sum().clamp(min=1)}
