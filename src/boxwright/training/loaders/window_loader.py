"""Batches for the sliding-window families: window-sized crops, and regions of image pyramid levels."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from boxwright.geometry import centres, sides
from boxwright.nn.window_geometry import WindowGeometry
from boxwright.training.distributed.process_group import SINGLE_PROCESS, DistributedContext
from boxwright.training.loaders.augmentation import (
    FocusPoint,
    ImagePlacement,
    sample_orientation,
    sample_placement,
    sample_scale_jitter,
)
from boxwright.training.loaders.batch import Batch
from boxwright.training.loaders.image_loader import ImageLoader, RenderedView
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.plan import TrainingPlan

HARD_NEGATIVE_MINING_START = 0.15  # Before this fraction of the stage, tight windows train only on crops.
CROP_STEP_INTERVAL = 4  # After it, every fourth step uses crops, so that crop-by-crop inference still works.
CROPS_PER_VIEW = 3  # A batch of crops is this many times as large as a batch of pyramid regions.
CROP_BACKGROUND_PROBABILITY = 0.5
PYRAMID_BACKGROUND_PROBABILITY = 0.2
MAX_CLASS_IMBALANCE = 2  # between the classes of one image, when an object is drawn for a view
MAX_WINDOW_SCALE_JITTER = 1.25
MAX_WINDOW_ASPECT_JITTER = 1.15


class WindowLoader(ImageLoader):
    """Most views show an object scaled to the window's size and shape. The others are random pyramid regions."""

    def __init__(
        self,
        samples: Sequence[TrainingSample],
        *,
        plan: TrainingPlan,
        windows: WindowGeometry,
        augmentations: Collection[str],
        seed: int,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        super().__init__(
            samples,
            input_size=plan.size,
            canvas_size=plan.canvas,
            batch_size=plan.batch_size,
            augmentations=augmentations,
            seed=seed,
            distributed=distributed,
        )
        self._level_sizes = plan.size * np.array(plan.pyramid)
        self._aspect_ratios = plan.aspects
        self._windows = windows

    def load_batch(self, step: int, progress: float) -> Batch:
        """Return this rank's views of the batch for `step`: either crops or pyramid regions."""
        is_crop_step = progress < HARD_NEGATIVE_MINING_START or step % CROP_STEP_INTERVAL == 0
        if self._windows.is_tight and is_crop_step:
            canvas_size = (self._windows.window_size, self._windows.window_size)
            view_count = CROPS_PER_VIEW * self._batch_size
            background_probability = CROP_BACKGROUND_PROBABILITY
        else:
            canvas_size = self._canvas_size
            view_count = self._batch_size
            background_probability = PYRAMID_BACKGROUND_PROBABILITY

        def load_view(position: int) -> RenderedView:
            rng = np.random.default_rng([self._seed, position, 4])
            placed = self._sample_window(self._sampler[position], canvas_size, background_probability, rng)
            return self._render_view([placed], canvas_size, rng)

        first_position = CROPS_PER_VIEW * self._batch_size * step
        return self._collate_views(load_view, range(first_position, first_position + view_count), canvas_size)

    def _sample_window(
        self, sample_index: int, canvas_size: tuple[int, int], background_probability: float, rng: Generator
    ) -> ImagePlacement:
        sample = self._samples[sample_index]
        object_size = self._windows.object_size
        level_scales = self._level_sizes / max(sample.size)
        gt_boxes = sample.boxes[~sample.is_ignored]
        if len(gt_boxes) and rng.random() > background_probability:
            box = rng.choice(_oversample_rare_classes(gt_boxes, sample.labels[~sample.is_ignored]))
            width, height = sides(box)
            scale = object_size / np.sqrt(width * height)
            aspect_ratio = height / width
            image_point = centres(box)
        else:
            scale = rng.choice(level_scales, p=level_scales / level_scales.sum())  # Larger levels have more windows.
            aspect_ratio = rng.choice(self._aspect_ratios)
            image_point = rng.random(2) * sample.size

        scale_jitter = sample_scale_jitter(self._augmentations, rng, MAX_WINDOW_SCALE_JITTER)
        aspect_jitter = sample_scale_jitter(self._augmentations, rng, MAX_WINDOW_ASPECT_JITTER)
        scale = np.clip(scale, level_scales.min(), level_scales.max())
        aspect_ratio = np.clip(aspect_ratio, min(self._aspect_ratios), max(self._aspect_ratios))
        horizontal_stretch = aspect_jitter * np.sqrt(aspect_ratio)

        translation_range = np.array(canvas_size) - object_size + self._windows.stride
        canvas_point = np.array(canvas_size) / 2 + translation_range * rng.uniform(-0.5, 0.5, 2)
        return sample_placement(
            sample_index,
            image_size=sample.size,
            scale=scale_jitter * scale * np.array([horizontal_stretch, 1 / horizontal_stretch]),
            window=(0, 0, *canvas_size),
            orientation=sample_orientation(self._augmentations, rng),
            rng=rng,
            focus=FocusPoint(image_point, canvas_point),
        )


def _oversample_rare_classes(boxes: NDArray[np.float32], labels: NDArray[np.int64]) -> NDArray[np.float32]:
    """Repeat the boxes of an image's rare classes, which a view of another class's scale would not train."""
    class_counts = np.bincount(labels)[labels]
    repeat_counts = class_counts.max() // (MAX_CLASS_IMBALANCE * class_counts)
    return boxes.repeat(repeat_counts.clip(min=1), axis=0)
