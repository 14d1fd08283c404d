"""Splitting large training images into the tiles that inference uses."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from PIL import Image

from boxwright.concurrency import map_with_prefetch
from boxwright.data.archives import cache_image_bytes
from boxwright.geometry import covered_share, sides
from boxwright.geometry.tiles import compute_tile_windows
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS
from boxwright.images.decoding import DecodedImage, Window
from boxwright.images.transforms import letterbox_image
from boxwright.progress import track_progress
from boxwright.training.loaders.sample import TrainingSample

EMPTY_TILE_RATIO = 0.5  # An image keeps one empty tile, and this many more per tile with objects.
MIN_OBJECT_SIZE = 6  # in pixels; on a downscaled tile, a smaller object is neither foreground nor background


def split_into_tiles(samples: Sequence[TrainingSample], tile_size: int) -> list[TrainingSample]:
    """Return the tiles of all samples in shuffled order. An image that fits in `tile_size` pixels stays whole.

    Tiles are written to the cache directory, so that a large image is decoded only once.
    """
    rng = np.random.default_rng(0)
    tiles: list[TrainingSample] = []
    for sample in track_progress(samples, "Tiling images", len(samples)):
        tiles += _split_sample(sample, tile_size, rng)
    return [tiles[index] for index in rng.permutation(len(tiles))]


def _split_sample(sample: TrainingSample, tile_size: int, rng: Generator) -> Iterable[TrainingSample]:
    if max(sample.size) <= tile_size:
        return [sample]
    windows = compute_tile_windows(sample.size, tile_size)
    has_objects = np.array([(covered_share(sample.boxes, window) > 0.5).any() for window in windows])
    empty_count = int(EMPTY_TILE_RATIO * has_objects.sum()) + 1
    empty_indices = rng.permutation(np.flatnonzero(~has_objects))[:empty_count]
    selected_windows = [*windows[has_objects].tolist(), *windows[empty_indices].tolist()]
    image = sample.decode_image(max(sample.size))
    return map_with_prefetch(lambda window: _create_tile(sample, image, tuple(window), tile_size), selected_windows)


def _create_tile(sample: TrainingSample, image: DecodedImage, window: Window, tile_size: int) -> TrainingSample:
    cropped_image = image.crop_to_window(window)
    view = letterbox_image(cropped_image, min(tile_size, max(cropped_image.size)), 1)
    buffer = io.BytesIO()
    Image.fromarray(view.pixels).save(buffer, "JPEG", quality=97, subsampling=0)
    tile_path = cache_image_bytes(buffer.getvalue(), f"{sample.path.stem}_x{window[0]}_y{window[1]}.jpg")

    cropped = sample.crop_to_window(window)
    boxes = view.placement.to_view(cropped.boxes)
    ignore = cropped.ignore
    if max(cropped_image.size) > tile_size:
        ignore = ignore | (sides(boxes).max(1) < MIN_OBJECT_SIZE)
    height, width = view.pixels.shape[:2]
    tile = replace(cropped.sample, path=tile_path, size=(width, height), boxes=boxes, imaging=DEFAULT_DECODE_OPTIONS)
    return replace(cropped, sample=tile, ignore=ignore, crop=None, untiled_path=sample.path)
