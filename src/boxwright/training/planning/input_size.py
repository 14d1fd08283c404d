"""Choice of the input size and the training canvas, from the sizes of the images and their objects."""

import math
from collections.abc import Sequence

import numpy as np

from boxwright.images.transforms import compute_scaled_size, round_up_to_multiple
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.object_statistics import SMALL_OBJECT_QUANTILE, ObjectStatistics
from boxwright.training.planning.plan import HEAD_STAGE, NETWORK_STAGE

SIZE_RANGES = {HEAD_STAGE: (320, 896), NETWORK_STAGE: (320, 640)}
SMALL_OBJECT_TARGET_PIXELS = {HEAD_STAGE: 32, NETWORK_STAGE: 28}
# Upscaling adds no detail, but it gives a transformer's coarse token grid more cells per object.
MAX_UPSCALE_FACTORS = {HEAD_STAGE: 1.5, NETWORK_STAGE: 1.0}
MAX_AFFORDABLE_SIZE_FACTOR = 1.15
MIN_INPUT_SIZE = 128
SIZE_STEP = 64  # coarse, so that a later run picks the same size and reuses the cached features
MIN_CANVAS_SIZE = 64  # Batch norm needs more than one cell on the coarsest feature map.
MIN_CROP_FRACTION = 0.65


def compute_canvas_size(samples: Sequence[TrainingSample], input_size: float, size_divisor: int) -> tuple[int, int]:
    """Return the mean (width, height) of the images at the long side `input_size`, which minimizes padding."""
    width, height = np.mean([compute_scaled_size(sample.size, input_size) for sample in samples], axis=0)
    return (
        round_up_to_multiple(max(width - 8, MIN_CANVAS_SIZE), size_divisor),
        round_up_to_multiple(max(height - 8, MIN_CANVAS_SIZE), size_divisor),
    )


def compute_crop_fraction(samples: Sequence[TrainingSample]) -> float:
    """Return the fraction of an image's width and height that a training view covers.

    Where objects are small, a crop is as informative per pixel as the whole image, and leaves time for a higher
    resolution.
    """
    large_object_size = np.quantile(ObjectStatistics.from_samples(samples).sizes, 0.9)
    return float(np.clip(3 * large_object_size, MIN_CROP_FRACTION, 1))


def select_input_size(objects: ObjectStatistics, stage_name: str, affordable_size: float = math.inf) -> int:
    """Return the geometric mean of the size that small objects need and `affordable_size`, within limits."""
    min_size, max_size = SIZE_RANGES[stage_name]
    small_object_size = objects.compute_size_quantile(SMALL_OBJECT_QUANTILE)
    size = float(np.clip(SMALL_OBJECT_TARGET_PIXELS[stage_name] / small_object_size, min_size, max_size))
    if math.isfinite(affordable_size):
        size = min(math.sqrt(size * affordable_size), MAX_AFFORDABLE_SIZE_FACTOR * affordable_size)
    upscale_limit = max(objects.median_image_size * MAX_UPSCALE_FACTORS[stage_name], MIN_INPUT_SIZE)
    return SIZE_STEP * round(min(max(size, min_size), max_size, upscale_limit) / SIZE_STEP)
