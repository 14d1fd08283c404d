"""R-CNN (Girshick et al., 2014): a CNN on each warped proposal, with SVM classifiers and ridge box regression."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from boxwright.artifacts.tensor_names import CROPS
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.losses import class_loss, merge_unlabeled_into_background
from boxwright.nn.network import ExportSpec
from boxwright.nn.roi_heads import (
    ExternalProposalHead,
    ExternalProposalOptions,
    Fraction,
    RoiHead,
    RoiPredictions,
    decode_roi_predictions,
)
from boxwright.nn.sampling import SamplerConfig
from boxwright.nn.targets import Targets

GROUND_TRUTH_IOU = 0.999  # Only a ground-truth box reaches this IoU with itself.
VOTING_IOU = 0.5


@dataclass(frozen=True)
class RcnnOptions(ExternalProposalOptions):
    examples: Annotated[int, Meta(ge=2, le=4096)] = 4
    hidden: Annotated[int, Meta(ge=0, le=8)] = 1
    positive_share: Fraction = 0.5
    crop: Annotated[int, Meta(ge=64, le=512)] | None = None  # in pixels; None: chosen by the planner
    context: Annotated[float, Meta(ge=0, le=0.4)] = 16 / 227
    grid: Annotated[int, Meta(ge=1, le=16)] = 2  # output size of the average pooling of the last feature map
    layer: Annotated[int, Meta(ge=0)] | None = None  # the layer that the SVMs read; None: the last
    box_layer: Annotated[int, Meta(ge=0)] = 0  # the regressor's layer; classification layers discard position
    ridge_iou: Annotated[float, Meta(gt=0, le=1)] = 0.4
    finetune: Literal["proposals", "truth", "none"] = "proposals"
    classifier: Literal["svm", "softmax"] = "svm"
    regression: bool = True
    voting: bool = False  # Unless it is given, training sets it.

    @property
    def sampler_config(self) -> SamplerConfig:
        config = super().sampler_config
        if self.finetune != "truth":
            return config
        return config._replace(positive_iou=GROUND_TRUTH_IOU, negative_iou_range=(self.least_iou, self.negative_iou))


class RcnnOutputs(NamedTuple):
    crop_features: Tensor  # (K, D)


class RcnnHead(ExternalProposalHead[RcnnOutputs]):
    """Its batch axis indexes crops, not images."""

    export_spec = ExportSpec(input_name=CROPS, takes_proposals=True)
    options: RcnnOptions

    def __init__(self, backbone: Backbone, class_count: int, preset: str, options: RcnnOptions) -> None:
        super().__init__()
        backbone.require_convolutional("The family rcnn")
        self.voting_iou = VOTING_IOU if options.voting else 0.0
        uses_svms = options.classifier == "svm"
        self.fine_tunes_backbone = options.finetune != "none"
        self.has_gradient_stage = self.fine_tunes_backbone or not uses_svms
        # Without a gradient stage, hidden layers would keep their random weights.
        self.options = options if self.has_gradient_stage else replace(options, hidden=0)
        # A mobile network's last feature map has a large constant component, which would slow down training.
        self.standardise = nn.BatchNorm2d(backbone.channels[-1], affine=False)
        self.roi = RoiHead(backbone.channels[-1] * options.grid**2, class_count, self.options, options.box_layer)
        self.svm_layer = self.roi.resolve_layer_index(options.layer)
        self.svms = nn.Linear(self.roi.widths[self.svm_layer], class_count) if uses_svms else None

    def forward(self, crops: Tensor, *features: Tensor) -> RcnnOutputs:
        return RcnnOutputs(_pool_to_grid(self.standardise(features[-1]), self.options.grid).flatten(1))

    def get_class_specific_layers(self) -> list[nn.Module]:
        layers = self.roi.get_class_specific_layers()
        if self.svms:
            layers.append(self.svms)
        return layers

    def predict_regions(self, outputs: RcnnOutputs, proposals: Tensor) -> RoiPredictions:
        return self.roi(outputs.crop_features)

    def decode_proposals(self, outputs: RcnnOutputs, proposals: Tensor) -> tuple[Tensor, ...]:
        predictions = self.predict_regions(outputs, proposals)
        boxes, scores = decode_roi_predictions(predictions, proposals)
        if self.svms:
            scores = self.svms(predictions.layer_features[self.svm_layer]).sigmoid()[None]
        return boxes, scores

    def compute_losses(self, outputs: RcnnOutputs, targets: Targets) -> dict[str, Tensor]:
        """Return the classification loss. A positive crop has one object. Box regression is fitted in a later stage."""
        logits = self.roi(outputs.crop_features).logits
        is_positive = torch.zeros(len(logits), dtype=torch.bool, device=logits.device)
        is_positive[targets.batch_indices] = True
        if targets.has_unlabeled_regions:  # Each region spans its whole crop.
            is_unlabeled = torch.zeros_like(logits[:, 1:], dtype=torch.bool)
            is_unlabeled[targets.unlabeled_batch_indices, targets.unlabeled_labels] = True
            logits = merge_unlabeled_into_background(logits, is_unlabeled, is_positive)
        return {"class": class_loss(logits, is_positive, targets.labels)}


def _pool_to_grid(feature_map: Tensor, grid_size: int) -> Tensor:
    """Average with overlapping kernels of one size: the ONNX exporter has adaptive pooling only for divisible sizes."""
    map_sizes = [int(size) for size in feature_map.shape[2:]]
    if min(map_sizes) < grid_size:
        return F.interpolate(feature_map, (grid_size, grid_size), mode="bilinear")
    strides = [size // grid_size for size in map_sizes]
    kernel_sizes = [size - (grid_size - 1) * stride for size, stride in zip(map_sizes, strides, strict=True)]
    return F.avg_pool2d(feature_map, kernel_sizes, strides)
