"""Rendering a fixed set of training views, and extracting their features into the feature cache."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxwright.concurrency import map_with_prefetch
from boxwright.images.decoding import DecodedImage, Pixels
from boxwright.images.transforms import compute_scaled_size, letterbox_image, round_up_to_multiple
from boxwright.progress import track_progress
from boxwright.training.distributed.process_group import SINGLE_PROCESS, DistributedContext
from boxwright.training.features.cache import FeatureCache
from boxwright.training.features.extractor import ViewFeatures
from boxwright.training.loaders.annotations import InstanceAnnotations
from boxwright.training.loaders.augmentation import (
    ImagePlacement,
    apply_color_jitter,
    render_canvas,
    sample_orientation,
    sample_placement,
    sample_scale_jitter,
)
from boxwright.training.loaders.sample import TrainingSample

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ViewRenderer:
    """Renders a deterministic sequence of views, in which every sample occurs once before any occurs twice.

    The first view of a sample is letterboxed as for inference. Later ones are augmented independently of the run's
    seed, so that other runs can reuse their features.
    """

    samples: Sequence[TrainingSample]
    input_size: int
    size_divisor: int
    augmentations: Collection[str]

    def render_view(self, view_index: int) -> tuple[ImagePlacement, Pixels]:
        """Return the position of the image in view `view_index`, and the view's pixels."""
        variant, sample_index = divmod(view_index, len(self.samples))
        sample = self.samples[sample_index]
        if variant == 0:
            view = letterbox_image(sample.decode_image(self.input_size), self.input_size, self.size_divisor)
            height, width = view.pixels.shape[:2]
            return ImagePlacement(sample_index, view.placement, (0, 0, width, height)), view.pixels

        rng = np.random.default_rng([variant, *sample.path.name.encode(errors="replace")])
        scale_jitter = sample_scale_jitter(self.augmentations, rng)
        horizontal_flip = "flip" in self.augmentations and variant % 2 == 1
        orientation = sample_orientation(self.augmentations, rng, horizontal_flip)
        oriented_size = sample.size[::-1] if orientation.is_transposed else sample.size
        visible_size = compute_scaled_size(oriented_size, self.input_size * min(scale_jitter, 1))
        width, height = (round_up_to_multiple(length, self.size_divisor) for length in visible_size)
        placed = sample_placement(
            sample_index,
            image_size=sample.size,
            scale=scale_jitter * self.input_size / max(sample.size),
            window=(0, 0, width, height),
            orientation=orientation,
            rng=rng,
        )
        image = DecodedImage(sample.decode_image(round(self.input_size * scale_jitter)).pixels, sample.size)
        pixels = render_canvas((width, height), [(placed, image)])
        return placed, apply_color_jitter(pixels, self.augmentations, rng)


class CachedView(NamedTuple):
    """A view whose features have been extracted."""

    view_index: int  # in the renderer's sequence
    sample_index: int
    cache_key: str
    size: tuple[int, int]  # (width, height)
    annotations: InstanceAnnotations


class CachedViews:
    """The views that a head trains on, with access to their features."""

    def __init__(self, cache: FeatureCache, renderer: ViewRenderer, views: Sequence[CachedView]) -> None:
        self._cache = cache
        self._renderer = renderer
        self._views = views

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, view_index: int) -> CachedView:
        return self._views[view_index]

    def exclude_images(self, paths: Collection[Path]) -> CachedViews:
        """Return the views of the other images."""
        samples = self._renderer.samples
        views = [view for view in self._views if samples[view.sample_index].path not in paths]
        return CachedViews(self._cache, self._renderer, views)

    def load_features(self, view_index: int) -> ViewFeatures:
        """Read a view's features from the cache, or extract them again if another process has evicted them."""
        view = self._views[view_index]
        features = self._cache.read_entry(view.cache_key)
        if features is None:
            _, pixels = self._renderer.render_view(view.view_index)
            _, features = self._cache.load_or_extract(pixels)
        return features


def extract_views(
    cache: FeatureCache,
    samples: Sequence[TrainingSample],
    *,
    view_count: int,
    input_size: int,
    size_divisor: int,
    augmentations: Collection[str],
    min_view_count: int = 1,
    distributed: DistributedContext = SINGLE_PROCESS,
    is_deadline_exceeded: Callable[[], bool] = lambda: False,
) -> CachedViews:
    """Cache the features of the first `view_count` views, or of fewer if the deadline passes or the cache fills up.

    `min_view_count` views are extracted in any case. The ranks divide the work, and all of them return the same views.
    """
    renderer = ViewRenderer(samples, input_size, size_divisor, augmentations)

    def extract_shard(view_indices: Sequence[int]) -> Iterable[CachedView]:
        return track_progress(_fill_cache(cache, renderer, view_indices), "Extracting features", len(view_indices))

    def should_stop(view_index: int) -> bool:
        return view_index + 1 >= min_view_count and (cache.is_full or is_deadline_exceeded())

    views = distributed.map_sharded(range(view_count), extract_shard, should_stop, CachedView)
    # Machines that do not share a cache directory each extract the other machines' views as well.
    missing_indices = [view_index for view_index, view in enumerate(views) if view.cache_key not in cache]
    for view_index, view in zip(missing_indices, _fill_cache(cache, renderer, missing_indices), strict=True):
        views[view_index] = view
    if len(views) < len(samples):
        log.warning(
            "Training uses only %d of the %d images: there was no time or disk space to cache more features.",
            len(views),
            len(samples),
        )
    return CachedViews(cache, renderer, views)


def _fill_cache(cache: FeatureCache, renderer: ViewRenderer, view_indices: Sequence[int]) -> Iterator[CachedView]:
    rendered_views, views_to_extract = tee(map_with_prefetch(renderer.render_view, view_indices))
    entries = cache.stream_entries(pixels for _, pixels in views_to_extract)
    for view_index, (cache_key, _), (placed, pixels) in zip(view_indices, entries, rendered_views, strict=True):
        annotations = InstanceAnnotations.from_sample(renderer.samples[placed.sample_index])
        height, width = pixels.shape[:2]
        yield CachedView(
            view_index=view_index,
            sample_index=placed.sample_index,
            cache_key=cache_key,
            size=(width, height),
            annotations=annotations.apply_placement(placed),
        )
