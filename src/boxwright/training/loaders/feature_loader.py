"""Batches of cached features, for training a head on a frozen backbone."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from boxwright.geometry import Placement
from boxwright.images.transforms import PADDING_VALUE
from boxwright.training.distributed.process_group import SINGLE_PROCESS, DistributedContext
from boxwright.training.loaders.annotations import collate_targets
from boxwright.training.loaders.batch import FINAL_PHASE_START, Batch
from boxwright.training.loaders.cached_views import CachedViews
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.loaders.sampler import RepeatFactorSampler, compute_repeat_factors

CPU = torch.device("cpu")
BATCHES_PER_ASPECT_GROUP = 4  # The views of this many batches are sorted by shape, which reduces padding.
CANVAS_SIZE_QUANTILE = 0.7  # of the view sizes in a batch; larger views are cropped and smaller ones padded
CROP_FRACTION = 0.7  # of the canvas's width and height: it halves the cost of a step and varies the views
MAX_FIXED_GRID_CROP_FRACTION = 1.1
CHANNEL_DROPOUT_PROBABILITY = 0.15  # Without it, a head overfits to the few cached views of each image.


class FeatureLoader:
    """Stacks random crops of cached feature maps, with channel dropout.

    `batch_size` is the total over all ranks. `has_fixed_grid` is for a head whose grid spans the whole view: cropping
    changes the object scale for such a head, so the crop size is randomized too. Batches are assembled on `device`,
    where up to `max_resident_bytes` of views stay after their first use.
    """

    def __init__(
        self,
        views: CachedViews,
        samples: Sequence[TrainingSample],
        *,
        size_divisor: int,
        batch_size: int,
        seed: int,
        has_fixed_grid: bool = False,
        device: torch.device = CPU,
        max_resident_bytes: float = 0,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._views = views
        self._device = device
        self._resident_views: dict[int, list[Tensor]] = {}
        self._remaining_resident_bytes = max_resident_bytes
        self._size_divisor = size_divisor
        self._batch_size = batch_size
        self._seed = seed
        self._has_fixed_grid = has_fixed_grid
        self._local_slice = distributed.get_local_slice(batch_size)
        sample_indices = [views[view_index].sample_index for view_index in range(len(views))]
        self._sampler = RepeatFactorSampler(compute_repeat_factors(samples)[sample_indices], seed)

    def load_batch(self, step: int, progress: float) -> Batch:
        """Return this rank's views of the batch for `step`. Every rank draws the random numbers of the whole batch."""
        rng = np.random.default_rng([self._seed, step, 2])
        view_indices = self._sample_view_indices(step)
        # Sizes and offsets are in cells of `size_divisor` pixels, the smallest shift that all feature levels allow.
        view_cells = np.array([self._views[index].size for index in view_indices]) // self._size_divisor
        canvas_cells = self._sample_canvas_cells(view_cells, progress, rng)
        # Sampling beyond both ends and clipping covers the borders nearly as often as the center.
        relative_offsets = (rng.random(view_cells.shape) * 1.6 - 0.3).clip(0, 1)
        offset_cells = np.round(relative_offsets * (view_cells - canvas_cells).clip(min=0)).astype(int)

        local_indices = view_indices[self._local_slice]
        local_offset_cells = offset_cells[self._local_slice]
        views = [self._views[index] for index in local_indices]
        pixel_maps, *feature_levels = zip(*map(self._load_view, local_indices), strict=True)

        def stack_crops(maps: Sequence[Tensor], padding: Tensor) -> Tensor:
            padding = padding.to(self._device)
            units_per_cell = maps[0].shape[1] // (views[0].size[0] // self._size_divisor)
            return _stack_crops(maps, local_offset_cells * units_per_cell, canvas_cells * units_per_cell, padding)

        images = stack_crops(pixel_maps, torch.tensor(PADDING_VALUE, dtype=torch.uint8))
        features = []
        for level_maps in feature_levels:
            level = stack_crops(level_maps, torch.tensor(0.0)).permute(0, 3, 1, 2)
            level *= self._sample_dropout_scales(level.shape[1], rng).to(self._device)
            features.append(level)

        window = (0, 0, images.shape[2], images.shape[1])
        annotations = [
            view.annotations.transform(Placement((1, 1), (-x, -y)), window)
            for view, (x, y) in zip(views, (local_offset_cells * self._size_divisor).tolist(), strict=True)
        ]
        return Batch(
            images=images,
            targets=collate_targets(annotations),
            sample_indices=[view.sample_index for view in views],
            features=features,
        )

    def _load_view(self, view_index: int) -> list[Tensor]:
        """Return a view's pixels and then its feature maps, on the device."""
        if view_index in self._resident_views:
            return self._resident_views[view_index]
        entry = self._views.load_features(view_index)
        arrays = (np.require(array, requirements="W") for array in (entry.pixels, *entry.features))
        tensors = [torch.as_tensor(array, device=self._device) for array in arrays]
        if entry.size_bytes <= self._remaining_resident_bytes:
            self._remaining_resident_bytes -= entry.size_bytes
            self._resident_views[view_index] = tensors
        return tensors

    def _sample_view_indices(self, step: int) -> list[int]:
        group_index, index_in_group = divmod(step, BATCHES_PER_ASPECT_GROUP)
        group_size = BATCHES_PER_ASPECT_GROUP * self._batch_size
        positions = range(group_index * group_size, (group_index + 1) * group_size)
        view_indices = [self._sampler[position] for position in positions]
        view_indices.sort(key=lambda index: self._views[index].size[0] - self._views[index].size[1])
        batch_order = np.random.default_rng([self._seed, group_index, 3]).permutation(BATCHES_PER_ASPECT_GROUP)
        start = batch_order[index_in_group] * self._batch_size
        return view_indices[start : start + self._batch_size]

    def _sample_canvas_cells(self, view_cells: NDArray[np.int64], progress: float, rng: Generator) -> NDArray[np.int64]:
        canvas_cells = np.quantile(view_cells, CANVAS_SIZE_QUANTILE, axis=0)
        if progress < FINAL_PHASE_START:
            if self._has_fixed_grid:
                canvas_cells *= rng.uniform(CROP_FRACTION, MAX_FIXED_GRID_CROP_FRACTION, 2)
            else:
                canvas_cells *= CROP_FRACTION
        return np.ceil(canvas_cells).astype(int)

    def _sample_dropout_scales(self, channel_count: int, rng: Generator) -> Tensor:
        """Return (B, C, 1, 1) factors that zero some channels and preserve the expected value."""
        keep_mask = rng.random((self._batch_size, channel_count, 1, 1)) > CHANNEL_DROPOUT_PROBABILITY
        return torch.from_numpy(keep_mask[self._local_slice]) / (1 - CHANNEL_DROPOUT_PROBABILITY)


def _stack_crops(
    maps: Sequence[Tensor], offsets: NDArray[np.int64], crop_size: NDArray[np.int64], padding: Tensor
) -> Tensor:
    """Crop each (H, W, C) map at its (x, y) offset, and stack them as (B, height, width, C) in `padding`'s dtype."""
    width, height = crop_size.tolist()
    stacked = padding.repeat(len(maps), height, width, maps[0].shape[2])
    for destination, source, (x, y) in zip(stacked, maps, offsets, strict=True):
        crop = source[y : y + height, x : x + width]
        destination[: crop.shape[0], : crop.shape[1]] = crop
    return stacked
