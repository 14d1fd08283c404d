"""COCO's greedy matching, on the pairs that intersect.

COCO libraries fill a predictions × objects matrix for each image and class, which takes quadratic time and memory.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry.arrays import Indices, find_run_starts
from boxwright.geometry.box_tree import BoxTree
from boxwright.metrics.columns import GroundTruthColumns, PredictionColumns, compute_pair_overlaps

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


class MatchState(IntEnum):
    UNMATCHED = 0
    TRUE_POSITIVE = 1
    IGNORED = 2  # matched to an ignored object


def match_coco(
    ground_truth: GroundTruthColumns, predictions: PredictionColumns, order: Indices, ignore_masks: NDArray[np.bool_]
) -> NDArray[np.int8]:
    """Return the `MatchState` of each prediction, as (ignore masks, IoU thresholds, predictions in `order`).

    In `order`, each prediction takes the unmatched object with the highest IoU, and prefers one that is not ignored.
    A crowd can match any number of predictions. `ignore_masks` is (A, objects), one row for each area range.
    """
    shape = (len(ignore_masks), len(IOU_THRESHOLDS))
    states = np.zeros((*shape, len(order)), np.int8)
    best_ranks = np.full((*shape, len(ground_truth.labels)), len(order), np.int32)
    tree = BoxTree(ground_truth.boxes, ground_truth.group_keys)
    query_boxes = predictions.boxes.take(order, 0)
    for ranks, gt_indices in tree.find_intersecting_pairs(query_boxes, predictions.group_keys[order]):
        overlaps = compute_pair_overlaps(predictions, ground_truth, order[ranks], gt_indices)
        pairs = np.flatnonzero(overlaps >= IOU_THRESHOLDS[0])
        pairs = pairs[np.lexsort((-gt_indices[pairs], -overlaps[pairs]))]  # Of equal IoUs, COCO takes the last.
        for area_index, is_ignored in enumerate(ignore_masks):
            candidates = pairs[np.lexsort((is_ignored[gt_indices[pairs]], ranks[pairs]))]
            for iou_index, iou_threshold in enumerate(IOU_THRESHOLDS):
                candidates = candidates[overlaps[candidates] >= iou_threshold]
                matched_ranks, matched_objects = _assign_greedily(
                    ranks[candidates], gt_indices[candidates], ground_truth.is_crowd, best_ranks[area_index, iou_index]
                )
                states[area_index, iou_index, matched_ranks] = np.where(
                    is_ignored[matched_objects], MatchState.IGNORED, MatchState.TRUE_POSITIVE
                )
    return states


def _assign_greedily(
    ranks: Indices, gt_indices: Indices, is_crowd: NDArray[np.bool_], best_ranks: NDArray[np.int32]
) -> tuple[Indices, Indices]:
    """Return the matched subset of (prediction rank, object) pairs, which are sorted by rank, then by preference.

    This is deferred acceptance (Gale and Shapley, 1962), which vectorizes. It equals sequential greedy matching,
    because all objects order the predictions identically. `best_ranks` holds the lowest rank that has requested each
    object, and is updated in place for the next chunk of pairs.
    """
    is_available = (best_ranks[gt_indices] > ranks) | is_crowd[gt_indices]
    ranks = ranks[is_available]
    gt_indices = gt_indices[is_available]
    cursors = find_run_starts(ranks)
    stops = cursors + np.diff(cursors, append=len(ranks))
    while True:
        requested = gt_indices[cursors]
        np.minimum.at(best_ranks, requested, ranks[cursors].astype(np.int32))
        is_rejected = (best_ranks[requested] < ranks[cursors]) & ~is_crowd[requested]
        if not is_rejected.any():
            return ranks[cursors], requested
        cursors += is_rejected
        has_candidates = cursors < stops
        cursors = cursors[has_candidates]
        stops = stops[has_candidates]
