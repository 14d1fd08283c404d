"""Drawing captioned boxes and masks that stay legible at any image size."""

import io
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from boxwright.errors import BoxwrightError
from boxwright.images.colors import PALETTE_SIZE, get_class_color
from boxwright.images.decoding import Pixels
from boxwright.images.text import measure_text, render_text

OUTPUT_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
JPEG_QUALITY = 90
LINE_WIDTH_FRACTION = 1 / 400  # of the long side
FONT_SIZE_FRACTION = 1 / 48
MIN_FONT_SIZE = 11


def draw_instance_masks(pixels: Pixels, instance_map: NDArray[np.int32]) -> Pixels:
    """Return a copy with each instance blended with its own color. `instance_map` holds indices, or -1."""
    palette = np.array([get_class_color(index) for index in range(PALETTE_SIZE)], np.uint8)
    is_foreground = instance_map >= 0
    blended = pixels.copy()
    blended[is_foreground] = pixels[is_foreground] // 2 + palette[instance_map[is_foreground] % PALETTE_SIZE] // 2
    return blended


def draw_boxes(
    pixels: Pixels | Image.Image, boxes: NDArray[np.float32], labels: Sequence[int], captions: Sequence[str]
) -> Image.Image:
    """Return an image with the boxes, colored by label, and their captions. A Pillow image is modified in place.

    Earlier boxes take priority. Captions never overlap: one that has no free position beside its box is omitted.
    """
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    line_width = max(round(max(image.size) * LINE_WIDTH_FRACTION), 1)
    font_size = max(round(max(image.size) * FONT_SIZE_FRACTION), MIN_FONT_SIZE)
    for box, label in zip(boxes[::-1].tolist(), labels[::-1], strict=True):
        draw.rectangle(box, outline=get_class_color(label), width=line_width)

    caption_sizes = [_measure_caption(caption, font_size, line_width) for caption in captions]
    positions = place_captions(boxes, caption_sizes, image.size, line_width)
    for position, label, caption in zip(positions, labels, captions, strict=True):
        if position is not None:
            image.paste(_render_caption(caption, label, font_size, line_width), position)
    return image


def place_captions(
    boxes: NDArray[np.float32], caption_sizes: Sequence[tuple[int, int]], image_size: tuple[int, int], gap: int
) -> list[tuple[int, int] | None]:
    """Return each caption's top left corner, or None if all its positions are within `gap` pixels of earlier ones."""
    image_width, image_height = image_size
    is_occupied = np.zeros((image_height // gap + 1, image_width // gap + 1), bool)  # in cells of `gap` pixels

    def place_caption(box: Sequence[int], width: int, height: int) -> tuple[int, int] | None:
        for left, top in _generate_caption_positions(box, width, height, 2 * gap):
            left = max(min(left, image_width - width), 0)
            top = max(min(top, image_height - height), 0)
            cells = is_occupied[top // gap : (top + height) // gap + 1, left // gap : (left + width) // gap + 1]
            if not np.count_nonzero(cells):
                cells[:] = True
                return left, top
        return None

    return [
        place_caption(box, *size) for box, size in zip(boxes.round().astype(int).tolist(), caption_sizes, strict=True)
    ]


def _generate_caption_positions(box: Sequence[int], width: int, height: int, gap: int) -> Iterator[tuple[int, int]]:
    """Yield positions along the box's top edge, then along its bottom edge; left-aligned, then right-aligned."""
    x1, y1, x2, y2 = box
    for left in (x1, x2 - width):
        for top in (y1 - height, y1 + gap, y2 - height - gap, y2):
            yield left, top


@lru_cache(maxsize=4096)
def _measure_caption(caption: str, font_size: int, margin: int) -> tuple[int, int]:
    width, height = measure_text(caption, font_size)
    return width + 2 * margin + 2, height + margin


@lru_cache(maxsize=128)  # Rendering text is slow, and many captions of a dense scene are equal.
def _render_caption(caption: str, label: int, font_size: int, margin: int) -> Image.Image:
    image = Image.new("RGB", _measure_caption(caption, font_size, margin), get_class_color(label))
    image.paste("black", (margin + 1, margin // 2), render_text(caption, font_size))
    return image


def encode_image(image: Image.Image, suffix: str) -> bytes:
    """Return the content of a JPEG or PNG file, according to `suffix`."""
    if suffix.lower() not in OUTPUT_FORMATS:
        raise BoxwrightError(f"Cannot write an image with the suffix {suffix!r}. Use {', '.join(OUTPUT_FORMATS)}.")
    buffer = io.BytesIO()
    image.save(buffer, OUTPUT_FORMATS[suffix.lower()], quality=JPEG_QUALITY)
    return buffer.getvalue()
