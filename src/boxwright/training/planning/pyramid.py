"""Choice of a window family's image pyramid, from the sizes and shapes of the objects."""

import math
from typing import NamedTuple

import numpy as np

from boxwright.nn.window_geometry import WindowGeometry
from boxwright.training.planning.object_statistics import ObjectStatistics

SCALE_TOLERANCE = 1.2  # A level is meant for objects that are smaller or larger than its nominal size by this factor.
MAX_SCALE_TOLERANCE = math.sqrt(2)  # Beyond this factor, a window's IoU with the object is below 0.5.
MAX_SCALE_STEP = 1.4
MIN_SCALE_STEP = 1.25  # Closer levels add more time than accuracy.
MIN_SCALE_RANGE = 1.6  # the ratio of the largest level to the smallest
SMALLEST_OBJECT_QUANTILE = 0.05
SMALLEST_CLASS_OBJECT_QUANTILE = 0.15  # within the class of the smallest objects
LARGEST_OBJECT_QUANTILE = 0.98


class LevelSizeLimit(NamedTuple):
    """Limits on the long side of the largest pyramid level, in pixels. Prediction time is quadratic in it."""

    single: int
    combined: int  # of one image with the area of the largest levels of all aspect ratios

    def get_max_size(self, aspect_ratio_count: int) -> float:
        return min(self.single, self.combined / math.sqrt(aspect_ratio_count))


LEVEL_SIZE_LIMIT = LevelSizeLimit(single=768, combined=1200)
MOBILE_LEVEL_SIZE_LIMIT = LevelSizeLimit(single=2048, combined=2400)  # for a backbone such as MobileNet


def compute_required_level_size(objects: ObjectStatistics, object_size: float) -> float:
    """Return the long side below which a window for objects of `object_size` pixels misses the small objects."""
    return object_size / MAX_SCALE_TOLERANCE / objects.small_size


def select_pyramid(
    objects: ObjectStatistics, geometry: WindowGeometry, max_size: float, size: int | None
) -> tuple[int, tuple[float, ...]]:
    """Return the long side of the largest level, unless `size` gives it, and each level's scale relative to it.

    The largest level enlarges the image if the smallest objects are smaller than the window.
    """
    class_sizes = objects.compute_class_quantiles(objects.sizes, SMALLEST_CLASS_OBJECT_QUANTILE)
    smallest_object_size = min([objects.compute_size_quantile(SMALLEST_OBJECT_QUANTILE), *class_sizes])
    class_sizes = objects.compute_class_quantiles(objects.sizes, 0.5)
    largest_object_size = max([objects.compute_size_quantile(LARGEST_OBJECT_QUANTILE), *class_sizes])
    size = size or round(min(geometry.object_size / smallest_object_size / SCALE_TOLERANCE, max_size))
    smallest_level_size = geometry.object_size / largest_object_size * SCALE_TOLERANCE
    scale_range = max(size / smallest_level_size, MIN_SCALE_RANGE)

    level_count = geometry.scale_count
    if level_count is None:
        level_count = max(math.ceil(math.log(scale_range, MAX_SCALE_STEP)) + 1, geometry.min_scale_count)
        scale_range = max(scale_range, MIN_SCALE_STEP ** (level_count - 1))
    return size, tuple(np.geomspace(1, 1 / scale_range, level_count).round(4).tolist())
