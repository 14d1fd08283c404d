"""Likely annotation errors: disagreements between labels and predictions that the model's own errors rarely explain.

Score thresholds come from the model's precision on the same data, so they suit any score scale, and a weak model gives
few results. `benchmarks/annotation_errors.py` measures precision and recall on planted errors.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import iou
from boxwright.geometry.arrays import Indices
from boxwright.geometry.box_tree import BoxTree
from boxwright.metrics.error_analysis import BACKGROUND_IOU, ErrorAssignments, ErrorType
from boxwright.metrics.matching import MatchResults, select_first_per_object
from boxwright.metrics.precision_recall import Objective, select_operating_point

# Precisions are among the predictions on labeled objects, which missing labels do not lower.
MIN_PRECISION_FOR_WRONG_LABEL = 0.75
MIN_PRECISION_FOR_SCORE_ALONE = 0.95  # where the absence of other predictions is no further evidence
MISSING_LABEL_SCORE_QUANTILE = 0.75  # of the true positives' scores
MAX_RUNNER_UP_RATIO = 0.25
SAME_BOX_IOU = 0.5
MAX_RELATIVE_SUPPORT = 0.05  # the score that agrees with a label, over the score that contradicts it
MAX_SHIFTED_AREA_RATIO = 1.5  # A box of another size is usually the model's: a part of the object, or a group.
SPURIOUS_AREA_QUANTILE = 0.4  # Models overlook small objects.
MAX_UNSUPPORTED_FRACTION = 0.15  # of the large objects; above it, the model overlooks those too
MAX_UNSUPPORTED_CLASS_FRACTION = 0.5
MAX_LOWEST_SCORE = 0.05  # Above it, the predictions were filtered, and their absence is no evidence.


class AnnotationErrors(NamedTuple):
    # Entries of a `MatchResults`, ascending. By its `ErrorType`, each shows a missing, wrong-class or shifted label.
    contradicting_indices: Indices
    spurious_gt_indices: Indices  # objects that no prediction of their class overlaps, the largest first


def find_annotation_errors(matches: MatchResults, errors: ErrorAssignments) -> AnnotationErrors:
    """Return the likely annotation errors. Each labeled object is in at most one."""
    wrong_label_indices = _find_wrong_labels(matches, errors)
    spurious = _find_spurious_labels(matches)
    return AnnotationErrors(
        contradicting_indices=np.union1d(wrong_label_indices, _find_missing_labels(matches, errors)),
        spurious_gt_indices=spurious[np.isin(spurious, errors.gt_indices[wrong_label_indices], invert=True)],
    )


def _is_filtered(matches: MatchResults) -> bool:
    return bool(matches.scores.min(initial=1) > MAX_LOWEST_SCORE)


def _select_reliable(matches: MatchResults, errors: ErrorAssignments, min_precision: float) -> NDArray[np.bool_]:
    """Mark the entries at or above the lowest score at which the model reaches `min_precision` on labeled objects."""
    is_on_object = errors.error_types != ErrorType.BACKGROUND
    point = select_operating_point(
        Objective("precision", min_precision),
        matches.scores[is_on_object],
        matches.is_true_positive[is_on_object],
        int(matches.object_counts.sum()),
    )
    return matches.scores >= (point.threshold if point and point.is_target_reached else np.inf)


def _find_wrong_labels(matches: MatchResults, errors: ErrorAssignments) -> Indices:
    """Return reliable predictions that give a poorly supported object another class, or the same size elsewhere."""
    min_precision = MIN_PRECISION_FOR_SCORE_ALONE if _is_filtered(matches) else MIN_PRECISION_FOR_WRONG_LABEL
    is_reliable = _select_reliable(matches, errors, min_precision)
    indices = np.flatnonzero(
        is_reliable & np.isin(errors.error_types, (ErrorType.CLASSIFICATION, ErrorType.LOCALIZATION))
    )
    gt_indices = errors.gt_indices[indices]
    is_unsupported = matches.detection_scores[gt_indices] < MAX_RELATIVE_SUPPORT * matches.scores[indices]
    areas = np.stack(
        [matches.predictions.areas[matches.prediction_indices[indices]], matches.ground_truth.areas[gt_indices]]
    )
    has_similar_size = areas.max(0) <= MAX_SHIFTED_AREA_RATIO * areas.min(0)
    has_other_class = errors.error_types[indices] == ErrorType.CLASSIFICATION
    is_evaluated = matches.ground_truth.is_evaluated[gt_indices]
    return select_first_per_object(
        indices[is_evaluated & is_unsupported & (has_other_class | has_similar_size)], errors.gt_indices
    )


def _find_missing_labels(matches: MatchResults, errors: ErrorAssignments) -> Indices:
    """Return background errors that score as high as the best true positives, with an unambiguous class."""
    is_reliable = _select_reliable(matches, errors, MIN_PRECISION_FOR_SCORE_ALONE)
    indices = np.flatnonzero(is_reliable & (errors.error_types == ErrorType.BACKGROUND))
    if not len(indices):
        return indices
    min_score = np.quantile(matches.scores[matches.is_true_positive], MISSING_LABEL_SCORE_QUANTILE)
    indices = indices[matches.scores[indices] >= min_score]
    return indices[_compute_runner_up_scores(matches, indices) <= MAX_RUNNER_UP_RATIO * matches.scores[indices]]


def _compute_runner_up_scores(matches: MatchResults, indices: Indices) -> NDArray[np.float64]:
    """Return, for each entry in `indices`, the best score of another class for the same box."""
    predictions = matches.predictions
    rows = matches.prediction_indices[indices]
    tree = BoxTree(predictions.boxes[rows], predictions.image_indices[rows])
    scores = np.zeros(len(rows))
    for other_rows, positions in tree.find_intersecting_pairs(predictions.boxes, predictions.image_indices):
        is_same_box = iou(predictions.boxes[other_rows], predictions.boxes[rows[positions]]) >= SAME_BOX_IOU
        is_runner_up = is_same_box & (predictions.labels[other_rows] != predictions.labels[rows[positions]])
        np.maximum.at(scores, positions[is_runner_up], predictions.scores[other_rows[is_runner_up]])
    return scores


def _find_spurious_labels(matches: MatchResults) -> Indices:
    """Return large objects without an overlapping prediction of their class, if the model leaves few such."""
    ground_truth = matches.ground_truth
    is_evaluated = ground_truth.is_evaluated
    if not is_evaluated.any() or _is_filtered(matches):
        return np.zeros(0, np.int64)
    is_unsupported = is_evaluated.copy()
    is_unsupported[matches.gt_indices[matches.overlaps >= BACKGROUND_IOU]] = False
    class_counts = np.bincount(ground_truth.labels[is_unsupported], minlength=matches.class_count)
    is_known_class = class_counts <= MAX_UNSUPPORTED_CLASS_FRACTION * matches.object_counts
    is_large = ground_truth.areas >= np.quantile(ground_truth.areas[is_evaluated], SPURIOUS_AREA_QUANTILE)
    is_candidate = is_evaluated & is_large & is_known_class[ground_truth.labels]
    indices = np.flatnonzero(is_candidate & is_unsupported)
    if len(indices) > MAX_UNSUPPORTED_FRACTION * is_candidate.sum():
        return np.zeros(0, np.int64)
    return indices[np.argsort(-ground_truth.areas[indices], kind="stable")]
