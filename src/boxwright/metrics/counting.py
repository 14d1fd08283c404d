"""Object counting errors at given score thresholds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import Sample
from boxwright.metrics.columns import compute_group_keys
from boxwright.metrics.matching import MatchResults


class CountErrors(NamedTuple):
    biases: list[float]  # for each class, the mean over images of the predicted count minus the true count
    mean_absolute_errors: list[float]
    empty_image_count: int
    false_positives_per_empty_image: float | None


def compute_count_errors(
    samples: Sequence[Sample], matches: MatchResults, thresholds: NDArray[np.float64]
) -> CountErrors:
    """Count the predictions at or above each class's threshold. A class is averaged over the images that label it."""
    ground_truth = matches.ground_truth
    is_selected = matches.scores >= thresholds[matches.labels]
    predicted_images = matches.image_indices[is_selected]
    images = np.concatenate([predicted_images, ground_truth.image_indices[ground_truth.is_evaluated]])
    labels = np.concatenate([matches.labels[is_selected], ground_truth.labels[ground_truth.is_evaluated]])
    signs = np.where(np.arange(len(labels)) < len(predicted_images), 1, -1)
    groups = np.unique_all(compute_group_keys(images, labels))
    errors = np.bincount(groups.inverse_indices, signs)
    group_labels = labels[groups.indices]

    unlabeled = np.fromiter((label for sample in samples for label in sample.unlabeled_classes), np.int64)
    image_counts = (len(samples) - np.bincount(unlabeled, minlength=matches.class_count)).clip(min=1)
    is_empty = np.bincount(ground_truth.image_indices, minlength=len(samples)) == 0
    empty_count = int(is_empty.sum())
    return CountErrors(
        biases=(np.bincount(group_labels, errors, matches.class_count) / image_counts).tolist(),
        mean_absolute_errors=(np.bincount(group_labels, abs(errors), matches.class_count) / image_counts).tolist(),
        empty_image_count=empty_count,
        false_positives_per_empty_image=int(is_empty[predicted_images].sum()) / empty_count if empty_count else None,
    )
