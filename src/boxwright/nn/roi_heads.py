"""The RoI head of R-CNN, Fast R-CNN and Faster R-CNN, which predicts a region's class and box deltas."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import torch
from msgspec import Meta
from torch import Tensor, nn

from boxwright.geometry import BoxCoder
from boxwright.nn.losses import box_loss, class_loss, merge_unlabeled_into_background
from boxwright.nn.network import Head, Options
from boxwright.nn.pooling import Pooling, pool_regions
from boxwright.nn.sampling import SampledProposals, SamplerConfig
from boxwright.nn.targets import Targets
from boxwright.proposals.modes import MAX_PROPOSALS, SearchMode

ROI_BOX_CODER = BoxCoder(10, 5)  # These weights give typical deltas a standard deviation of about 1.
BACKGROUND_BIAS = 2.0
MIN_ROI_STEP_COUNT = 700  # A randomly initialized RoI head converges slowly.

Fraction = Annotated[float, Meta(ge=0, le=1)]


@dataclass(frozen=True)
class RoiOptions(Options):
    hidden: Annotated[int, Meta(ge=0, le=8)] = 2  # number of hidden layers
    width: Annotated[int, Meta(ge=1, le=8192)] = 256  # units per hidden layer
    examples: Annotated[int, Meta(ge=2, le=4096)] = 48  # sampled proposals per image
    positive_share: Fraction = 0.25
    positive_iou: Fraction = 0.5
    least_iou: Fraction = 0.0  # minimum IoU of a negative

    @property
    def sampler_config(self) -> SamplerConfig:
        return SamplerConfig(
            batch_size_per_image=self.examples,
            positive_fraction=self.positive_share,
            positive_iou=self.positive_iou,
            negative_iou_range=(self.least_iou, self.positive_iou),
        )


@dataclass(frozen=True)
class PoolingOptions(RoiOptions):
    pyramid: bool = True
    pooling: Pooling = "align"
    grid: Annotated[int, Meta(ge=1, le=32)] = 7  # output size of RoI pooling
    box_weight: Annotated[float, Meta(ge=0)] = 1.0
    beta: Annotated[float, Meta(ge=0)] = 1 / 9  # of the smooth L1 loss


@dataclass(frozen=True)
class ExternalProposalOptions(RoiOptions):
    search: SearchMode = "fast"
    proposals: Annotated[int, Meta(ge=1, le=MAX_PROPOSALS)] | None = None  # None: chosen by the planner
    negative_iou: Fraction = 0.3  # maximum IoU of an SVM negative
    ridge_iou: Annotated[float, Meta(gt=0, le=1)] = 0.6  # minimum IoU of a ridge regression sample


class RoiPredictions(NamedTuple):
    logits: Tensor  # (K, 1 + C), background first
    box_deltas: Tensor  # (K, C, 4)
    layer_features: Sequence[Tensor]  # each (K, D): the pooled features, then the output of each hidden layer


class RoiHead(nn.Module):
    """Fully connected layers on pooled features. The box regressor reads layer `box_layer`, by default the last."""

    def __init__(self, in_features: int, class_count: int, options: RoiOptions, box_layer: int | None = None) -> None:
        super().__init__()
        self.widths = [in_features] + [options.width] * options.hidden
        self.layer = self.resolve_layer_index(box_layer)
        self.hidden = nn.ModuleList(
            nn.Sequential(nn.Linear(in_width, out_width), nn.LayerNorm(out_width), nn.ReLU())
            for in_width, out_width in pairwise(self.widths)
        )
        self.background = nn.Linear(self.widths[-1], 1)
        self.classes = nn.Linear(self.widths[-1], class_count)
        self.offsets = nn.Linear(self.widths[self.layer], 4 * class_count)
        nn.init.constant_(self.background.bias, BACKGROUND_BIAS)
        for parameter in self.offsets.parameters():  # An untrained regressor leaves the proposals unchanged.
            nn.init.zeros_(parameter)

    def resolve_layer_index(self, layer_index: int | None) -> int:
        """Return a valid index into `RoiPredictions.layer_features`. None selects the last layer."""
        last_index = len(self.widths) - 1
        return last_index if layer_index is None else min(layer_index, last_index)

    def forward(self, pooled: Tensor) -> RoiPredictions:
        features = [pooled.flatten(1).float()]
        for layer in self.hidden:
            features.append(layer(features[-1]))
        logits = torch.cat([self.background(features[-1]), self.classes(features[-1])], 1)
        box_deltas = self.offsets(features[self.layer]).view(-1, self.classes.out_features, 4)
        return RoiPredictions(logits.float(), box_deltas.float(), features)

    def get_class_specific_layers(self) -> list[nn.Module]:
        return [self.classes, self.offsets]


class PoolingRoiHead(RoiHead):
    """The RoI head of Fast and Faster R-CNN, which pools its input from feature maps."""

    def __init__(self, channels: int, strides: Sequence[int], class_count: int, options: PoolingOptions) -> None:
        super().__init__(channels * options.grid**2, class_count, options)
        self.strides = strides
        self.options = options

    def predict_regions(
        self, feature_maps: Sequence[Tensor], boxes: Tensor, batch_indices: Tensor | None = None
    ) -> RoiPredictions:
        """Pool and classify (K, 4) boxes in input pixels. By default they all belong to the first image."""
        if batch_indices is None:
            batch_indices = torch.zeros_like(boxes[:, 0])
        options = self.options
        return self(pool_regions(feature_maps, self.strides, batch_indices, boxes, options.grid, options.pooling))


class ExternalProposalHead[Outputs = Any](Head[Outputs]):
    """A head whose proposals come from selective search."""

    nms_iou = 0.4
    options: ExternalProposalOptions
    roi: RoiHead

    def predict_regions(self, outputs: Outputs, proposals: Tensor) -> RoiPredictions:
        """Run the RoI head on the (K, 4) proposals of one image."""
        raise NotImplementedError


def decode_roi_predictions(predictions: RoiPredictions, proposals: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (1, K, C, 4) boxes and (1, K, C) scores of (K, 4) proposals."""
    boxes = ROI_BOX_CODER.decode(predictions.box_deltas, proposals[:, None])
    return boxes[None], predictions.logits.softmax(1)[None, :, 1:]


def compute_roi_losses(
    predictions: RoiPredictions, sample: SampledProposals, targets: Targets, options: PoolingOptions
) -> dict[str, Tensor]:
    """Return the multi-task loss of Fast R-CNN (Girshick, 2015, section 2.3)."""
    is_positive = sample.is_positive
    labels = targets.labels[sample.gt_indices]
    target_deltas = ROI_BOX_CODER.encode(targets.boxes[sample.gt_indices], sample.boxes[is_positive])
    box_deltas = predictions.box_deltas[is_positive.nonzero()[:, 0], labels]
    logits = predictions.logits
    if targets.has_unlabeled_regions:
        is_unlabeled = targets.find_unlabeled_classes(sample.batch_indices, sample.boxes, logits.shape[1] - 1)
        logits = merge_unlabeled_into_background(logits, is_unlabeled, is_positive)
    classification_loss = class_loss(logits, is_positive, labels)
    regression_loss = box_loss(box_deltas, target_deltas, sampled=len(is_positive), beta=options.beta)
    return {"class": classification_loss, "box": options.box_weight * regression_loss}
