"""The report's lists of false positives, false negatives and likely annotation errors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry.arrays import Indices, rank_within_groups
from boxwright.metrics.annotation_errors import AnnotationErrors
from boxwright.metrics.error_analysis import ErrorAssignments, ErrorType
from boxwright.metrics.matching import MatchResults
from boxwright.metrics.precision_recall import SCORE_THRESHOLDS, count_thresholds_reached

MAX_LISTED_ERRORS = 6000  # per list
THRESHOLD_COUNT = len(SCORE_THRESHOLDS)

# A prediction's error type selects the description. {} is the other class of a classification error.
FALSE_POSITIVE_DESCRIPTIONS = {
    ErrorType.BACKGROUND: "background",
    ErrorType.DUPLICATE: "duplicate",
    ErrorType.LOCALIZATION: "IoU too low",
    ErrorType.CLASSIFICATION: "labeled as {}",
}
FALSE_NEGATIVE_DESCRIPTIONS = {
    ErrorType.NONE: "score below the threshold",
    ErrorType.LOCALIZATION: "IoU too low",
    ErrorType.CLASSIFICATION: "detected as {}",
}
ANNOTATION_ERROR_DESCRIPTIONS = {
    ErrorType.BACKGROUND: "the label may be missing",
    ErrorType.LOCALIZATION: "the label may be shifted",
    ErrorType.CLASSIFICATION: "labeled as {}",
}
MISSED_DESCRIPTION = "missed at every score"
SPURIOUS_DESCRIPTION = "the label may be spurious"


class ErrorRow(NamedTuple):
    """One error. The page receives it as an array."""

    image_index: int
    label: int
    description: str
    score: float | None
    box: list[int]  # xyxy
    # It is an error at `SCORE_THRESHOLDS[first_step:stop_step]`.
    first_step: int
    stop_step: int
    is_default_error: int  # 1 if it is an error at the evaluation's own thresholds


class ErrorEntry(NamedTuple):
    row: ErrorRow
    boxes: dict[str, NDArray[np.float64]]  # "predicted", "labeled" or both


def select_class_balanced(labels: Indices, max_count: int) -> Indices:
    """Return ascending indices into `labels`, chosen round-robin over the classes, the most frequent class first."""
    class_counts = np.bincount(labels)
    return np.sort(np.lexsort((-class_counts[labels], rank_within_groups(labels)))[:max_count])


def _select_listed(default_indices: Indices, other_indices: Indices, labels: Indices) -> list[int]:
    """Return the errors at the default thresholds, then as many of the others as `MAX_LISTED_ERRORS` allows."""
    selected = default_indices[select_class_balanced(labels[default_indices], MAX_LISTED_ERRORS)]
    return [*selected.tolist(), *other_indices[: MAX_LISTED_ERRORS - len(selected)].tolist()]


@dataclass(frozen=True)
class ErrorLister:
    class_names: Sequence[str]
    matches: MatchResults
    errors: ErrorAssignments
    thresholds: NDArray[np.float64]  # (C,) the default score thresholds

    def list_false_positives(self) -> list[ErrorEntry]:
        """List by descending score."""
        matches = self.matches
        is_selected = matches.scores >= self.thresholds[matches.labels]
        is_false_positive = ~matches.is_true_positive
        indices = _select_listed(
            np.flatnonzero(is_false_positive & is_selected),
            np.flatnonzero(is_false_positive & ~is_selected),
            matches.labels,
        )
        indices.sort()
        stop_steps = count_thresholds_reached(matches.scores[indices]).tolist()
        return [
            self._describe_prediction(index, FALSE_POSITIVE_DESCRIPTIONS, stop_step, is_selected[index])
            for index, stop_step in zip(indices, stop_steps, strict=True)
        ]

    def list_false_negatives(self) -> list[ErrorEntry]:
        """List by descending area. The best prediction that is attributed to an object gives its description."""
        matches = self.matches
        ground_truth = matches.ground_truth
        is_undetected = matches.detection_scores < self.thresholds[ground_truth.labels]
        by_area = np.argsort(-ground_truth.areas, kind="stable")
        by_score = np.argsort(matches.detection_scores, kind="stable")
        gt_indices = _select_listed(
            by_area[(ground_truth.is_evaluated & is_undetected)[by_area]],
            by_score[(ground_truth.is_evaluated & ~is_undetected)[by_score]],
            ground_truth.labels,
        )
        attributed = np.flatnonzero(self.errors.gt_indices >= 0)
        no_prediction = len(matches.scores)
        best_indices = np.full(len(ground_truth.labels), no_prediction)
        np.minimum.at(best_indices, self.errors.gt_indices[attributed], attributed)
        first_steps = count_thresholds_reached(matches.detection_scores).tolist()

        entries = []
        for gt_index in gt_indices:
            entry = self._describe_object(gt_index, MISSED_DESCRIPTION, first_steps[gt_index], is_undetected[gt_index])
            index = best_indices[gt_index]
            if index != no_prediction:
                template = FALSE_NEGATIVE_DESCRIPTIONS[self.errors.error_types[index]]
                description = template.format(self.class_names[matches.labels[index]])
                row = entry.row._replace(description=description, score=self._get_score(index))
                entry = ErrorEntry(row, {"predicted": self._get_predicted_box(index), **entry.boxes})
            entries.append(entry)
        return entries

    def list_annotation_errors(self, annotation_errors: AnnotationErrors) -> list[ErrorEntry]:
        """List contradicted labels by descending score, then spurious ones. No threshold applies."""
        contradicted = [
            self._describe_prediction(index, ANNOTATION_ERROR_DESCRIPTIONS, THRESHOLD_COUNT, True)
            for index in annotation_errors.contradicting_indices[:MAX_LISTED_ERRORS]
        ]
        spurious = [
            self._describe_object(gt_index, SPURIOUS_DESCRIPTION, 0, True)
            for gt_index in annotation_errors.spurious_gt_indices[: MAX_LISTED_ERRORS - len(contradicted)]
        ]
        return contradicted + spurious

    def _get_predicted_box(self, index: int) -> NDArray[np.float64]:
        return self.matches.predictions.boxes[self.matches.prediction_indices[index]]

    def _get_score(self, index: int) -> float:
        return round(float(self.matches.scores[index]), 3)

    def _describe_prediction(
        self, index: int, descriptions: dict[ErrorType, str], stop_step: int, is_default_error: bool
    ) -> ErrorEntry:
        ground_truth = self.matches.ground_truth
        gt_index = self.errors.gt_indices[index]
        boxes = {"predicted": self._get_predicted_box(index)}
        description = descriptions[self.errors.error_types[index]]
        if gt_index >= 0:
            boxes["labeled"] = ground_truth.boxes[gt_index]
            description = description.format(self.class_names[ground_truth.labels[gt_index]])
        row = ErrorRow(
            image_index=int(self.matches.image_indices[index]),
            label=int(self.matches.labels[index]),
            description=description,
            score=self._get_score(index),
            box=_round_box(boxes["predicted"]),
            first_step=0,
            stop_step=stop_step,
            is_default_error=int(is_default_error),
        )
        return ErrorEntry(row, boxes)

    def _describe_object(self, gt_index: int, description: str, first_step: int, is_default_error: bool) -> ErrorEntry:
        ground_truth = self.matches.ground_truth
        box = ground_truth.boxes[gt_index]
        row = ErrorRow(
            image_index=int(ground_truth.image_indices[gt_index]),
            label=int(ground_truth.labels[gt_index]),
            description=description,
            score=None,
            box=_round_box(box),
            first_step=first_step,
            stop_step=THRESHOLD_COUNT,
            is_default_error=int(is_default_error),
        )
        return ErrorEntry(row, {"labeled": box})


def _round_box(box: NDArray[np.float64]) -> list[int]:
    return [round(value) for value in box.tolist()]
