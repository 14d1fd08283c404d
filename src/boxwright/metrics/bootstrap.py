"""Bootstrap confidence intervals for AP, by resampling images with replacement."""

import math

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry.arrays import Indices
from boxwright.metrics.coco_matching import IOU_THRESHOLDS
from boxwright.metrics.matching import MatchResults, group_indices_by_label, select_first_per_object
from boxwright.metrics.precision_recall import compute_precision_envelope

RESAMPLE_COUNT = 200
MAX_CURVE_POINTS = 256  # per class; a longer precision-recall curve is binned, which bounds time and memory

type ImageWeights = NDArray[np.float32]  # (images, resamples): how often each image is drawn


def bootstrap_ap_intervals(matches: MatchResults, image_count: int) -> NDArray[np.float64]:
    """Return (2, 2): for AP and AP50, the ends of the 95% interval of all-point AP, relative to its mean.

    `matches` must be matched at IoU 0.5.
    """
    draws = np.random.default_rng(0).multinomial(image_count, np.full(image_count, 1 / image_count), RESAMPLE_COUNT)
    weights = np.ascontiguousarray(draws.T, np.float32)
    ground_truth = matches.ground_truth
    gt_images = ground_truth.image_indices[ground_truth.is_evaluated]
    objects_by_class = group_indices_by_label(ground_truth.labels[ground_truth.is_evaluated], matches.class_count)
    ap_sums = np.zeros((len(IOU_THRESHOLDS), RESAMPLE_COUNT))
    class_counts = np.zeros(RESAMPLE_COUNT)
    for gt_indices, indices in zip(objects_by_class, matches.indices_by_class, strict=True):
        (object_counts,) = _count_by_bin(weights, gt_images[gt_indices], np.zeros_like(gt_indices), 1)
        class_counts += object_counts > 0
        ap_sums += _sum_interpolated_precisions(matches, indices, weights) / object_counts.clip(min=1)
    mean_aps = ap_sums[:, class_counts > 0] / class_counts[class_counts > 0]
    ap_and_ap50 = np.stack([mean_aps.mean(0), mean_aps[0]])
    return np.quantile(ap_and_ap50 - ap_and_ap50.mean(1, keepdims=True), [0.025, 0.975], axis=1).T


def _sum_interpolated_precisions(matches: MatchResults, indices: Indices, weights: ImageWeights) -> NDArray[np.float64]:
    """Return (IoU thresholds, resamples): one class's AP times its object count. `indices` are its predictions."""
    sums = np.zeros((len(IOU_THRESHOLDS), RESAMPLE_COUNT))
    assigned = indices[matches.overlaps[indices] >= IOU_THRESHOLDS[0]]
    if not len(assigned):
        return sums
    bin_size = math.ceil(len(assigned) / MAX_CURVE_POINTS)
    bin_ends = assigned[::-bin_size][::-1]

    def count_predictions(selected: Indices) -> NDArray[np.float32]:
        bins = np.searchsorted(bin_ends, selected)
        return _count_by_bin(weights, matches.image_indices[selected], bins, len(bin_ends))

    prediction_counts = count_predictions(indices[indices <= bin_ends[-1]]).cumsum(0)
    for iou_index, iou_threshold in enumerate(IOU_THRESHOLDS):
        assigned = assigned[matches.overlaps[assigned] >= iou_threshold]
        true_positive_counts = count_predictions(select_first_per_object(assigned, matches.gt_indices))
        precisions = true_positive_counts.cumsum(0) / prediction_counts.clip(min=1)
        sums[iou_index] = (compute_precision_envelope(precisions) * true_positive_counts).sum(0)
    return sums


def _count_by_bin(weights: ImageWeights, image_indices: Indices, bins: Indices, bin_count: int) -> NDArray[np.float32]:
    """Return (bins, resamples): the number of rows in each bin, each row weighted by the draws of its image."""
    images, columns = np.unique_inverse(image_indices)
    counts = np.bincount(bins * len(images) + columns, minlength=bin_count * len(images))
    return counts.reshape(bin_count, len(images)).astype(np.float32) @ weights[images]
