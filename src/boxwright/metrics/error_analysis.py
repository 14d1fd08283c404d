"""Error types and the AP that each costs, after TIDE (Bolya et al., 2020), and the confusion matrix."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry.arrays import Indices
from boxwright.metrics.matching import (
    MatchResults,
    find_best_ground_truth,
    group_indices_by_label,
    select_first_per_object,
)
from boxwright.metrics.precision_recall import compute_voc_average_precision

BACKGROUND_IOU = 0.1  # Below this IoU with an object of its class, a false positive is background.


class ErrorType(IntEnum):
    NONE = 0  # a true positive
    CLASSIFICATION = 1
    LOCALIZATION = 2
    DUPLICATE = 3
    BACKGROUND = 4
    MISSED = 5  # applies to objects instead of predictions


class ErrorAssignments(NamedTuple):
    """One value for each entry of a `MatchResults`."""

    error_types: NDArray[np.int64]
    gt_indices: Indices  # the object that the prediction is attributed to, or -1


def classify_errors(matches: MatchResults) -> ErrorAssignments:
    """Return the `ErrorType` of each prediction."""
    ground_truth = matches.ground_truth
    any_class_overlaps, any_class_objects = find_best_ground_truth(
        matches.predictions, ground_truth, ground_truth.is_evaluated, class_agnostic=True
    )
    conditions = {
        ErrorType.NONE: matches.is_true_positive,
        ErrorType.DUPLICATE: matches.overlaps >= matches.iou_threshold,
        ErrorType.CLASSIFICATION: any_class_overlaps[matches.prediction_indices] >= matches.iou_threshold,
        ErrorType.LOCALIZATION: matches.overlaps >= BACKGROUND_IOU,
    }
    error_types = np.select(list(conditions.values()), list(conditions), ErrorType.BACKGROUND)
    gt_indices = np.select(
        [error_types == ErrorType.CLASSIFICATION, error_types == ErrorType.BACKGROUND],
        [any_class_objects[matches.prediction_indices], -1],
        matches.gt_indices,
    )
    return ErrorAssignments(error_types, gt_indices)


def compute_ap_loss_by_error_type(matches: MatchResults, errors: ErrorAssignments) -> dict[ErrorType, float]:
    """Return the all-point mAP gained by correcting each error type alone. The gains need not sum to 1 - mAP."""
    ground_truth = matches.ground_truth
    is_undetected = ground_truth.is_evaluated
    is_undetected[errors.gt_indices[matches.is_true_positive]] = False

    def compute_mean_ap(labels: Indices, is_true_positive: NDArray[np.bool_], object_counts: Indices) -> float:
        class_aps = [
            compute_voc_average_precision(is_true_positive[indices], object_counts[label]).all_point
            if object_counts[label]
            else 1.0
            for label, indices in enumerate(group_indices_by_label(labels, matches.class_count))
            if matches.object_counts[label]
        ]
        return float(np.mean(class_aps)) if class_aps else 0.0

    original_ap = compute_mean_ap(matches.labels, matches.is_true_positive, matches.object_counts)
    losses = {}
    for error_type in (ErrorType.CLASSIFICATION, ErrorType.LOCALIZATION, ErrorType.DUPLICATE, ErrorType.BACKGROUND):
        # The best such prediction of each undetected object becomes a true positive, and the others are removed.
        indices = np.flatnonzero((errors.error_types == error_type) & (errors.gt_indices >= 0))
        corrected = select_first_per_object(indices[is_undetected[errors.gt_indices[indices]]], errors.gt_indices)
        labels = matches.labels.copy()
        labels[corrected] = ground_truth.labels[errors.gt_indices[corrected]]
        is_true_positive = matches.is_true_positive.copy()
        is_true_positive[corrected] = True
        keep_mask = is_true_positive | (errors.error_types != error_type)
        corrected_ap = compute_mean_ap(labels[keep_mask], is_true_positive[keep_mask], matches.object_counts)
        losses[error_type] = corrected_ap - original_ap

    is_undetected[errors.gt_indices[errors.gt_indices >= 0]] = False
    missed_counts = np.bincount(ground_truth.labels[is_undetected], minlength=matches.class_count)
    corrected_ap = compute_mean_ap(matches.labels, matches.is_true_positive, matches.object_counts - missed_counts)
    losses[ErrorType.MISSED] = corrected_ap - original_ap
    return losses


def compute_confusion_matrices(
    matches: MatchResults, errors: ErrorAssignments, labels: Indices, reached_counts: Indices, threshold_count: int
) -> Indices:
    """Return (threshold_count, K + 1, K + 1) counts for the K `labels`: true classes as rows, predicted as columns.

    Each prediction is selected at the first `reached_counts` thresholds. An object is paired with its true positive, or
    else with its best classification error. The last column counts unpaired objects, the last row unpaired predictions.
    """
    size = len(labels) + 1
    positions = np.full(matches.class_count, size - 1)  # The other classes occupy the last position until the end.
    positions[labels] = np.arange(len(labels))
    gt_positions = positions[matches.ground_truth.labels]
    predicted_positions = positions[matches.labels]

    def count_by_threshold(cells: Indices, counts: Indices, cell_count: int) -> Indices:
        histogram = np.bincount(counts * cell_count + cells, minlength=(threshold_count + 1) * cell_count)
        return histogram.reshape(-1, cell_count)[::-1].cumsum(0)[::-1][1:]

    detected_counts = np.zeros(len(gt_positions), np.int64)
    detected_counts[errors.gt_indices[matches.is_true_positive]] = reached_counts[matches.is_true_positive]
    pair_counts = count_by_threshold(gt_positions * size + gt_positions, detected_counts, size**2)

    # A classification error counts at the thresholds that it reaches and its object's true positive does not.
    indices = np.flatnonzero(errors.error_types == ErrorType.CLASSIFICATION)
    indices = indices[reached_counts[indices] > detected_counts[errors.gt_indices[indices]]]
    indices = select_first_per_object(indices[np.argsort(-reached_counts[indices], kind="stable")], errors.gt_indices)
    gt_indices = errors.gt_indices[indices]
    cells = gt_positions[gt_indices] * size + predicted_positions[indices]
    pair_counts += count_by_threshold(cells, reached_counts[indices], size**2)
    pair_counts -= count_by_threshold(cells, detected_counts[gt_indices], size**2)

    matrices = pair_counts.reshape(threshold_count, size, size)
    prediction_counts = count_by_threshold(predicted_positions, reached_counts, size)
    matrices[:, :-1, -1] = matches.object_counts[labels] - matrices[:, :-1].sum(2)
    matrices[:, -1, :-1] = prediction_counts[:, :-1] - matrices[:, :, :-1].sum(1)
    matrices[:, -1, -1] = 0
    return matrices
