"""The recipe of grid YOLO and the localizer, in which a grid cell can be assigned only one object."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from boxwright.geometry import area, covered_share, sides
from boxwright.images.decoding import Window
from boxwright.models.yolo_grid import GridHead
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.budget import PlanRequest
from boxwright.training.planning.plan import TrainingPlan
from boxwright.training.recipes.architecture import find_cell_collisions
from boxwright.training.recipes.base import PreparedSamples, Recipe, SampleRequest
from boxwright.training.recipes.full_image import create_full_image_plan

log = logging.getLogger(__name__)

CROPPED_IMAGE_INTERVAL = 4
BACKGROUND_ATTEMPT_COUNT = 30


class GridRecipe(Recipe):
    supports_mosaic = False  # A mosaic would put more objects into each cell.
    has_fixed_grid = True

    def __init__(self, head: GridHead) -> None:
        self._grid_size = head.options.grid
        self._is_localizer = self._grid_size == 1
        self.supports_feature_distillation = not self._is_localizer

    def prepare_samples(self, samples: list[TrainingSample], request: SampleRequest) -> PreparedSamples:
        samples = super().prepare_samples(samples, request).samples
        statistics = {"lost_objects": report_cell_collisions(samples, self._grid_size)}
        if self._is_localizer:
            samples = add_localizer_crops(samples)
        return PreparedSamples(samples, statistics)

    def create_plan(self, request: PlanRequest) -> TrainingPlan:
        if self._is_localizer:
            request = replace(request, samples=[_keep_largest_object(sample) for sample in request.samples])
        return create_full_image_plan(request, allow_crops=False)


def report_cell_collisions(samples: Sequence[TrainingSample], grid_size: int) -> int:
    """Log and return the number of objects whose center lies in the same cell as that of a larger object."""
    object_count = sum(np.count_nonzero(~sample.is_ignored) for sample in samples)
    collision_counts = [int(find_cell_collisions(sample, grid_size).sum()) for sample in samples]
    collision_count = sum(collision_counts)
    if grid_size > 1:
        log.info(
            "%d of %d objects share a cell of the %d×%d grid with a larger object and are not training targets.",
            collision_count,
            object_count,
            grid_size,
            grid_size,
        )
    elif collision_count:
        log.warning(
            "%d images have several objects. The localizer trains on the largest of each.",
            np.count_nonzero(collision_counts),
        )
    return collision_count


def add_localizer_crops(samples: Sequence[TrainingSample]) -> list[TrainingSample]:
    """Add background crops, as negatives for objectness, and as many object crops, so that scale is no cue."""
    rng = np.random.default_rng(0)
    extended_samples = []
    for index, sample in enumerate(samples):
        extended_samples.append(sample)
        windows = (sample_background_window(sample, rng), _sample_object_window(sample, rng))
        if index % CROPPED_IMAGE_INTERVAL == 0:
            extended_samples += [sample.crop_to_window(window) for window in windows if window]
    return extended_samples


def sample_background_window(sample: TrainingSample, rng: Generator) -> Window | None:
    """Return a random window that overlaps no object, or None if no attempt finds one."""
    sizes = np.ceil(rng.uniform(0.25, 0.7, (BACKGROUND_ATTEMPT_COUNT, 2)) * sample.size)
    corners = np.floor(rng.random(sizes.shape) * (sample.size - sizes))
    windows = np.hstack([corners, corners + sizes])
    background_windows = windows[(covered_share(windows[:, None], sample.boxes) == 0).all(1)]
    return tuple(background_windows[0].astype(int).tolist()) if len(background_windows) else None


def _sample_object_window(sample: TrainingSample, rng: Generator) -> Window | None:
    boxes = sample.boxes[~sample.is_ignored]
    if not len(boxes):
        return None
    box = boxes[rng.choice(len(boxes))]
    margins = rng.uniform(0.05, 0.8, (2, 2)) * sides(box)
    top_left = np.floor(box[:2] - margins[0]).clip(min=0)
    bottom_right = np.minimum(np.ceil(box[2:] + margins[1]), sample.size)
    return tuple(np.concatenate([top_left, bottom_right]).astype(int).tolist())


def _keep_largest_object(sample: TrainingSample) -> TrainingSample:
    areas = area(sample.boxes)
    return sample.filter_objects(areas == areas.max(initial=0))
