"""The order in which training images are drawn: repeat-factor sampling, as in LVIS (Gupta et al., 2019)."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from boxwright.training.loaders.sample import TrainingSample

RARE_CLASS_FRACTION = 0.3  # A class is rare if its image count is below this fraction of the most frequent class's.
MAX_REPEAT_FACTOR = 4


def compute_repeat_factors(samples: Sequence[TrainingSample]) -> NDArray[np.float64]:
    """Return how often each sample is drawn per epoch: the factor of its rarest class, from 1 to 4."""
    labels_per_image = [np.unique(sample.labels[~sample.is_ignored]) for sample in samples]
    image_counts = np.bincount(np.concatenate(labels_per_image), minlength=1).clip(min=1)
    class_factors = np.sqrt(RARE_CLASS_FRACTION * image_counts.max() / image_counts).clip(1, MAX_REPEAT_FACTOR)
    return np.array([class_factors[labels].max(initial=1) for labels in labels_per_image])


class RepeatFactorSampler:
    """An infinite sequence of indices, reshuffled every epoch, with random access by position."""

    def __init__(self, repeat_factors: NDArray[np.float64], seed: int) -> None:
        self._cumulative_factors = np.cumsum(repeat_factors)
        self._epoch_length = int(self._cumulative_factors[-1])
        self._seed = seed
        self._get_epoch_indices = lru_cache(maxsize=4)(self._shuffle_epoch)

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self._epoch_length)
        return int(self._get_epoch_indices(epoch)[offset])

    def _shuffle_epoch(self, epoch: int) -> NDArray[np.intp]:
        rng = np.random.default_rng([self._seed, epoch])
        # Systematic sampling: evenly spaced points give each index its repeat factor, rounded up or down.
        points = np.arange(self._epoch_length) + rng.random()
        return rng.permutation(np.searchsorted(self._cumulative_factors, points))
