"""Assignment of detections to tracks, in stages by confidence as in ByteTrack (Zhang et al., 2022)."""

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import iou
from boxwright.tracking.kalman import BoxFilters, Floats

type Mask = NDArray[np.bool_]

# A cost is twice a negative log-likelihood. 13.3 is the 99th percentile of chi-squared with four degrees of freedom.
MAX_COST = 13.3
MAX_UNCERTAINTY_COST = 11.0  # so that a track can still be matched after a long interval
LOW_SCORE_COST = 3.0
CLASS_CHANGE_COST = 1.0
# An object that enters the image or turns changes size faster than the filter expects, but still overlaps its box.
MIN_FALLBACK_IOU = 0.3
UNMATCHED = -1


def match_detections(
    filters: BoxFilters, boxes: Floats, *, is_confirmed: Mask, is_confident: Mask, is_same_class: Mask
) -> NDArray[np.intp]:
    """Return the index in (K, 4) `boxes` for each of N tracks, or `UNMATCHED`.

    `is_confirmed` is (N,), `is_confident` is (K,) and `is_same_class` is (N, K).
    """
    from scipy.optimize import linear_sum_assignment

    distances, uncertainties = filters.compute_distances(boxes)
    costs = distances + uncertainties.clip(max=MAX_UNCERTAINTY_COST)
    costs += np.where(is_confident, 0, LOW_SCORE_COST) + np.where(is_same_class, 0, CLASS_CHANGE_COST)
    overlaps = iou(filters.boxes[:, None], boxes[None])
    gains = np.maximum(MAX_COST - costs, np.where(is_confident & (overlaps >= MIN_FALLBACK_IOU), overlaps, 0))

    matches = np.full(len(is_confirmed), UNMATCHED, np.intp)
    is_available = np.ones(len(boxes), bool)
    stages = [(is_confirmed, is_confident), (is_confirmed, ~is_confident), (~is_confirmed, np.True_)]
    for track_mask, detection_mask in stages:
        track_indices = np.flatnonzero(track_mask & (matches == UNMATCHED))
        detection_indices = np.flatnonzero(detection_mask & is_available)
        stage_gains = gains[track_indices[:, None], detection_indices]
        rows, columns = linear_sum_assignment(stage_gains, maximize=True)
        is_valid = stage_gains[rows, columns] > 0
        matches[track_indices[rows[is_valid]]] = detection_indices[columns[is_valid]]
        is_available[detection_indices[columns[is_valid]]] = False
    return matches
