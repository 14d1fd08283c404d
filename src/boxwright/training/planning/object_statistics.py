"""The distribution of the training objects' sizes and shapes. AP weights classes equally, so these statistics do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import sides
from boxwright.training.loaders.sample import TrainingSample

SMALL_OBJECT_QUANTILE = 0.2
MAX_SMALL_OBJECT_SIZE = 0.08  # of the long side
MIN_CLASS_OBJECT_COUNT = 5  # A class with fewer objects is too noisy to determine a statistic alone.
ASPECT_RATIOS = (0.25, 0.5, 1.0, 2.0, 4.0)
MIN_ASPECT_RATIO_FRACTION = 0.12  # of the objects


def get_view_size(sample: TrainingSample, tile_size: int) -> NDArray[np.float64]:
    """Return the (width, height) of the part of an image that one network input shows: all of it, or a tile."""
    return np.minimum(sample.size, tile_size or math.inf)


@dataclass(frozen=True, eq=False, kw_only=True)
class ObjectStatistics:
    """Each array has one value per object."""

    sizes: NDArray[np.float64]  # the square root of the area, as a fraction of the long side of the image or tile
    aspect_ratios: NDArray[np.float32]  # height / width
    labels: NDArray[np.int64]
    median_image_size: float  # the long side of the images or tiles, in pixels

    @classmethod
    def from_samples(cls, samples: Sequence[TrainingSample], tile_size: int = 0) -> Self:
        """Measure the objects of `samples`. A `tile_size` above 0 is for samples that will be tiled later."""
        widths, heights = np.concatenate([sides(sample.boxes) for sample in samples]).T
        long_sides = [get_view_size(sample, tile_size).max() for sample in samples]
        object_counts = [len(sample.boxes) for sample in samples]
        return cls(
            sizes=np.sqrt(widths * heights) / np.repeat(long_sides, object_counts),
            aspect_ratios=heights / widths,
            labels=np.concatenate([sample.labels for sample in samples]),
            median_image_size=float(np.median(long_sides)),
        )

    @property
    def weights(self) -> NDArray[np.float64]:
        """Weights that give every class the same total."""
        return 1 / np.bincount(self.labels)[self.labels]

    @property
    def small_size(self) -> float:
        """The size that a detector must reach in order to find most objects, and half of every class."""
        return min([self.compute_size_quantile(SMALL_OBJECT_QUANTILE), *self.compute_class_quantiles(self.sizes, 0.5)])

    @property
    def large_size(self) -> float:
        """The counterpart of `small_size` at the other end of the distribution."""
        quantile_size = self.compute_size_quantile(1 - SMALL_OBJECT_QUANTILE)
        return max([quantile_size, *self.compute_class_quantiles(self.sizes, 0.5)])

    @property
    def has_small_objects(self) -> bool:
        return self.small_size < MAX_SMALL_OBJECT_SIZE

    def compute_size_quantile(self, quantile: float) -> float:
        """Return a class-balanced quantile of `sizes`."""
        return float(np.quantile(self.sizes, quantile, weights=self.weights, method="inverted_cdf"))

    def split_by_class(self, values: NDArray[np.generic]) -> list[NDArray[np.float64]]:
        """Return the per-object `values` of each class that has at least `MIN_CLASS_OBJECT_COUNT` objects."""
        labels = np.flatnonzero(np.bincount(self.labels) >= MIN_CLASS_OBJECT_COUNT)
        return [values[self.labels == label].astype(np.float64) for label in labels]

    def compute_class_quantiles(self, values: NDArray[np.generic], quantile: float) -> list[float]:
        """Return a quantile of the per-object `values` for each class of `split_by_class`."""
        return [float(np.quantile(class_values, quantile)) for class_values in self.split_by_class(values)]

    def select_aspect_ratios(self) -> tuple[float, ...]:
        """Return those of `ASPECT_RATIOS` that are the nearest one for enough objects, or for a class's median."""
        nearest_indices = _find_nearest_ratio_indices(self.aspect_ratios)
        fractions = np.bincount(nearest_indices, self.weights, len(ASPECT_RATIOS)) / self.weights.sum()
        is_selected = fractions >= MIN_ASPECT_RATIO_FRACTION
        class_medians = np.array(self.compute_class_quantiles(self.aspect_ratios, 0.5))
        is_selected[_find_nearest_ratio_indices(class_medians)] = True
        return tuple(np.compress(is_selected, ASPECT_RATIOS).tolist())


def _find_nearest_ratio_indices(aspect_ratios: NDArray[np.floating]) -> NDArray[np.intp]:
    return np.abs(np.log(aspect_ratios)[:, None] - np.log(ASPECT_RATIOS)).argmin(1)
