"""Precision-recall curves, VOC average precision and score threshold selection.

Every function takes predictions that are sorted by descending score.
"""

from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.geometry.arrays import Indices

CURVE_STEPS = np.linspace(0, 1, 101)
SCORE_THRESHOLDS = np.arange(101) / 100  # Some of linspace's values exceed the decimal, as 0.35000000000000003 does.


def count_thresholds_reached(scores: NDArray[np.float64]) -> Indices:
    """Return, for each score, the number of `SCORE_THRESHOLDS` that are at most that score."""
    return np.searchsorted(SCORE_THRESHOLDS, scores, "right")


def compute_precision_envelope(precisions: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return the interpolated precision: along axis 0, the maximum of each value and all later ones."""
    return np.maximum.accumulate(precisions[::-1])[::-1]


def _compute_interpolated_precisions(true_positive_counts: Indices) -> NDArray[np.floating]:
    """Return the envelope after each prediction, followed by 0 for the recalls that are never reached."""
    precisions = true_positive_counts / np.arange(1, len(true_positive_counts) + 1)
    return np.append(compute_precision_envelope(precisions), 0)


class VocAveragePrecision(NamedTuple):
    eleven_point: float
    all_point: float


def compute_voc_average_precision(is_true_positive: NDArray[np.bool_], object_count: int) -> VocAveragePrecision:
    """Return the AP of one class, as defined by VOC 2007 (11-point) and by VOC 2010 (all-point)."""
    true_positive_counts = np.cumsum(is_true_positive)
    envelope = _compute_interpolated_precisions(true_positive_counts)
    # Integer arithmetic, because a recall of 3/10 must reach the level 0.3.
    level_indices = np.searchsorted(true_positive_counts * 10, np.arange(11) * object_count)
    return VocAveragePrecision(
        eleven_point=float(envelope[level_indices].mean()),
        all_point=float(envelope[:-1][is_true_positive].sum() / object_count),
    )


class PrecisionRecallCurve(TypedDict):
    """Each list has one value for each of `SCORE_THRESHOLDS`, or for each recall in `CURVE_STEPS`."""

    object_count: int
    prediction_counts: list[int]  # by score threshold
    true_positive_counts: list[int]  # by score threshold
    precisions: list[float]  # interpolated, by recall


def compute_precision_recall_curve(
    scores: NDArray[np.float64], is_true_positive: NDArray[np.bool_], object_count: int
) -> PrecisionRecallCurve:
    """Sample the curve at 101 score thresholds and at 101 recalls."""
    true_positive_counts = np.cumsum(is_true_positive)
    prediction_counts = np.searchsorted(-scores, -SCORE_THRESHOLDS, "right")
    recall_indices = np.searchsorted(true_positive_counts, CURVE_STEPS * object_count - 1e-9)
    return {
        "object_count": object_count,
        "prediction_counts": prediction_counts.tolist(),
        "true_positive_counts": np.append(0, true_positive_counts)[prediction_counts].tolist(),
        "precisions": _compute_interpolated_precisions(true_positive_counts)[recall_indices].round(3).tolist(),
    }


class Objective(NamedTuple):
    """What a score threshold optimizes."""

    name: str  # f1, count, recall or precision
    target: float = 0.0  # the minimum recall or precision


def parse_objective(goal: str) -> Objective:
    """Parse `f1`, `count`, `recall=R` or `precision=P`."""
    name, _, value = goal.lower().replace(" ", "").partition("=")
    try:
        if name in ("f1", "count") and not value:
            return Objective(name)
        if name in ("recall", "precision") and 0 < float(value) <= 1:
            return Objective(name, float(value))
    except ValueError:
        pass
    raise BoxwrightError(
        f"{format_parameter('goal', goal)} is not valid. "
        "Choose f1, count, recall=R or precision=P, with R and P above 0 and at most 1."
    )


class OperatingPoint(NamedTuple):
    threshold: float
    precision: float
    recall: float
    f1: float
    prediction_count: int
    is_target_reached: bool


def select_operating_point(
    objective: Objective, scores: NDArray[np.float64], is_true_positive: NDArray[np.bool_], object_count: int
) -> OperatingPoint | None:
    """Return the threshold that best meets `objective`, or None if there is no true positive.

    If a target recall or precision is out of reach, the threshold that comes closest is returned.
    """
    if not is_true_positive.any():
        return None
    thresholds, prediction_counts, true_positive_counts = _compute_threshold_sweep(scores, is_true_positive)
    precisions = true_positive_counts / prediction_counts
    recalls = true_positive_counts / object_count
    f1_scores = 2 * true_positive_counts / (prediction_counts + object_count)
    is_reached = np.ones(len(thresholds), bool)
    match objective.name:
        case "recall":
            is_reached = recalls >= objective.target
            objective_values = np.where(is_reached, 1 + precisions, recalls)
        case "precision":
            is_reached = precisions >= objective.target
            objective_values = np.where(is_reached, 1 + recalls, precisions)
        case "count":
            objective_values = -abs(prediction_counts - object_count)
        case _:
            objective_values = f1_scores
    best = objective_values.argmax()
    return OperatingPoint(
        threshold=float(thresholds[best]),
        precision=float(precisions[best]),
        recall=float(recalls[best]),
        f1=float(f1_scores[best]),
        prediction_count=int(prediction_counts[best]),
        is_target_reached=bool(is_reached[best]),
    )


def _compute_threshold_sweep(
    scores: NDArray[np.float64], is_true_positive: NDArray[np.bool_]
) -> tuple[NDArray[np.float64], Indices, Indices]:
    """Return the midpoints between distinct scores, and the numbers of predictions and true positives above each."""
    next_scores = np.append(scores[1:], min(scores[-1], 0) - 1e-9)
    last_indices = np.flatnonzero(scores > next_scores)
    thresholds = (scores[last_indices] + next_scores[last_indices]) / 2
    return thresholds, last_indices + 1, np.cumsum(is_true_positive, dtype=np.int64)[last_indices]
