"""All metrics of one evaluation."""

from collections.abc import Sequence

import numpy as np

from boxwright.data.dataset import Sample
from boxwright.errors import BoxwrightError
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.metrics.bootstrap import bootstrap_ap_intervals
from boxwright.metrics.coco import compute_coco_metrics
from boxwright.metrics.columns import GroundTruthColumns, ImageMasks, PredictionColumns
from boxwright.metrics.counting import compute_count_errors
from boxwright.metrics.matching import MatchResults, match_columns
from boxwright.metrics.precision_recall import Objective, compute_voc_average_precision, select_operating_point
from boxwright.metrics.results import BestF1, ClassMetrics, Metrics, VocMetrics

DEFAULT_SCORE_THRESHOLD = 0.5


def compute_metrics(
    samples: Sequence[Sample],
    predictions: Sequence[ScoredBoxes],
    class_names: Sequence[str],
    iou_threshold: float = 0.5,
    *,
    masks: ImageMasks | None = None,
    score_thresholds: Sequence[float] | None = None,
    interval: bool = False,
) -> Metrics:
    """Evaluate each sample's predictions. A class without objects is excluded from the means.

    `iou_threshold` applies to the VOC metrics, F1 and counting. With predicted `masks`, overlaps are those of masks,
    and only the images that have a mask for every object are evaluated. Objects are counted at each class's
    `score_thresholds`, by default at the threshold of the best F1. `interval` adds bootstrap intervals,
    if at least two images have objects.
    """
    image_count = len(samples)
    gt_masks = None
    if masks is not None:
        indices, gt_masks = _find_images_with_masks(samples)
        samples = [samples[index] for index in indices]
        predictions = [predictions[index] for index in indices]
        masks = [masks[index] for index in indices]
    matches = match_columns(
        GroundTruthColumns.from_samples(samples, gt_masks),
        PredictionColumns.from_images(samples, predictions, masks),
        len(class_names),
        iou_threshold,
    )
    coco_metrics, class_aps = compute_coco_metrics(samples, matches.ground_truth, matches.predictions, len(class_names))
    voc_metrics, class_voc_metrics = _compute_voc_metrics(matches)
    best_f1 = _find_best_f1(matches)
    if not score_thresholds:
        score_thresholds = [best_f1["threshold"] if best_f1 else DEFAULT_SCORE_THRESHOLD] * len(class_names)
    count_errors = compute_count_errors(samples, matches, np.array(score_thresholds))
    classes: dict[str, ClassMetrics] = {
        name: {
            "objects": int(matches.object_counts[label]),
            **class_aps[label],
            **class_voc_metrics[label],
            "threshold": float(score_thresholds[label]),
            "count_bias": count_errors.biases[label],
            "count_mae": count_errors.mean_absolute_errors[label],
        }
        for label, name in enumerate(class_names)
    }
    metrics: Metrics = {
        "images": len(samples),
        "objects": int(matches.object_counts.sum()),
        **coco_metrics,
        "voc_iou": iou_threshold,
        **voc_metrics,  # type: ignore[typeddict-item]  # mypy expects the optional keys too.
        "best_f1": best_f1,
        "empty_images": count_errors.empty_image_count,
        "false_alarms_per_empty_image": count_errors.false_positives_per_empty_image,
        "classes": classes,
    }
    if interval and matches.ground_truth.is_evaluated.any():
        _add_intervals(metrics, matches)
    if masks is not None:
        metrics["measure"] = "masks"
        metrics["images_without_masks"] = image_count - len(samples)
    return metrics


def _find_images_with_masks(samples: Sequence[Sample]) -> tuple[list[int], ImageMasks]:
    """Return the indices of the samples that have a mask for every object, and those masks."""
    masks_by_index = {}
    for index, sample in enumerate(samples):
        masks = [mask for mask in sample.encode_masks() if mask]
        if len(masks) == len(sample.boxes):
            masks_by_index[index] = masks
    if not any(masks_by_index.values()):
        raise BoxwrightError(f"Cannot evaluate masks: none of the {len(samples)} images has a mask for every object.")
    return list(masks_by_index), list(masks_by_index.values())


def _compute_voc_metrics(matches: MatchResults) -> tuple[VocMetrics, list[VocMetrics]]:
    """Return the mAP and the AP of each class."""
    undefined = VocMetrics(voc_11_point=None, voc_all_point=None)
    class_metrics = [undefined] * matches.class_count
    class_aps = []
    for label in np.flatnonzero(matches.object_counts):
        is_true_positive = matches.is_true_positive[matches.indices_by_class[label]]
        ap = compute_voc_average_precision(is_true_positive, matches.object_counts[label])
        class_metrics[label] = VocMetrics(voc_11_point=ap.eleven_point, voc_all_point=ap.all_point)
        class_aps.append(ap)
    if not class_aps:
        return undefined, class_metrics
    eleven_point, all_point = np.mean(class_aps, 0).tolist()
    return VocMetrics(voc_11_point=eleven_point, voc_all_point=all_point), class_metrics


def _find_best_f1(matches: MatchResults) -> BestF1 | None:
    """Return the single threshold with the best F1 over all classes."""
    object_count = int(matches.object_counts.sum())
    point = select_operating_point(Objective("f1"), matches.scores, matches.is_true_positive, object_count)
    if point is None:
        return None
    return {"threshold": point.threshold, "precision": point.precision, "recall": point.recall, "f1": point.f1}


def _add_intervals(metrics: Metrics, matches: MatchResults) -> None:
    ground_truth = matches.ground_truth
    if len(np.unique(ground_truth.image_indices[ground_truth.is_evaluated])) == 1:
        # One image says nothing about the variation between images, although its resamples all agree.
        metrics["AP_interval"] = [0.0, 1.0]
        metrics["AP50_interval"] = [0.0, 1.0]
        return
    if matches.iou_threshold != 0.5:
        matches = match_columns(ground_truth, matches.predictions, matches.class_count, 0.5)
    ap_offsets, ap50_offsets = bootstrap_ap_intervals(matches, metrics["images"])
    metrics["AP_interval"] = (ap_offsets + (metrics["AP"] or 0)).clip(0, 1).tolist()
    metrics["AP50_interval"] = (ap50_offsets + (metrics["AP50"] or 0)).clip(0, 1).tolist()
