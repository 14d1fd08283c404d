"""Resizing and padding. A view is one network input: its pixels, and their placement relative to the image."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import Placement
from boxwright.images.decoding import DecodedImage, Pixels

PADDING_VALUE = 114


class View(NamedTuple):
    pixels: Pixels
    placement: Placement
    proposals: NDArray[np.float32] | None = None  # (R, 4) in pixels of the view, for a model that takes proposals


def round_up_to_multiple(length: float, multiple: int) -> int:
    return int(-(-length // multiple) * multiple)


def compute_scaled_size(size: tuple[int, int], long_side: float) -> tuple[int, int]:
    """Return (width, height) scaled to `long_side`, keeping the aspect ratio."""
    scale = long_side / max(size)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def resize_pixels(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Resize bilinearly to (width, height). Area averaging by an integer factor first prevents aliasing."""
    height, width = pixels.shape[:2]
    factor = min(width // size[0], height // size[1])
    if factor > 1:
        pixels = cv2.resize(pixels, (width // factor, height // factor), interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def letterbox_image(image: DecodedImage, long_side: int, size_divisor: int) -> View:
    """Scale to `long_side`, then pad on the right and at the bottom to multiples of `size_divisor`."""
    return _resize_and_pad(image, compute_scaled_size(image.size, long_side), size_divisor)


def stretch_image(image: DecodedImage, size: tuple[int, int]) -> View:
    """Resize to (width, height), without padding."""
    return _resize_and_pad(image, size, 1)


def pad_view(view: View, size: tuple[int, int]) -> View:
    """Pad on the right and at the bottom to (width, height)."""
    right = size[0] - view.pixels.shape[1]
    bottom = size[1] - view.pixels.shape[0]
    if not (right or bottom):
        return view
    pixels = cv2.copyMakeBorder(view.pixels, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=(PADDING_VALUE,) * 3)
    return view._replace(pixels=pixels)


def build_image_pyramid(
    pixels: Pixels, scales: Sequence[float], aspect_ratios: Sequence[float], size_divisor: int, min_size: int
) -> Iterator[View]:
    """Yield the image at each scale, stretched so that a box of each aspect ratio (height / width) becomes square.

    Each level is padded to at least `min_size` and to multiples of `size_divisor`.
    """
    image = DecodedImage(pixels, (pixels.shape[1], pixels.shape[0]))
    for scale in scales:
        for aspect_ratio in aspect_ratios:
            stretch = np.array([aspect_ratio**0.5, aspect_ratio**-0.5])
            width, height = (scale * stretch * image.size).round().clip(min=1).tolist()
            yield _resize_and_pad(image, (int(width), int(height)), size_divisor, min_size)


def _resize_and_pad(image: DecodedImage, size: tuple[int, int], size_divisor: int, min_size: int = 1) -> View:
    view = View(resize_pixels(image.pixels, size), Placement((size[0] / image.size[0], size[1] / image.size[1])))
    padded_width, padded_height = (round_up_to_multiple(max(length, min_size), size_divisor) for length in size)
    return pad_view(view, (padded_width, padded_height))
