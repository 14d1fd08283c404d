"""PASCAL VOC matching (Everingham et al., 2010): each prediction is assigned to the object that it overlaps most."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import Sample
from boxwright.geometry.arrays import Indices
from boxwright.geometry.box_tree import BoxTree
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.metrics.columns import GroundTruthColumns, PredictionColumns, compute_pair_overlaps

MAX_IOU_THRESHOLD = 1 - 1e-10  # Rounding must not keep identical boxes from matching at a threshold of 1.


@dataclass(frozen=True, kw_only=True)
class MatchResults:
    """The arrays have one entry for each prediction that is not ignored, by descending score."""

    ground_truth: GroundTruthColumns
    predictions: PredictionColumns
    class_count: int
    iou_threshold: float
    prediction_indices: Indices  # rows of `predictions`
    image_indices: Indices
    scores: NDArray[np.float64]
    labels: Indices
    is_true_positive: NDArray[np.bool_]
    gt_indices: Indices  # the best-overlapping object of the same class, or -1
    overlaps: NDArray[np.float64]  # the IoU with that object

    @cached_property
    def object_counts(self) -> Indices:
        """The number of evaluated objects of each class."""
        return np.bincount(self.ground_truth.labels[self.ground_truth.is_evaluated], minlength=self.class_count)

    @cached_property
    def detection_scores(self) -> NDArray[np.float64]:
        """For each object, the score of its true positive, or minus infinity if it has none."""
        scores = np.full(len(self.ground_truth.labels), -np.inf)
        scores[self.gt_indices[self.is_true_positive]] = self.scores[self.is_true_positive]
        return scores

    @cached_property
    def indices_by_class(self) -> list[Indices]:
        """For each class, the indices of its entries, by descending score."""
        return group_indices_by_label(self.labels, self.class_count)


def group_indices_by_label(labels: Indices, class_count: int) -> list[Indices]:
    """Return, for each class, the ascending indices at which `labels` has it."""
    class_stops = np.bincount(labels, minlength=class_count).cumsum()
    narrow_labels = labels.astype(np.min_scalar_type(class_count))  # NumPy radix-sorts integers of up to 16 bits.
    return np.split(np.argsort(narrow_labels, kind="stable"), class_stops[:-1])


def match_predictions(
    samples: Sequence[Sample], predictions: Sequence[ScoredBoxes], class_count: int, iou_threshold: float
) -> MatchResults:
    """Match each image's predicted boxes to its ground truth."""
    ground_truth = GroundTruthColumns.from_samples(samples)
    return match_columns(ground_truth, PredictionColumns.from_images(samples, predictions), class_count, iou_threshold)


def match_columns(
    ground_truth: GroundTruthColumns, predictions: PredictionColumns, class_count: int, iou_threshold: float
) -> MatchResults:
    """Of the predictions assigned to an object with at least `iou_threshold`, the best is a true positive.

    Predictions assigned to a difficult object are ignored, as are false positives inside a crowd.
    """
    iou_threshold = min(iou_threshold, MAX_IOU_THRESHOLD)
    overlaps, gt_indices = find_best_ground_truth(predictions, ground_truth, ~ground_truth.is_crowd)
    crowd_overlaps, _ = find_best_ground_truth(predictions, ground_truth, ground_truth.is_crowd)
    order = np.argsort(-predictions.scores, kind="stable")
    assigned = order[overlaps[order] >= iou_threshold]
    is_true_positive = np.zeros(len(order), bool)
    is_true_positive[select_first_per_object(assigned, gt_indices)] = True
    is_counted = is_true_positive | (crowd_overlaps < iou_threshold)
    is_counted[assigned[ground_truth.is_difficult[gt_indices[assigned]]]] = False
    order = order[is_counted[order]]
    return MatchResults(
        ground_truth=ground_truth,
        predictions=predictions,
        class_count=class_count,
        iou_threshold=iou_threshold,
        prediction_indices=order,
        image_indices=predictions.image_indices[order],
        scores=predictions.scores[order],
        labels=predictions.labels[order],
        is_true_positive=is_true_positive[order],
        gt_indices=gt_indices[order],
        overlaps=overlaps[order],
    )


def select_first_per_object(indices: Indices, gt_indices: Indices) -> Indices:
    """Return the first of `indices` for each distinct value of `gt_indices[indices]`."""
    return indices[np.unique(gt_indices[indices], return_index=True)[1]]


def find_best_ground_truth(
    predictions: PredictionColumns,
    ground_truth: GroundTruthColumns,
    gt_mask: NDArray[np.bool_],
    *,
    class_agnostic: bool = False,
) -> tuple[NDArray[np.float64], Indices]:
    """Return each prediction's best overlap among the objects in `gt_mask`, and that object's index; or 0 and -1."""
    candidates = np.flatnonzero(gt_mask)
    keys = predictions.image_indices if class_agnostic else predictions.group_keys
    gt_keys = ground_truth.image_indices if class_agnostic else ground_truth.group_keys

    def compute_overlaps(prediction_indices: Indices, candidate_indices: Indices) -> NDArray[np.float64]:
        return compute_pair_overlaps(predictions, ground_truth, prediction_indices, candidates[candidate_indices])

    tree = BoxTree(ground_truth.boxes[candidates], gt_keys[candidates])
    overlaps, best_indices = tree.find_best_overlaps(predictions.boxes, keys, compute_overlaps)
    return overlaps, np.append(candidates, -1)[best_indices]
