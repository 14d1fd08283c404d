"""From scored candidates to detections: score thresholding and non-maximum suppression (NMS)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import overlap
from boxwright.geometry.arrays import (
    Array,
    Indices,
    get_namespace,
    to_box_array,
    to_float_array,
    to_float_arrays,
    to_numpy,
)
from boxwright.geometry.spatial_index import BoxGrid, sort_indices_by_key

MAX_DENSE_BOX_COUNT = 80  # Up to this count, the full IoU matrix is faster than a spatial index.
INITIAL_BATCH_SIZE = 512
MAX_BATCH_SIZE = 4096  # bounds the number of pairs in memory


class ScoredBoxes(NamedTuple):
    """The predictions for one image."""

    boxes: Array  # (K, 4)
    scores: Array  # (K,)
    labels: Array  # (K,) class indices


def threshold(boxes: Array, scores: Array, minimum: float, limit: int | None = None) -> ScoredBoxes:
    """Return up to `limit` (box, class) pairs with a score of at least `minimum`, by descending score.

    `scores` is (N, C). `boxes` is (N, 4), or (N, C, 4) for class-specific boxes.
    """
    boxes, scores = to_float_arrays(to_box_array(boxes), scores)
    xp = get_namespace(boxes)
    flat_scores = scores.reshape(-1)
    (selected,) = xp.nonzero(flat_scores >= minimum)
    if limit and len(selected) > limit:  # Partitioning is much cheaper than sorting all scores.
        cutoff = float(np.partition(to_numpy(flat_scores[selected]), -limit)[-limit])
        selected = selected[flat_scores[selected] >= cutoff]
    selected = selected[xp.argsort(-flat_scores[selected], stable=True)[:limit]]
    box_indices = selected // scores.shape[-1]
    labels = selected % scores.shape[-1]
    selected_boxes = boxes[box_indices, labels] if boxes.ndim == 3 else boxes[box_indices]
    return ScoredBoxes(selected_boxes, flat_scores[selected], labels)


def nms(boxes: Array, scores: Array, iou: float = 0.5, labels: Array | None = None) -> Array:
    """Return the indices of the boxes that greedy NMS keeps, by descending score, then by index.

    A box is suppressed if its IoU with a higher-scoring kept box exceeds `iou`. With `labels`, only boxes of the same
    class suppress each other; without, suppression is class-agnostic.
    """
    boxes = to_box_array(boxes)
    negated_scores = -to_numpy(to_float_array(scores)).astype(np.float64)
    order = np.argsort(negated_scores)
    score_ranks = np.searchsorted(negated_scores[order], negated_scores[order])
    order = sort_indices_by_key(score_ranks, order)
    sorted_boxes = to_numpy(boxes).reshape(-1, 4).take(order, 0).astype(np.float64)
    sorted_labels = np.zeros(len(order), np.int64) if labels is None else to_numpy(to_float_array(labels))[order]
    keep_mask = np.ones(len(order), bool)
    if len(order) <= MAX_DENSE_BOX_COUNT:
        is_overlapping = overlap.iou(sorted_boxes[:, None], sorted_boxes) > iou
        is_same_class = sorted_labels[:, None] == sorted_labels
        _suppress_pairs(keep_mask, *np.triu(is_overlapping & is_same_class, 1).nonzero())
    elif iou < 1:
        contiguous_labels = np.unique_inverse(sorted_labels).inverse_indices
        _suppress_in_batches(keep_mask, BoxGrid(sorted_boxes, contiguous_labels, iou))
    return get_namespace(boxes).asarray(order[keep_mask], device=boxes.device)


def _suppress_pairs(keep_mask: NDArray[np.bool_], higher: Indices, lower: Indices) -> None:
    """Update `keep_mask` from the overlapping (higher-scoring, lower-scoring) pairs.

    A box that is the lower one of no remaining pair is certainly kept, so it suppresses all its lower partners.
    """
    while len(higher):
        is_undecided = np.zeros_like(keep_mask)
        is_undecided[lower] = True
        keep_mask[lower[~is_undecided[higher]]] = False
        is_remaining = keep_mask[higher] & keep_mask[lower]
        higher = higher[is_remaining]
        lower = lower[is_remaining]


def _suppress_in_batches(keep_mask: NDArray[np.bool_], grid: BoxGrid) -> None:
    """Run NMS within the highest-scoring remaining batch, then apply its kept boxes to all other boxes."""
    remaining = np.arange(len(keep_mask))
    batch_size = INITIAL_BATCH_SIZE
    while len(remaining):
        batch = remaining[:batch_size]
        remaining = remaining[batch_size:]
        higher, lower = map(np.concatenate, zip(*grid.find_overlapping_pairs(batch, batch), strict=True))
        _suppress_pairs(keep_mask, higher, lower)
        if len(remaining):
            for _, suppressed in grid.find_overlapping_pairs(batch[keep_mask[batch]], remaining):
                keep_mask[suppressed] = False
        remaining = remaining[keep_mask[remaining]]
        if len(higher) < 4 * batch_size:  # Overlaps are sparse, so a larger batch is cheap.
            batch_size = min(2 * batch_size, MAX_BATCH_SIZE)
