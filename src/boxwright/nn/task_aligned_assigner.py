"""Task-aligned label assignment: the positives of an object are the cells that already predict it best.

Feng et al., "TOOD: Task-aligned One-stage Object Detection", 2021.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from boxwright.geometry import centres, iou, sides
from boxwright.nn.anchor_points import PyramidLevel, find_nearby_cells
from boxwright.nn.targets import Targets

CANDIDATE_RADIUS = 2  # in cells around an object's center, which avoids an (objects, cells) matrix
TOP_K = 10
SCORE_EXPONENT = 0.5
IOU_EXPONENT = 3.0  # The usual 6 concentrates the weight on so few cells that short runs converge slowly.


class Assignment(NamedTuple):
    """One entry for each positive cell."""

    gt_indices: Tensor
    cell_indices: Tensor
    target_scores: Tensor  # the alignment metric, normalized to the best IoU of the object's positives


@torch.no_grad()
def assign_targets(
    boxes: Tensor, logits: Tensor, cell_boxes: Tensor, levels: Sequence[PyramidLevel], targets: Targets
) -> Assignment:
    """Select the positive cells, given the (B, N, 4) boxes and (B, N, C) logits predicted at (N, 4) `cell_boxes`."""
    gt_centers = centres(targets.boxes)
    cell_indices, is_valid = find_nearby_cells(gt_centers, levels, CANDIDATE_RADIUS)
    # An object thinner than the finest stride may contain no cell center, so it is widened to that stride.
    half_sizes = sides(targets.boxes).clamp(min=1.01 * levels[0].stride) / 2
    is_inside = ((centres(cell_boxes)[cell_indices] - gt_centers[:, None]).abs() < half_sizes[:, None]).all(-1)

    batch_indices = targets.batch_indices[:, None]
    ious = iou(boxes[batch_indices, cell_indices], targets.boxes[:, None]).clamp(min=1e-3)
    scores = logits[batch_indices, cell_indices, targets.labels[:, None]].sigmoid()
    alignment = scores**SCORE_EXPONENT * ious**IOU_EXPONENT
    alignment = alignment * (is_valid & is_inside & ~targets.is_ignored[:, None])
    alignment, top_indices = alignment.topk(TOP_K)
    cell_indices = cell_indices.gather(1, top_indices)
    ious = ious.gather(1, top_indices) * (alignment > 0)

    # A cell selected by several objects is assigned to the one with the highest IoU.
    flat_indices = batch_indices * boxes.shape[1] + cell_indices
    max_ious = ious.new_zeros(boxes.shape[0] * boxes.shape[1])
    max_ious.scatter_reduce_(0, flat_indices.flatten(), ious.flatten(), "amax")
    is_positive = (alignment > 0) & (ious == max_ious[flat_indices])
    alignment = alignment * is_positive
    ious = ious * is_positive
    target_scores = alignment / alignment.amax(1, keepdim=True).clamp(min=1e-30) * ious.amax(1, keepdim=True)
    return Assignment(is_positive.nonzero()[:, 0], cell_indices[is_positive], target_scores[is_positive])


def compute_balancing_weights(assignment: Assignment, targets: Targets) -> Tensor:
    """Return a loss weight for each positive cell. The weighted sum of the target scores is unchanged.

    AP weighs all objects and classes equally, whereas large objects and frequent classes get most of the positives.
    """
    gt_indices = assignment.gt_indices
    target_scores = assignment.target_scores
    object_score_sums = target_scores.new_zeros(len(targets.boxes)).index_add_(0, gt_indices, target_scores)
    class_counts = torch.bincount(targets.labels[~targets.is_ignored])
    weights = class_counts[targets.labels[gt_indices]].float().rsqrt() / object_score_sums[gt_indices].clamp(min=0.5)
    return weights * target_scores.sum() / (weights * target_scores).sum().clamp(min=1e-6)
