"""Batches of augmented images, for training a whole network."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from boxwright.concurrency import map_with_prefetch
from boxwright.images.decoding import DecodedImage, Pixels, Window
from boxwright.images.transforms import compute_scaled_size, resize_pixels
from boxwright.training.distillation.feature_distillation import TeacherFeatures
from boxwright.training.distributed.process_group import SINGLE_PROCESS, DistributedContext
from boxwright.training.loaders.annotations import InstanceAnnotations, collate_targets
from boxwright.training.loaders.augmentation import (
    MAX_SCALE_JITTER,
    ImagePlacement,
    apply_color_jitter,
    render_canvas,
    sample_mosaic_quadrants,
    sample_orientation,
    sample_placement,
    sample_scale_jitter,
)
from boxwright.training.loaders.batch import FINAL_PHASE_START, Batch
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.loaders.sampler import RepeatFactorSampler, compute_repeat_factors

MOSAIC_PROBABILITY = 0.5
MOSAIC_SCALE = 0.8
MAX_CACHE_BYTES = 1_500_000_000  # of decoded images; the remaining images are decoded on every use


class RenderedView(NamedTuple):
    """One augmented network input."""

    layout: list[ImagePlacement]
    pixels: Pixels
    annotations: InstanceAnnotations


class ImageLoader:
    """Renders each view from one image or a mosaic of four (Bochkovskiy et al., 2020).

    Images are scaled to a long side of `input_size` before augmentation, and placed on a (width, height) canvas of
    `canvas_size`, or of `final_canvas_size` in the final phase of the stage. `batch_size` is the total over all ranks.
    """

    def __init__(
        self,
        samples: Sequence[TrainingSample],
        *,
        input_size: int,
        canvas_size: tuple[int, int],
        batch_size: int,
        augmentations: Collection[str],
        seed: int,
        final_canvas_size: tuple[int, int] | None = None,
        teacher_features: TeacherFeatures | None = None,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self._samples = samples
        self._input_size = input_size
        self._canvas_size = canvas_size
        self._final_canvas_size = final_canvas_size or canvas_size
        self._batch_size = batch_size
        self._augmentations = augmentations
        self._seed = seed
        self._teacher_features = teacher_features
        self._distributed = distributed
        self._sampler = RepeatFactorSampler(compute_repeat_factors(samples), seed)
        self._image_cache: dict[int, DecodedImage] = {}
        self._cached_bytes = 0

    def load_batch(self, step: int, progress: float) -> Batch:
        """Return this rank's views of the batch for `step`."""
        is_final_phase = progress >= FINAL_PHASE_START
        canvas_size = self._final_canvas_size if is_final_phase else self._canvas_size
        allows_mosaic = "mosaic" in self._augmentations and not is_final_phase

        def load_view(position: int) -> RenderedView:
            rng = np.random.default_rng([self._seed, position, 1])
            sample_index = self._sampler[position]
            if allows_mosaic and rng.random() < MOSAIC_PROBABILITY:
                layout = self._sample_mosaic(sample_index, rng)
            else:
                layout = [self._sample_placement(sample_index, (0, 0, *canvas_size), 1.0, rng)]
            return self._render_view(layout, canvas_size, rng)

        positions = range(step * self._batch_size, (step + 1) * self._batch_size)
        return self._collate_views(load_view, positions, canvas_size)

    def _sample_mosaic(self, first_index: int, rng: Generator) -> list[ImagePlacement]:
        other_indices = [self._sampler[position] for position in rng.integers(len(self._samples), size=3).tolist()]
        quadrants = sample_mosaic_quadrants(self._canvas_size, rng)
        relative_scale = MOSAIC_SCALE if "scale" in self._augmentations else 1.0
        return [
            self._sample_placement(sample_index, quadrant, relative_scale, rng)
            for sample_index, quadrant in zip([first_index, *other_indices], quadrants, strict=True)
        ]

    def _sample_placement(
        self, sample_index: int, window: Window, relative_scale: float, rng: Generator
    ) -> ImagePlacement:
        image_size = self._samples[sample_index].size
        scale = relative_scale * self._input_size / max(image_size) * sample_scale_jitter(self._augmentations, rng)
        orientation = sample_orientation(self._augmentations, rng)
        return sample_placement(
            sample_index, image_size=image_size, scale=scale, window=window, orientation=orientation, rng=rng
        )

    def _render_view(self, layout: list[ImagePlacement], canvas_size: tuple[int, int], rng: Generator) -> RenderedView:
        pixels = render_canvas(canvas_size, [(placed, self._load_image(placed.sample_index)) for placed in layout])
        pixels = apply_color_jitter(pixels, self._augmentations, rng)
        annotations = [
            InstanceAnnotations.from_sample(self._samples[placed.sample_index]).apply_placement(placed)
            for placed in layout
        ]
        return RenderedView(layout, pixels, InstanceAnnotations.concatenate(annotations))

    def _collate_views(
        self, load_view: Callable[[int], RenderedView], positions: range, canvas_size: tuple[int, int]
    ) -> Batch:
        """Render this rank's slice of the sampler `positions` on threads, and stack the views."""
        local_positions = positions[self._distributed.get_local_slice(len(positions))]
        views = list(map_with_prefetch(load_view, local_positions))
        layouts = [view.layout for view in views]
        teacher = self._teacher_features
        return Batch(
            images=torch.from_numpy(np.stack([view.pixels for view in views])),
            targets=collate_targets([view.annotations for view in views]),
            sample_indices=[placed.sample_index for layout in layouts for placed in layout],
            teacher_features=teacher.align_to_batch(layouts, canvas_size) if teacher else None,
        )

    def _load_image(self, sample_index: int) -> DecodedImage:
        """Decode an image at the largest resolution that scale jitter can use."""
        if sample_index in self._image_cache:
            return self._image_cache[sample_index]
        sample = self._samples[sample_index]
        long_side = round(self._input_size * MAX_SCALE_JITTER)
        decoded = sample.decode_image(long_side)
        pixels = decoded.pixels
        if max(decoded.size) > long_side:
            pixels = resize_pixels(pixels, compute_scaled_size(decoded.size, long_side))
        # Without the copy, a cached crop would keep its whole image in memory.
        image = DecodedImage(np.ascontiguousarray(pixels), sample.size)
        if self._cached_bytes < MAX_CACHE_BYTES:
            self._image_cache[sample_index] = image
            self._cached_bytes += pixels.nbytes
        return image
