"""Anchor-free YOLO: each cell of a three-level feature pyramid predicts one box and a score for each class."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boxwright.geometry import BoxCoder, centres, iou_loss
from boxwright.geometry.boxes import contains_points
from boxwright.nn.anchor_points import PyramidLevel, create_cell_boxes, flatten_levels, get_pyramid_levels
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.box_refiner import FEATURE_CHANNELS, VOTING_IOU, BoxRefiner, RefinementConfig
from boxwright.nn.discriminant import LinearDiscriminant
from boxwright.nn.fpn import PYRAMID_CHANNELS, FeaturePyramid
from boxwright.nn.layers import create_output_layer, select_block_factory
from boxwright.nn.losses import compute_quality_focal_loss
from boxwright.nn.network import Head, Options
from boxwright.nn.targets import Targets
from boxwright.nn.task_aligned_assigner import assign_targets, compute_balancing_weights

REFINEMENT_CONFIGS = {
    "fast": RefinementConfig(iteration_count=1, min_score=0.15, min_peak_fraction=0.9, use_voting=False),
    "accurate": RefinementConfig(iteration_count=2, min_score=0.1, min_peak_fraction=0.8, use_voting=True),
}
CELL_BOX_SIZE = 4  # in strides: the box that a cell predicts with zero deltas
BOX_CODER = BoxCoder(centre_weight=CELL_BOX_SIZE / 2)
PRIOR_PROBABILITY = 0.01  # the initial score, since nearly every cell is background
BOX_LOSS_WEIGHT = 2.0
REFINER_POSITIVE_FRACTION = 0.6  # The refiner's other training samples are drawn by predicted score.


@dataclass(frozen=True)
class YoloOptions(Options):
    discriminant: bool = False  # Adds a `LinearDiscriminant`. Unless it is given, training sets it for few images.


class YoloOutputs(NamedTuple):
    class_logits: tuple[Tensor, ...]  # (B, C, rows, columns) for each level
    box_deltas: tuple[Tensor, ...]  # (B, 4, rows, columns) for each level
    refiner_features: Tensor  # (B, FEATURE_CHANNELS, rows, columns) on the finest level


class YoloHead(Head[YoloOutputs]):
    """A decoupled head with task-aligned assignment, quality focal loss and box refinement."""

    def __init__(self, backbone: Backbone, class_count: int, preset: str, options: YoloOptions) -> None:
        super().__init__()
        level_channels = PYRAMID_CHANNELS[preset]
        blocks = select_block_factory(backbone.is_transformer)
        self.pyramid = FeaturePyramid(backbone, level_channels, blocks)
        self.class_towers = nn.ModuleList(blocks.create_separable(channels, channels) for channels in level_channels)
        self.box_towers = nn.ModuleList(blocks.create_separable(channels, channels) for channels in level_channels)
        self.class_outputs = nn.ModuleList(
            create_output_layer(channels, class_count, math.log(PRIOR_PROBABILITY)) for channels in level_channels
        )
        self.box_outputs = nn.ModuleList(create_output_layer(channels, 4, 0.0) for channels in level_channels)
        self.edge_map = blocks.create_separable(level_channels[0], FEATURE_CHANNELS, relu=False)
        self.refiner = BoxRefiner(self.pyramid.strides[0])
        self.discriminant = LinearDiscriminant(backbone.channels[-1], class_count) if options.discriminant else None
        self.refinement_config = REFINEMENT_CONFIGS[preset]
        if self.refinement_config.use_voting:  # Voting aligns an object's duplicates, so NMS can use a higher IoU.
            self.nms_iou = VOTING_IOU

    def forward(self, image: Tensor, *features: Tensor) -> YoloOutputs:
        feature_maps = self.pyramid(image, features)
        class_logits = _run_branch(self.class_towers, self.class_outputs, feature_maps)
        if self.discriminant and not self.training:  # In training it is nearly always right, so the towers would idle.
            class_logits = self.discriminant(features[-1], class_logits)
        return YoloOutputs(
            class_logits=class_logits,
            box_deltas=_run_branch(self.box_towers, self.box_outputs, feature_maps),
            refiner_features=self.edge_map(feature_maps[0]),
        )

    def get_class_specific_layers(self) -> list[nn.Module]:
        return list(self.class_outputs)

    def _create_cells(self, outputs: YoloOutputs) -> tuple[list[PyramidLevel], Tensor]:
        """Return the pyramid levels and the (N, 4) reference boxes of their cells."""
        levels = get_pyramid_levels(outputs.class_logits, self.pyramid.strides)
        return levels, create_cell_boxes(levels, CELL_BOX_SIZE, outputs.refiner_features.device)

    def decode_outputs(self, outputs: YoloOutputs) -> tuple[Tensor, Tensor]:
        _, cell_boxes = self._create_cells(outputs)
        scores = flatten_levels(outputs.class_logits).sigmoid()
        boxes = BOX_CODER.decode(flatten_levels(outputs.box_deltas), cell_boxes)
        peak_logits = [F.max_pool2d(level.amax(1, keepdim=True), 3, 1, 1) for level in outputs.class_logits]
        peak_scores = flatten_levels(peak_logits).sigmoid()
        return self.refiner.refine_candidates(
            outputs.refiner_features, boxes, scores, peak_scores, self.refinement_config
        )

    def compute_losses(self, outputs: YoloOutputs, targets: Targets) -> dict[str, Tensor]:
        levels, cell_boxes = self._create_cells(outputs)
        logits = flatten_levels(outputs.class_logits)
        box_deltas = flatten_levels(outputs.box_deltas)
        boxes = BOX_CODER.decode(box_deltas.detach(), cell_boxes)
        assignment = assign_targets(boxes, logits, cell_boxes, levels, targets)
        gt_indices, cell_indices, positive_scores = assignment
        batch_indices = targets.batch_indices[gt_indices]
        labels = targets.labels[gt_indices]
        positive_weights = compute_balancing_weights(assignment, targets)

        target_scores = torch.zeros_like(logits)
        target_scores[batch_indices, cell_indices, labels] = positive_scores
        class_weights = _compute_ignore_weights(logits, cell_boxes, targets)
        is_partially_labeled = None
        if targets.has_unlabeled_regions:
            is_unlabeled = targets.find_unlabeled_classes_on_grid(len(logits), cell_boxes, logits.shape[2])
            class_weights.masked_fill_(is_unlabeled, 0)
            is_partially_labeled = is_unlabeled.any(2)
        class_weights[batch_indices, cell_indices, labels] = positive_weights

        positive_boxes = BOX_CODER.decode(box_deltas[batch_indices, cell_indices], cell_boxes[cell_indices])
        box_losses = iou_loss(positive_boxes, targets.boxes[gt_indices], "giou")
        normalizer = positive_scores.sum().clamp(min=1)
        losses = {
            "class": (compute_quality_focal_loss(logits, target_scores) * class_weights).sum() / normalizer,
            "box": BOX_LOSS_WEIGHT * (box_losses * positive_scores * positive_weights).sum() / normalizer,
        }
        sampling_weights = _compute_refiner_sampling_weights(logits.detach(), target_scores, class_weights)
        return losses | self.refiner.compute_losses(
            outputs.refiner_features, boxes, sampling_weights, targets, is_partially_labeled
        )


def _run_branch(towers: nn.ModuleList, output_layers: nn.ModuleList, feature_maps: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(output(tower(level)) for tower, output, level in zip(towers, output_layers, feature_maps, strict=True))


def _compute_refiner_sampling_weights(logits: Tensor, target_scores: Tensor, class_weights: Tensor) -> Tensor:
    """Return (B, N) weights: a mixture of the positives and of the cells with high predicted scores."""
    positive_weights = _normalize_weights((target_scores * class_weights).amax(2))
    score_weights = _normalize_weights(logits.sigmoid().mul_(class_weights.sign()).amax(2).square())
    return REFINER_POSITIVE_FRACTION * positive_weights + (1 - REFINER_POSITIVE_FRACTION) * score_weights


def _normalize_weights(weights: Tensor) -> Tensor:
    return weights / weights.sum().clamp(min=1e-12)


def _compute_ignore_weights(logits: Tensor, cell_boxes: Tensor, targets: Targets) -> Tensor:
    """Return (B, N, C) weights that are 0 for a class in the cells inside an ignored box of that class, else 1."""
    ignored_indices = targets.is_ignored.nonzero()[:, 0]
    is_inside = contains_points(targets.boxes[ignored_indices, None], centres(cell_boxes), include_edges=False)
    box_indices, cell_indices = is_inside.nonzero().T
    gt_indices = ignored_indices[box_indices]
    weights = torch.ones_like(logits)
    weights[targets.batch_indices[gt_indices], cell_indices, targets.labels[gt_indices]] = 0
    return weights
