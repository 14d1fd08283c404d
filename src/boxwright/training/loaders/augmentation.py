"""Random scale, flip, rotation, mosaic and color augmentation.

Geometric augmentation is sampled as an `ImagePlacement`, which is then applied to pixels, boxes and features alike.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from boxwright.geometry import Placement
from boxwright.images.decoding import DecodedImage, Pixels, Window
from boxwright.images.transforms import PADDING_VALUE, resize_pixels

MAX_SCALE_JITTER = 1.4  # Images are enlarged or reduced by up to this factor.
MAX_LOG_COLOR_JITTER = (0.35, 0.25, 0.2)  # saturation, brightness, contrast
MAX_LOG_CHANNEL_GAIN = 0.04
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])


class Orientation(NamedTuple):
    """One of the eight symmetries of a rectangle. The transposition is applied first."""

    is_transposed: bool = False
    horizontal_flip: bool = False
    vertical_flip: bool = False


ROTATIONS = (  # clockwise, by 0, 90, 180 and 270 degrees
    Orientation(),
    Orientation(is_transposed=True, horizontal_flip=True),
    Orientation(horizontal_flip=True, vertical_flip=True),
    Orientation(is_transposed=True, vertical_flip=True),
)


class ImagePlacement(NamedTuple):
    """The position of one image on a canvas."""

    sample_index: int
    placement: Placement  # from image pixels to canvas pixels
    window: Window  # the region of the canvas that the image covers
    is_transposed: bool = False  # The image's x and y are swapped before `placement` applies.


class FocusPoint(NamedTuple):
    """An (x, y) point of an image, and the canvas position to move it to."""

    in_image: NDArray[np.floating]
    on_canvas: NDArray[np.floating]


def sample_scale_jitter(augmentations: Collection[str], rng: Generator, max_factor: float = MAX_SCALE_JITTER) -> float:
    """Return a log-uniform factor between 1 / `max_factor` and `max_factor`, or 1 if "scale" is disabled."""
    if "scale" not in augmentations:
        return 1
    return np.float64(max_factor ** rng.uniform(-1, 1))  # A Python float would not promote float32 operands.


def sample_orientation(
    augmentations: Collection[str], rng: Generator, horizontal_flip: bool | None = None
) -> Orientation:
    """Compose a random rotation and random flips, each only if it is enabled. Rotations alone never mirror an image.

    `horizontal_flip`, if given, replaces the random choice of that flip.
    """
    if horizontal_flip is None:
        horizontal_flip = "flip" in augmentations and rng.random() < 0.5
    vertical_flip = "vertical_flip" in augmentations and rng.random() < 0.5
    rotation = ROTATIONS[rng.integers(len(ROTATIONS)) if "rotate90" in augmentations else 0]
    return Orientation(
        is_transposed=rotation.is_transposed,
        horizontal_flip=rotation.horizontal_flip != horizontal_flip,
        vertical_flip=rotation.vertical_flip != vertical_flip,
    )


def sample_mosaic_quadrants(canvas_size: tuple[int, int], rng: Generator) -> list[Window]:
    """Split a (width, height) canvas into four windows at a random point near its center."""
    width, height = canvas_size
    x = int(width * rng.uniform(0.3, 0.7))
    y = int(height * rng.uniform(0.3, 0.7))
    return [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]


def sample_placement(
    sample_index: int,
    *,
    image_size: tuple[int, int],
    scale: ArrayLike,
    window: Window,
    orientation: Orientation,
    rng: Generator,
    focus: FocusPoint | None = None,
) -> ImagePlacement:
    """Position a scaled image so that, along each axis, it either covers `window` or lies inside it.

    `scale` is one factor or an (x, y) pair. The offset is uniformly random, or the one that comes closest to `focus`.
    `image_size`, `scale` and `focus.in_image` refer to the image before `orientation` is applied.
    """
    axes = [1, 0] if orientation.is_transposed else [0, 1]
    is_flipped = np.array([orientation.horizontal_flip, orientation.vertical_flip])
    scaled_size = np.maximum(np.round(np.multiply(image_size, scale)), 1)[axes]
    window_start = np.array(window[:2])
    window_end = np.array(window[2:])
    slack = window_end - window_start - scaled_size  # negative where the image is larger than the window
    offset = rng.random(2) * slack
    if focus:
        scaled_point = np.abs((focus.in_image / image_size)[axes] - is_flipped.astype(int)) * scaled_size
        offset = (focus.on_canvas - window_start - scaled_point).clip(np.minimum(slack, 0), np.maximum(slack, 0))
    origin = window_start + np.round(offset)

    scale_x, scale_y = (np.where(is_flipped, -scaled_size, scaled_size) / np.array(image_size)[axes]).tolist()
    x, y = np.where(is_flipped, origin + scaled_size, origin).tolist()
    placement = Placement((scale_x, scale_y), (x, y))
    left, top = np.maximum(origin, window_start).astype(int).tolist()
    right, bottom = np.minimum(origin + scaled_size, window_end).astype(int).tolist()
    return ImagePlacement(sample_index, placement, (left, top, right, bottom), orientation.is_transposed)


def render_canvas(canvas_size: tuple[int, int], images: Iterable[tuple[ImagePlacement, DecodedImage]]) -> Pixels:
    """Draw placed images onto a gray (width, height) canvas. Their pixels may have any resolution."""
    width, height = canvas_size
    canvas = np.full((height, width, 3), PADDING_VALUE, np.uint8)
    for placed, image in images:
        pixels, image_size = image.pixels, image.size
        if placed.is_transposed:
            pixels, image_size = cv2.transpose(pixels), image_size[::-1]
        image_box = np.array([0, 0, *image_size], np.float64)
        x1, y1, x2, y2 = placed.placement.to_view(image_box).round().astype(int).tolist()
        scaled_pixels = resize_pixels(pixels, (x2 - x1, y2 - y1))
        if placed.placement.scale[0] < 0:
            scaled_pixels = cv2.flip(scaled_pixels, 1)
        if placed.placement.scale[1] < 0:
            scaled_pixels = cv2.flip(scaled_pixels, 0)
        left, top, right, bottom = placed.window
        canvas[top:bottom, left:right] = scaled_pixels[top - y1 : bottom - y1, left - x1 : right - x1]
    return canvas


def sample_color_matrices(count: int, augmentations: Collection[str], rng: Generator) -> NDArray[np.float64]:
    """Return (count, 3, 4) affine transforms of RGB that randomize saturation, brightness, contrast and tint.

    Hue is preserved, because it may be what distinguishes the classes. They are the identity if "colour" is disabled.
    """
    if "colour" not in augmentations:
        return np.tile(np.eye(3, 4), (count, 1, 1))
    factors = np.exp(rng.uniform(-1, 1, (count, 3)) * MAX_LOG_COLOR_JITTER)
    saturation, brightness, contrast = factors.T[..., None, None]
    channel_gains = brightness * np.exp(rng.uniform(-MAX_LOG_CHANNEL_GAIN, MAX_LOG_CHANNEL_GAIN, (count, 3, 1)))
    saturation_matrices = saturation * np.eye(3) + (1 - saturation) * LUMA_WEIGHTS
    contrast_offsets = ((1 - contrast) * PADDING_VALUE).repeat(3, 1)
    return channel_gains * np.concatenate([contrast * saturation_matrices, contrast_offsets], 2)


def apply_color_jitter(pixels: Pixels, augmentations: Collection[str], rng: Generator) -> Pixels:
    """Apply one transform from `sample_color_matrices`."""
    return cv2.transform(pixels, sample_color_matrices(1, augmentations, rng)[0])
