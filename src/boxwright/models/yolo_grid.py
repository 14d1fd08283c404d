"""The original YOLO: the cell of an S×S grid that contains an object's center predicts its box and class.

The localizer is the case S = 1. Redmon et al., "You Only Look Once: Unified, Real-Time Object Detection", 2016.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from boxwright.artifacts.tensor_names import GRID, SCORE_MAP
from boxwright.geometry import centres, iou_loss, sides
from boxwright.geometry.boxes import build_boxes_from_centers, contains_points
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.grid_vectors import (
    BOX_LOSS_WEIGHT,
    GridLoss,
    create_cell_coordinates,
    grid_boxes,
    grid_losses,
    grid_target,
)
from boxwright.nn.layers import create_output_layer, select_block_factory, upsample_to
from boxwright.nn.losses import compute_negative_weights
from boxwright.nn.network import ExportSpec, Head, Options
from boxwright.nn.pooling import get_map_size
from boxwright.nn.targets import Targets

CHANNELS = 128
POINTS_PER_SIDE = 28  # Features are resized to about this size, for any input aspect ratio.
MAX_VOTE_LOSS_GRID_SIZE = 4
INITIAL_EDGE_DISTANCE = 0.15  # from a point to the edges of its box, as a fraction of the image


@dataclass(frozen=True)
class LocalizerOptions(Options):
    loss: GridLoss = "logistic"


@dataclass(frozen=True)
class GridOptions(LocalizerOptions):
    grid: Annotated[int, Meta(ge=1, le=64)] = 7
    boxes: Annotated[int, Meta(ge=1, le=16)] = 1  # per cell


class GridOutputs(NamedTuple):
    votes: Tensor  # (N, 6 B, size, size): for each box, a weight logit, an objectness logit and 4 log edge distances
    class_logits: Tensor  # (N, C, size, size)
    image_size: Tensor  # (2,) width and height in pixels


def compute_cell_size(grid_size: int) -> int:
    """Return the number of points along each side of a cell."""
    return math.ceil(POINTS_PER_SIDE / grid_size)


class GridHead(Head[GridOutputs]):
    """Each cell is a weighted vote of its points, which needs less data than the paper's fully connected layers."""

    export_spec = ExportSpec(extra_output_names=(SCORE_MAP, GRID))
    nms_iou = 0.45

    def __init__(self, backbone: Backbone, class_count: int, preset: str, options: GridOptions) -> None:
        super().__init__()
        blocks = select_block_factory(backbone.is_transformer)
        self.options = options
        self.cell_size = compute_cell_size(options.grid)
        self.laterals = nn.ModuleList(blocks.create_conv(channels, CHANNELS) for channels in backbone.channels[-2:])
        self.near = blocks.create_residual(CHANNELS)
        self.far = nn.Sequential(
            blocks.create_separable(CHANNELS, CHANNELS, stride=2),
            blocks.create_residual(CHANNELS, kernel_size=5),
            blocks.create_residual(CHANNELS, kernel_size=5),
        )
        self.blend = blocks.create_residual(CHANNELS)
        self.votes = create_output_layer(CHANNELS, 6 * options.boxes, 0.0)
        self.classes = create_output_layer(CHANNELS, class_count, 0.0)

    def forward(self, image: Tensor, *features: Tensor) -> GridOutputs:
        size = self.cell_size * self.options.grid
        resized_levels = (
            F.interpolate(lateral(level), (size, size), mode="bilinear")
            for lateral, level in zip(self.laterals, features[-2:], strict=True)
        )
        fused = self.near(sum(resized_levels))
        fused = self.blend(fused + upsample_to(self.far(fused), fused))
        return GridOutputs(self.votes(fused), self.classes(fused), get_map_size(image.permute(0, 3, 1, 2)))

    def get_yolo_modules(self) -> dict[str, str]:
        return {"laterals.0": "pyramid.levels.tokens.0", "near": "pyramid.levels.tokens.1", "blend": "pyramid.blend.1"}

    def get_class_specific_layers(self) -> list[nn.Module]:
        return [self.classes]

    def _group_by_cell(self, point_map: Tensor, group_count: int) -> Tensor:
        """Rearrange (N, groups × K, size, size) to (N, S, S, groups, points per cell, K)."""
        axis_shape = (self.options.grid, self.cell_size)
        group_channels = int(point_map.shape[1]) // group_count
        cells = point_map.float().reshape(-1, group_count, group_channels, *axis_shape, *axis_shape)
        return cells.permute(0, 3, 5, 1, 4, 6, 2).flatten(4, 5)

    def _decode_votes(self, votes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the position of each point in its cell and the box that it predicts, both in units of cells."""
        points = (create_cell_coordinates(self.cell_size, votes.device).reshape(-1, 2) + 0.5) / self.cell_size
        distances = self.options.grid * INITIAL_EDGE_DISTANCE * votes[..., 2:].clamp(max=3).exp()
        return points, torch.cat([points - distances[..., :2], points + distances[..., 2:]], 5)

    def _aggregate_votes(self, outputs: GridOutputs) -> tuple[Tensor, Tensor]:
        """Return (N, S, S, B, 5) vectors `[p, x, y, h, w]` with `p` as a logit, and (N, S, S, C) class logits."""
        grid_size = self.options.grid
        votes = self._group_by_cell(outputs.votes, self.options.boxes)
        weights = votes[..., :1].softmax(4)
        _, point_boxes = self._decode_votes(votes)
        boxes = (weights * point_boxes).sum(4)
        objectness_logits = (weights * votes[..., 1:2]).sum(4) - 2 * math.log(grid_size)  # prior: most cells are empty
        class_logits = (weights.mean(3) * self._group_by_cell(outputs.class_logits, 1)[:, :, :, 0]).sum(3)
        return torch.cat([objectness_logits, centres(boxes), sides(boxes)[..., [1, 0]] / grid_size], 4), class_logits

    def decode_outputs(self, outputs: GridOutputs) -> tuple[Tensor, ...]:
        vectors, class_logits = self._aggregate_votes(outputs)
        objectness = vectors[..., :1].sigmoid()
        class_probabilities = class_logits.softmax(3)
        scores = objectness * class_probabilities[:, :, :, None]
        score_map = scores.amax(3)
        if self.options.grid == 1:  # The localizer reports only its highest-scoring class.
            scores = scores * (scores == scores.amax(4, keepdim=True))
        box_vectors = torch.cat([objectness, vectors[..., 1:]], 4).flatten(3)
        grid = torch.cat([box_vectors, class_probabilities], 3)
        boxes = grid_boxes(vectors) * outputs.image_size.repeat(2)
        return boxes.flatten(1, 3), scores.flatten(1, 3), score_map, grid

    def compute_losses(self, outputs: GridOutputs, targets: Targets) -> dict[str, Tensor]:
        target = self._encode_targets(outputs, targets, ~targets.is_ignored)
        negative_weights = self._encode_targets(outputs, targets, targets.is_ignored)[..., 0] == 0
        vectors, class_logits = self._aggregate_votes(outputs)
        if targets.has_unlabeled_regions:
            is_unlabeled = self._find_unlabeled_classes(outputs, targets).view(class_logits.shape)
            negative_weights = negative_weights * compute_negative_weights(class_logits.softmax(3), is_unlabeled)
        losses = grid_losses(vectors, class_logits, target, self.options.loss, negative_weights)
        if self.options.loss == "logistic" and self.options.grid <= MAX_VOTE_LOSS_GRID_SIZE:
            losses["vote"] = self._compute_vote_loss(outputs, target)
        return losses

    def _encode_targets(self, outputs: GridOutputs, targets: Targets, gt_mask: Tensor) -> Tensor:
        """Return the (N, S, S, 5 + C) target of the objects in `gt_mask`."""
        image_targets = []
        for batch_index in range(len(outputs.votes)):
            mask = gt_mask & (targets.batch_indices == batch_index)
            boxes = targets.boxes[mask]
            labels = targets.labels[mask]
            class_count = self.classes.out_channels
            image_targets.append(grid_target(boxes, labels, outputs.image_size, self.options.grid, class_count))
        return torch.stack(image_targets)

    def _find_unlabeled_classes(self, outputs: GridOutputs, targets: Targets) -> Tensor:
        """Return an (N, S × S, C) mask of the classes that are unlabeled at the center of each cell."""
        corners = create_cell_coordinates(self.options.grid, outputs.votes.device).reshape(-1, 2)
        cell_boxes = torch.cat([corners, corners + 1], 1) * outputs.image_size.repeat(2) / self.options.grid
        return targets.find_unlabeled_classes_on_grid(len(outputs.votes), cell_boxes, self.classes.out_channels)

    def _compute_vote_loss(self, outputs: GridOutputs, target: Tensor) -> Tensor:
        """Supervise every point inside an object: regress its box, and raise the total weight of those points.

        Without this, only a few of a large cell's points would have enough weight to receive gradients.
        """
        votes = self._group_by_cell(outputs.votes, self.options.boxes)
        has_object = target[..., 0] > 0
        points, boxes = self._decode_votes(votes)
        vectors = target[has_object][:, None, None]
        gt_boxes = build_boxes_from_centers(vectors[..., 1:3], self.options.grid * vectors[..., [4, 3]])
        is_foreground = contains_points(gt_boxes, points, include_edges=False).float()
        point_weights = is_foreground / is_foreground.sum(2, keepdim=True).clamp(min=1)
        log_foreground_weights = (votes[has_object][..., 0].softmax(2) * is_foreground).sum(2).clamp(min=1e-3).log()
        regression_loss = BOX_LOSS_WEIGHT * (point_weights * iou_loss(boxes[has_object], gt_boxes)).sum()
        return (regression_loss - log_foreground_weights.sum()) / len(target)


def create_localizer_head(backbone: Backbone, class_count: int, preset: str, options: LocalizerOptions) -> GridHead:
    """Create a grid head with a single cell."""
    return GridHead(backbone, class_count, preset, GridOptions(loss=options.loss, grid=1))
