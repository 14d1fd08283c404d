"""Choice of the family options that depend on the training objects and must be known before the network is built."""

import logging
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from boxwright.errors import format_parameter
from boxwright.geometry import area, centres
from boxwright.models import get_preset, overfeat, parse_options, sliding_window
from boxwright.models.faster_rcnn import FasterRcnnOptions
from boxwright.models.yolo_grid import compute_cell_size
from boxwright.nn.backbones.base import PYRAMID_STRIDES
from boxwright.training.config import TrainingConfig
from boxwright.training.initialization import DEFAULT_PRESET
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.input_size import select_input_size
from boxwright.training.planning.object_statistics import ObjectStatistics, get_view_size
from boxwright.training.planning.plan import HEAD_STAGE, NETWORK_STAGE
from boxwright.training.planning.pyramid import LEVEL_SIZE_LIMIT, compute_required_level_size

log = logging.getLogger(__name__)

GRID_SIZES = (7, 14, 20, 28, 40, 56)  # from the paper's
MAX_COLLISION_FRACTION = 0.1  # of the objects, class-balanced
MAX_CLASS_COLLISION_FRACTION = 0.25
MAX_CELL_SIZE = 1.5  # in small objects
MIN_POINTS_PER_SMALL_OBJECT = 1.2  # along each axis; a point can vote only for a box that contains it
MIN_ANCHOR_SIZE = 12  # in pixels; on a stride of 8, smaller anchors would overlap few objects
ANCHOR_SIZE_TOLERANCE = 1.3  # An anchor suits objects that are smaller or larger by this factor.


def plan_architecture(config: TrainingConfig, samples: Sequence[TrainingSample]) -> TrainingConfig:
    """Return `config` with the options and the preset that the untiled `samples` call for, unless it sets them.

    The result depends on neither the machine nor the budget, so a resumed run gets the same one.
    """
    tile_size = config.tile or 0
    objects = ObjectStatistics.from_samples(samples, tile_size)
    match config.family:
        case "sliding-window":
            options = parse_options(config.family, config.options)
            assert isinstance(options, sliding_window.SlidingWindowOptions)
            aspect_ratios = options.aspects or objects.select_aspect_ratios()
            return _plan_window(config, objects, sliding_window.OBJECT_SIZE, len(aspect_ratios))
        case "overfeat":
            return _plan_window(config, objects, overfeat.OBJECT_SIZE, 1)
        case "yolo-grid":
            return _set_default_options(config, grid=_select_grid_size(samples, objects, tile_size))
        case "rcnn":
            return _set_default_options(config, voting=True)
        case "faster-rcnn":
            return _plan_anchors(config, objects)
    return config


def _set_default_options(config: TrainingConfig, **options: object) -> TrainingConfig:
    return replace(config, options=options | config.options)


def _plan_window(
    config: TrainingConfig, objects: ObjectStatistics, object_size: float, aspect_ratio_count: int
) -> TrainingConfig:
    """Halve the window if the pyramid would be too large. If it still is, change to the mobile backbone as well."""
    max_size = LEVEL_SIZE_LIMIT.get_max_size(aspect_ratio_count)
    if compute_required_level_size(objects, object_size) <= max_size:
        return config
    config = _set_default_options(config, small_window=True)
    is_cost_explicit = config.preset or config.backbone or config.size
    if is_cost_explicit or compute_required_level_size(objects, object_size / 2) <= max_size:
        return config
    log.info(
        "Using %s: the small objects need a pyramid that is too large for the default backbone.",
        format_parameter("preset", "fast"),
    )
    return replace(config, preset="fast")


def find_cell_collisions(sample: TrainingSample, grid_size: int, tile_size: int = 0) -> NDArray[np.bool_]:
    """Return a (G,) mask of the objects whose center lies in the same grid cell as that of a larger object."""
    indices = np.flatnonzero(~sample.is_ignored)
    indices = indices[np.argsort(-area(sample.boxes[indices]), kind="stable")]
    cells = np.floor(centres(sample.boxes[indices]) * grid_size / get_view_size(sample, tile_size))
    if not tile_size:  # The center of a tile's truncated object may lie outside the tile.
        cells = cells.clip(0, grid_size - 1)
    _, first_indices = np.unique(cells @ [1, 1j], return_index=True)
    is_collision = ~sample.is_ignored
    is_collision[indices[first_indices]] = False
    return is_collision


def _select_grid_size(samples: Sequence[TrainingSample], objects: ObjectStatistics, tile_size: int) -> int:
    """Return the smallest grid that gives nearly every object its own cell, and resolves the small objects.

    More boxes per cell would not help: as in the paper, a cell is responsible for only one object.
    """
    min_grid_size = 1 / (MAX_CELL_SIZE * objects.small_size)
    min_point_count = MIN_POINTS_PER_SMALL_OBJECT / objects.small_size

    def is_sufficient(grid_size: int) -> bool:
        if grid_size < min_grid_size or grid_size * compute_cell_size(grid_size) < min_point_count:
            return False
        is_collision = np.concatenate([find_cell_collisions(sample, grid_size, tile_size) for sample in samples])
        return np.average(is_collision, weights=objects.weights) <= MAX_COLLISION_FRACTION and all(
            class_mask.mean() <= MAX_CLASS_COLLISION_FRACTION for class_mask in objects.split_by_class(is_collision)
        )

    return next(filter(is_sufficient, GRID_SIZES), GRID_SIZES[-1])


def _plan_anchors(config: TrainingConfig, objects: ObjectStatistics) -> TrainingConfig:
    """Extend the default anchors by the sizes and aspect ratios that the objects need."""
    options = parse_options("faster-rcnn", config.options)
    assert isinstance(options, FasterRcnnOptions)
    is_frozen = get_preset("faster-rcnn", config.preset or DEFAULT_PRESET).is_frozen
    input_size = config.size or select_input_size(objects, HEAD_STAGE if is_frozen else NETWORK_STAGE)
    anchor_sizes = options.get_anchor_sizes()
    while anchor_sizes[0] > max(ANCHOR_SIZE_TOLERANCE * objects.small_size * input_size, 2 * MIN_ANCHOR_SIZE):
        anchor_sizes = (anchor_sizes[0] / 2, *anchor_sizes)
    coarsest_level_scale = PYRAMID_STRIDES[-1] / PYRAMID_STRIDES[0] if options.pyramid else 1
    while ANCHOR_SIZE_TOLERANCE * coarsest_level_scale * anchor_sizes[-1] < objects.large_size * input_size:
        anchor_sizes = (*anchor_sizes, 2 * anchor_sizes[-1])
    anchor_ratios = sorted({*options.anchor_ratios, *objects.select_aspect_ratios()})
    return _set_default_options(config, anchor_sizes=anchor_sizes, anchor_ratios=tuple(anchor_ratios))
