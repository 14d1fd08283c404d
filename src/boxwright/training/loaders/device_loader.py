"""Batches that are augmented on a GPU, from decoded images that stay in its memory."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from boxwright.concurrency import map_with_prefetch
from boxwright.geometry import area
from boxwright.geometry.overlap import intersect_boxes
from boxwright.images.decoding import Pixels
from boxwright.images.transforms import PADDING_VALUE, compute_scaled_size, resize_pixels
from boxwright.nn.targets import Targets
from boxwright.progress import track_progress
from boxwright.training.devices.selection import get_resident_budget_bytes
from boxwright.training.distributed.process_group import SINGLE_PROCESS, DistributedContext
from boxwright.training.loaders.annotations import MIN_VISIBLE_FRACTION
from boxwright.training.loaders.augmentation import MAX_SCALE_JITTER, ROTATIONS, sample_color_matrices
from boxwright.training.loaders.batch import FINAL_PHASE_START, Batch
from boxwright.training.loaders.image_loader import MOSAIC_PROBABILITY, MOSAIC_SCALE
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.loaders.sampler import RepeatFactorSampler, compute_repeat_factors

UPLOAD_CHUNK_SIZE = 256  # images
IS_SECOND_HALF = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], bool)  # each mosaic quadrant's half along x and y


class BatchLayout(NamedTuple):
    """Four placed images for each of B views. Without a mosaic, the first quadrant is the whole canvas."""

    sample_indices: NDArray[np.int64]  # (B, 4)
    splits: NDArray[np.float32]  # (B, 2) the canvas point at which the quadrants meet
    windows: NDArray[np.float32]  # (B, 4, 4) xyxy quadrants
    origins: NDArray[np.float32]  # (B, 4, 2) canvas position of each image's (0, 0)
    extents: NDArray[np.float32]  # (B, 4, 2) canvas size of each image, negative along an axis that is flipped
    is_transposed: NDArray[np.bool_]  # (B, 4) The image's x and y are swapped before it is placed.
    color_matrices: NDArray[np.float32]  # (B, 3, 4)


def can_load_on_device(samples: Sequence[TrainingSample], input_size: int, device: torch.device) -> bool:
    """Return whether `samples` have only boxes as targets, and their decoded images fit in the memory of a CUDA GPU."""
    if device.type != "cuda":
        return False
    for sample in samples:
        if sample.proposals is not None or sample.mask_targets is not None or sample.unlabeled_classes:
            return False
    byte_count = 3 * int(_compute_stored_sizes(samples, input_size).prod(1).sum())
    return byte_count <= get_resident_budget_bytes(device)


class DeviceImageLoader:
    """`ImageLoader`'s augmentation for a whole batch at once, so that its cost in Python is that of one view."""

    def __init__(
        self,
        samples: Sequence[TrainingSample],
        *,
        device: torch.device,
        input_size: int,
        canvas_size: tuple[int, int],
        batch_size: int,
        augmentations: Collection[str],
        seed: int,
        final_canvas_size: tuple[int, int] | None = None,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._input_size = input_size
        self._canvas_size = canvas_size
        self._final_canvas_size = final_canvas_size or canvas_size
        self._batch_size = batch_size
        self._augmentations = augmentations
        self._seed = seed
        self._local_views = distributed.get_local_slice(batch_size)
        self._sampler = RepeatFactorSampler(compute_repeat_factors(samples), seed)

        self._image_sizes = np.array([sample.size for sample in samples], np.float32)
        self._object_counts = np.array([len(sample.boxes) for sample in samples])
        self._first_objects = self._object_counts.cumsum() - self._object_counts
        self._boxes = np.concatenate([sample.boxes for sample in samples])
        self._labels = np.concatenate([sample.labels for sample in samples])
        self._is_ignored = np.concatenate([sample.is_ignored for sample in samples])

        self._stored_sizes = _compute_stored_sizes(samples, input_size)
        pixel_counts = self._stored_sizes.prod(1)
        self._first_pixels = pixel_counts.cumsum() - pixel_counts
        self._pixels = _upload_images(samples, self._stored_sizes, device)

    def load_batch(self, step: int, progress: float) -> Batch:
        """Return this rank's views of the batch for `step`. The images are on the device."""
        is_final_phase = progress >= FINAL_PHASE_START
        canvas_size = self._final_canvas_size if is_final_phase else self._canvas_size
        allows_mosaic = "mosaic" in self._augmentations and not is_final_phase
        rng = np.random.default_rng([self._seed, step, 2])
        global_layout = self._sample_layout(step, canvas_size, allows_mosaic, rng)
        layout = BatchLayout._make(array[self._local_views] for array in global_layout)
        return Batch(
            images=self._render_views(layout, canvas_size),
            targets=self._transform_annotations(layout),
            sample_indices=layout.sample_indices[area(layout.windows) > 0].tolist(),
        )

    def _sample_layout(
        self, step: int, canvas_size: tuple[int, int], allows_mosaic: bool, rng: Generator
    ) -> BatchLayout:
        view_count = self._batch_size
        positions = step * view_count + np.arange(view_count)[:, None].repeat(4, 1)
        positions[:, 1:] += rng.integers(len(self._image_sizes), size=(view_count, 3))
        sample_indices = np.array([self._sampler[position] for position in positions.ravel().tolist()]).reshape(
            view_count, 4
        )

        is_mosaic = allows_mosaic & (rng.random((view_count, 1)) < MOSAIC_PROBABILITY)
        splits = np.where(is_mosaic, np.floor(rng.uniform(0.3, 0.7, (view_count, 2)) * canvas_size), canvas_size)
        window_starts = np.where(IS_SECOND_HALF, splits[:, None], 0)
        window_ends = np.where(IS_SECOND_HALF, canvas_size, splits[:, None])

        image_sizes = self._image_sizes[sample_indices]
        scales = self._input_size / image_sizes.max(2)
        if "scale" in self._augmentations:
            scales = (
                scales * np.where(is_mosaic, MOSAIC_SCALE, 1) * MAX_SCALE_JITTER ** rng.uniform(-1, 1, scales.shape)
            )
        extents = np.maximum(np.round(image_sizes * scales[..., None]), 1)
        relative_offsets = rng.random(extents.shape)
        is_transposed, is_flipped = self._sample_orientations(scales.shape, rng)
        extents = _swap_axes_where(is_transposed, extents)
        origins = window_starts + np.round(relative_offsets * (window_ends - window_starts - extents))
        origins[is_flipped] += extents[is_flipped]
        extents[is_flipped] *= -1

        return BatchLayout(
            sample_indices=sample_indices,
            splits=splits.astype(np.float32),
            windows=np.concatenate([window_starts, window_ends], 2, dtype=np.float32),
            origins=origins.astype(np.float32),
            extents=extents.astype(np.float32),
            is_transposed=is_transposed,
            color_matrices=sample_color_matrices(view_count, self._augmentations, rng).astype(np.float32),
        )

    def _sample_orientations(
        self, shape: tuple[int, ...], rng: Generator
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Vectorize `sample_orientation`: return the (B, 4) transpositions and the (B, 4, 2) flips of x and y."""
        orientations = np.zeros((*shape, 3), bool)
        if "rotate90" in self._augmentations:
            orientations = np.array(ROTATIONS)[rng.integers(len(ROTATIONS), size=shape)]
        is_flipped = orientations[..., 1:]
        for axis, name in enumerate(("flip", "vertical_flip")):
            if name in self._augmentations:
                is_flipped[..., axis] ^= rng.random(shape) < 0.5
        return orientations[..., 0], is_flipped

    def _transform_annotations(self, layout: BatchLayout) -> Targets:
        sample_indices = layout.sample_indices.ravel()
        counts = self._object_counts[sample_indices]
        quadrant_indices = np.arange(len(counts)).repeat(counts)
        first_rows = counts.cumsum() - counts
        object_indices = np.arange(counts.sum()) + (self._first_objects[sample_indices] - first_rows).repeat(counts)

        image_sizes = _swap_axes_where(layout.is_transposed, self._image_sizes[layout.sample_indices])
        scales = (layout.extents / image_sizes).reshape(-1, 1, 2)[quadrant_indices]
        origins = layout.origins.reshape(-1, 1, 2)[quadrant_indices]
        is_transposed = layout.is_transposed.reshape(-1, 1)[quadrant_indices]
        corners = _swap_axes_where(is_transposed, self._boxes[object_indices].reshape(-1, 2, 2)) * scales + origins
        unclipped_boxes = np.sort(corners, 1).reshape(-1, 4)
        boxes = intersect_boxes(unclipped_boxes, layout.windows.reshape(-1, 4)[quadrant_indices])
        is_visible = area(boxes) > 0
        is_ignored = self._is_ignored[object_indices] | (area(boxes) < MIN_VISIBLE_FRACTION * area(unclipped_boxes))
        return Targets(
            batch_indices=torch.from_numpy(quadrant_indices[is_visible] // 4),
            boxes=torch.from_numpy(boxes[is_visible]),
            labels=torch.from_numpy(self._labels[object_indices][is_visible]),
            is_ignored=torch.from_numpy(is_ignored[is_visible]),
        )

    def _render_views(self, layout: BatchLayout, canvas_size: tuple[int, int]) -> Tensor:
        """Return (B, H, W, 3) uint8 views, sampled bilinearly from the stored images."""
        to_device = partial(torch.as_tensor, device=self._pixels.device)
        original_sizes = self._stored_sizes[layout.sample_indices]
        original_strides = np.insert(original_sizes[..., :1], 0, 1, axis=2)  # in pixels, along x and y
        stored_sizes = to_device(_swap_axes_where(layout.is_transposed, original_sizes))
        strides = to_device(_swap_axes_where(layout.is_transposed, original_strides))
        first_pixels = to_device(self._first_pixels[layout.sample_indices])
        origins, extents, splits = map(to_device, (layout.origins, layout.extents, layout.splits))
        columns, rows = (
            _sample_axis(canvas_size[axis], origins[..., axis], extents[..., axis], stored_sizes[..., axis])
            for axis in range(2)
        )
        is_right = (to_device(np.arange(canvas_size[0])) >= splits[:, :1])[:, None, :]
        is_bottom = (to_device(np.arange(canvas_size[1])) >= splits[:, 1:])[:, :, None]

        def spread_columns(values: Tensor) -> Tensor:  # (B, 4, W) to (B, H, W)
            halves = torch.where(is_right, values[:, 1::2], values[:, 0::2])
            return torch.where(is_bottom, halves[:, 1:], halves[:, :1])

        def spread_rows(values: Tensor) -> Tensor:  # (B, 4, H) to (B, H, W)
            halves = torch.where(is_bottom, values[:, 2:].mT, values[:, :2].mT)
            return torch.where(is_right, halves[..., 1:], halves[..., :1])

        dtype = torch.float16 if self._pixels.is_cuda else torch.float32
        left_indices = spread_columns(columns.lower_indices * strides[..., :1])
        right_indices = spread_columns(columns.upper_indices * strides[..., :1])
        right_weights = spread_columns(columns.upper_weights.to(dtype))[..., None]

        def interpolate_row(row_indices: Tensor) -> Tensor:
            row_starts = spread_rows(first_pixels[..., None] + row_indices * strides[..., 1:])
            left = self._pixels[row_starts + left_indices].to(dtype)
            return left.lerp_(self._pixels[row_starts + right_indices].to(dtype), right_weights)

        bottom_weights = spread_rows(rows.upper_weights.to(dtype))[..., None]
        pixels = interpolate_row(rows.lower_indices).lerp_(interpolate_row(rows.upper_indices), bottom_weights)
        is_inside = spread_columns(columns.is_inside) & spread_rows(rows.is_inside)
        pixels.masked_fill_(~is_inside[..., None], PADDING_VALUE)

        matrices = to_device(layout.color_matrices).to(dtype)[:, None, None]
        jittered = matrices[..., 3]
        for channel in range(3):
            jittered = torch.addcmul(jittered, matrices[..., channel], pixels[..., channel, None])
        return jittered.round_().clamp_(0, 255).to(torch.uint8)


def _swap_axes_where[Scalar: np.generic](is_transposed: NDArray[np.bool_], pairs: NDArray[Scalar]) -> NDArray[Scalar]:
    """Swap x and y in those of the (..., 2) `pairs` for which `is_transposed` (...) is true."""
    return np.where(is_transposed[..., None], pairs[..., ::-1], pairs)


class AxisSamples(NamedTuple):
    """For each quadrant and each of N canvas pixels along one axis, (B, 4, N): where it reads its stored image."""

    lower_indices: Tensor
    upper_indices: Tensor
    upper_weights: Tensor
    is_inside: Tensor


def _sample_axis(pixel_count: int, origins: Tensor, extents: Tensor, stored_lengths: Tensor) -> AxisSamples:
    pixel_centers = torch.arange(pixel_count, device=origins.device) + 0.5
    fractions = (pixel_centers - origins[..., None]) / extents[..., None]
    last_indices = stored_lengths[..., None] - 1
    coordinates = torch.minimum((fractions * stored_lengths[..., None] - 0.5).clamp(min=0), last_indices)
    lower_indices = coordinates.long()
    return AxisSamples(
        lower_indices=lower_indices,
        upper_indices=torch.minimum(lower_indices + 1, last_indices),
        upper_weights=coordinates - lower_indices,
        is_inside=(fractions > 0) & (fractions < 1),
    )


def _compute_stored_sizes(samples: Sequence[TrainingSample], input_size: int) -> NDArray[np.int64]:
    """Return (N, 2) image sizes, reduced to the largest resolution that scale jitter can use."""
    long_side = round(input_size * MAX_SCALE_JITTER)
    return np.array([compute_scaled_size(sample.size, min(long_side, max(sample.size))) for sample in samples])


def _upload_images(samples: Sequence[TrainingSample], stored_sizes: NDArray[np.int64], device: torch.device) -> Tensor:
    """Return the (P, 3) pixels of all images, row after row."""

    def decode_image(index: int) -> Pixels:
        width, height = stored_sizes[index].tolist()
        return resize_pixels(samples[index].decode_image(max(width, height)).pixels, (width, height)).reshape(-1, 3)

    def decode_chunk(start: int) -> Pixels:
        return np.concatenate([decode_image(index) for index in range(len(samples))[start : start + UPLOAD_CHUNK_SIZE]])

    pixels = torch.empty((int(stored_sizes.prod(1).sum()), 3), dtype=torch.uint8, device=device)
    starts = range(0, len(samples), UPLOAD_CHUNK_SIZE)
    offset = 0
    for chunk in track_progress(map_with_prefetch(decode_chunk, starts), "Loading images", len(starts)):
        pixels[offset : offset + len(chunk)] = torch.from_numpy(chunk)
        offset += len(chunk)
    return pixels
