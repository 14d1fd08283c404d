"""The 12 COCO metrics (Lin et al., 2014) and per-class AP. The tests compare them with pycocotools."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import Sample
from boxwright.geometry.arrays import Indices, rank_within_groups
from boxwright.metrics.coco_matching import IOU_THRESHOLDS, MatchState, match_coco
from boxwright.metrics.columns import GroundTruthColumns, PredictionColumns
from boxwright.metrics.matching import group_indices_by_label
from boxwright.metrics.precision_recall import CURVE_STEPS, compute_precision_envelope
from boxwright.metrics.results import AveragePrecisions, CocoMetrics

COCO_MAX_DETECTIONS = 100  # per image and class
AREA_RANGES = ((0, 1e10), (0, 32**2), (32**2, 96**2), (96**2, 1e10))  # both ends inclusive
ALL_AREAS, SMALL, MEDIUM, LARGE = range(len(AREA_RANGES))
IOU_50, IOU_75 = 0, 5  # indices into IOU_THRESHOLDS

type ClassValues = NDArray[np.float64]  # (IoU thresholds, classes); NaN for a class without objects


class _AreaMatches(NamedTuple):
    """The matching for one area range. Predictions are sorted by class, then by descending score."""

    labels: Indices
    ranks_in_image: Indices  # among the predictions of the same image and class
    is_in_range: NDArray[np.bool_]
    states: NDArray[np.int8]  # (IoU thresholds, predictions)
    object_counts: Indices  # of each class, without ignored objects


def compute_coco_metrics(
    samples: Sequence[Sample], ground_truth: GroundTruthColumns, predictions: PredictionColumns, class_count: int
) -> tuple[CocoMetrics, list[AveragePrecisions]]:
    """Return the overall metrics and those of each class. Difficult objects are ignored.

    COCO's limit of 100 detections applies unless an image has more objects of one class than that. On such data the
    limit would hide objects, so every detection counts, except in AR1, AR10 and AR100.
    """
    matches = _match_area_ranges(samples, ground_truth, predictions, class_count)
    group_sizes = np.unique_counts(ground_truth.group_keys[~ground_truth.is_crowd]).counts
    is_capped = group_sizes.max(initial=0) <= COCO_MAX_DETECTIONS
    max_detections = COCO_MAX_DETECTIONS if is_capped else np.inf
    class_aps = _compute_class_aps(matches[ALL_AREAS], max_detections)
    uncapped_aps = class_aps
    if matches[ALL_AREAS].ranks_in_image.max(initial=0) >= max_detections:
        uncapped_aps = _compute_class_aps(matches[ALL_AREAS], np.inf)
    overall: CocoMetrics = {
        **_summarize_aps(class_aps),
        "AP_small": _average(_compute_class_aps(matches[SMALL], max_detections)),
        "AP_medium": _average(_compute_class_aps(matches[MEDIUM], max_detections)),
        "AP_large": _average(_compute_class_aps(matches[LARGE], max_detections)),
        "AR1": _compute_average_recall(matches[ALL_AREAS], 1),
        "AR10": _compute_average_recall(matches[ALL_AREAS], 10),
        "AR100": _compute_average_recall(matches[ALL_AREAS], 100),
        "AR_small": _compute_average_recall(matches[SMALL], max_detections),
        "AR_medium": _compute_average_recall(matches[MEDIUM], max_detections),
        "AR_large": _compute_average_recall(matches[LARGE], max_detections),
        "AP_uncapped": _average(uncapped_aps),
        "AP50_uncapped": _average(uncapped_aps[IOU_50]),
        "AR_uncapped": _compute_average_recall(matches[ALL_AREAS], np.inf),
        "max_detections": COCO_MAX_DETECTIONS if is_capped else None,
    }
    return overall, [_summarize_aps(class_aps[:, [label]]) for label in range(class_count)]


def _match_area_ranges(
    samples: Sequence[Sample], ground_truth: GroundTruthColumns, predictions: PredictionColumns, class_count: int
) -> list[_AreaMatches]:
    order = np.lexsort((_get_image_ids(samples)[predictions.image_indices], -predictions.scores))
    order = order[np.concatenate(group_indices_by_label(predictions.labels[order], class_count))]
    labels = predictions.labels[order]
    areas = predictions.areas[order]
    ranks_in_image = rank_within_groups(predictions.group_keys[order])
    gt_areas = ground_truth.annotated_areas
    ignore_masks = np.array(
        [~ground_truth.is_evaluated | (gt_areas < low) | (gt_areas > high) for low, high in AREA_RANGES]
    )
    states = match_coco(ground_truth, predictions, order, ignore_masks)
    return [
        _AreaMatches(
            labels=labels,
            ranks_in_image=ranks_in_image,
            is_in_range=(areas >= low) & (areas <= high),
            states=states[index],
            object_counts=np.bincount(ground_truth.labels[~ignore_masks[index]], minlength=class_count),
        )
        for index, (low, high) in enumerate(AREA_RANGES)
    ]


def _get_image_ids(samples: Sequence[Sample]) -> Indices:
    """Return the keys by which COCO orders equal scores: the integer image ids, or else the sample indices."""
    if all(isinstance(sample.id, int) for sample in samples):
        return np.unique_inverse(np.array([sample.id for sample in samples], object)).inverse_indices
    return np.arange(len(samples))


def _compute_class_aps(matches: _AreaMatches, max_detections: float) -> ClassValues:
    """Return the 101-point interpolated AP. Precision is computed only at true positives, where it has its maxima."""
    class_boundaries = np.arange(len(matches.object_counts) + 1)
    class_starts = np.searchsorted(matches.labels, class_boundaries)
    is_included = matches.ranks_in_image < max_detections
    in_range_counts = np.append(0, np.cumsum(matches.is_in_range & is_included))
    required_counts = _count_required_true_positives(matches.object_counts)
    class_aps = np.zeros((len(IOU_THRESHOLDS), len(matches.object_counts)))
    for iou_index, states in enumerate(matches.states):
        matched = np.flatnonzero(states.astype(bool) & is_included)
        is_true_positive = states[matched] == MatchState.TRUE_POSITIVE
        # An unmatched prediction counts if its area is in range, and a matched one if it is a true positive.
        corrections = np.append(0, np.cumsum(is_true_positive.astype(int) - matches.is_in_range[matched]))
        counts_before_class = in_range_counts[class_starts] + corrections[np.searchsorted(matched, class_starts)]
        cumulative_counts = (in_range_counts[matched + 1] + corrections[1:])[is_true_positive]

        labels = matches.labels[matched[is_true_positive]]
        offsets = np.searchsorted(labels, class_boundaries)  # of each class among the true positives
        true_positive_counts = np.arange(1, len(labels) + 1) - offsets[labels]
        precisions = true_positive_counts / (cumulative_counts - counts_before_class[labels])

        # Take the maximum precision between consecutive recall levels, then the envelope over the levels.
        class_stops = offsets[1:, None]
        level_starts = np.minimum(offsets[:-1, None] + required_counts - 1, class_stops)
        level_maxima = np.maximum.reduceat(np.append(precisions, 0), level_starts.ravel()).reshape(level_starts.shape)
        level_maxima[level_starts == class_stops] = 0  # This recall is never reached.
        class_aps[iou_index] = compute_precision_envelope(level_maxima.T).mean(0)
    return np.where(matches.object_counts > 0, class_aps, np.nan)


def _count_required_true_positives(object_counts: Indices) -> Indices:
    """Return (classes, 101): the lowest positive count whose recall reaches each level, in floating point as COCO."""
    totals = object_counts.clip(min=1)[:, None]
    counts = np.rint(CURVE_STEPS * totals).astype(np.int64)
    counts += counts / totals < CURVE_STEPS
    return counts.clip(min=1)


def _compute_average_recall(matches: _AreaMatches, max_detections: float) -> float | None:
    matched_threshold_counts = (matches.states == np.int8(MatchState.TRUE_POSITIVE)).sum(0, dtype=np.int8)
    weights = matched_threshold_counts * (matches.ranks_in_image < max_detections)
    true_positive_counts = np.bincount(matches.labels, weights, len(matches.object_counts)) / len(IOU_THRESHOLDS)
    has_objects = matches.object_counts > 0
    return _average(true_positive_counts[has_objects] / matches.object_counts[has_objects])


def _summarize_aps(class_aps: ClassValues) -> AveragePrecisions:
    return {"AP": _average(class_aps), "AP50": _average(class_aps[IOU_50]), "AP75": _average(class_aps[IOU_75])}


def _average(values: NDArray[np.float64]) -> float | None:
    """Return the mean of the values that are not NaN, or None if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None
