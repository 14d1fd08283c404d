"""Decoding any image source to upright 8-bit RGB."""

import math
import os
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath, require_existing_path
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS, DecodeOptions
from boxwright.images.files import EncodedImage
from boxwright.images.opening import (
    get_pillow_header,
    get_pillow_raster,
    open_image_file,
    read_file_header,
    translate_decoder_errors,
)
from boxwright.images.orientation import ImageHeader, apply_orientation
from boxwright.images.rasters import Raster
from boxwright.images.sources import ImageSource, buffer_source, describe_pillow_image

type Pixels = NDArray[np.uint8]  # (height, width, 3), RGB
type Window = tuple[int, int, int, int]  # left, top, right, bottom
type ChannelOrder = Literal["rgb", "bgr"]

PIXEL_CHUNK_SIZE = 2_000_000


class DecodedImage(NamedTuple):
    pixels: Pixels  # may be smaller than `size`; see `decode_image`
    size: tuple[int, int]  # (width, height) of the upright original

    def crop_to_window(self, window: Window) -> DecodedImage:
        """Return the part of the image in `window`, which is in pixels of the original."""
        left, top, right, bottom = window
        scale = self.pixels.shape[1] / self.size[0]
        pixels = self.pixels[int(top * scale) : math.ceil(bottom * scale), int(left * scale) : math.ceil(right * scale)]
        return DecodedImage(pixels, (right - left, bottom - top))


def read_image_header(path: StrPath, page: int | None = None) -> ImageHeader:
    """Return a file's upright size and orientation, without decoding its pixels."""
    return read_file_header(require_existing_path(path), page)


def sample_intensities(path: StrPath, options: DecodeOptions) -> NDArray[Any]:
    """Return a flat subsample of the stored values that `DecodeOptions.levels` applies to.

    Alpha and missing values are excluded. The result is empty for an 8-bit image.
    """
    with open_image_file(require_existing_path(path), options) as (image, _):
        return image.sample_valid_values() if isinstance(image, Raster) and image.uses_levels else np.empty(0)


def decode_image(
    source: ImageSource,
    long_side: int | None = None,
    options: DecodeOptions = DEFAULT_DECODE_OPTIONS,
    channel_order: ChannelOrder = "rgb",
) -> DecodedImage:
    """Decode `source` to upright RGB, with any transparency composited on white.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale if its long side stays at least `long_side`.
    `channel_order` applies only to arrays. An RGB uint8 array is not copied.
    """
    source = buffer_source(source)
    if isinstance(source, np.ndarray):
        return _convert_array(source, options, channel_order)
    if isinstance(source, Image.Image):
        origin = describe_pillow_image(source)
        with translate_decoder_errors(origin):
            if not all(source.size):
                raise ValueError(f"its size is {source.size}")
            return _convert_to_rgb(get_pillow_raster(source) or source, get_pillow_header(source), options, origin)
    if not isinstance(source, str | os.PathLike | EncodedImage):
        raise BoxwrightError(
            f"Expected a path, a PIL image, an array, bytes or a binary file object, not {type(source).__name__}. "
            "For several images, use stream()."
        )
    file = source if isinstance(source, EncodedImage) else require_existing_path(source)
    with open_image_file(file, options) as (image, header):
        if long_side and isinstance(image, Image.Image):
            scale = long_side / max(image.size)
            image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
        return _convert_to_rgb(image, header, options, file)


def decode_to_pillow_image(
    source: ImageSource, options: DecodeOptions = DEFAULT_DECODE_OPTIONS, channel_order: ChannelOrder = "rgb"
) -> Image.Image:
    """Like `decode_image` at full size, but return a new Pillow image without metadata.

    For a file, this avoids two copies of the pixels, which would take as long as decoding a JPEG.
    """
    if not isinstance(source, str | os.PathLike):
        return Image.fromarray(decode_image(source, None, options, channel_order).pixels)
    path = require_existing_path(source)
    with open_image_file(path, options) as (stored_image, header):
        image = _convert_to_upright_rgb(stored_image, header, options, path)
        image.load()
        # Unlike `copy`, this shares the pixels. The file's EXIF orientation must not be applied a second time.
        plain_image = image._new(image.im)
    plain_image.info = {}
    return plain_image


def _convert_array(array: NDArray[Any], options: DecodeOptions, channel_order: ChannelOrder) -> DecodedImage:
    _require_image_array(array, options)
    size = (array.shape[1], array.shape[0])
    has_color = array.ndim == 3 and array.shape[2] > 1
    if array.dtype == np.uint8 and array.shape[2:] == (3,):
        pixels = array
    else:
        pixels = _copy_to_array(_flatten_to_rgb(Raster.from_array(array).to_image(options.levels, "The array")))
    if has_color and channel_order == "bgr":
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    return DecodedImage(pixels, size)


def _require_image_array(array: NDArray[Any], options: DecodeOptions) -> None:
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise BoxwrightError(
            f"An image array must have shape (height, width) or (height, width, 1, 3 or 4), not {array.shape}."
        )
    kind = array.dtype.kind
    if array.dtype in (np.uint8, np.uint16) or (options.levels and kind in "iuf"):
        return
    if kind != "f" or (array < 0).any() or (array > 1).any():
        raise BoxwrightError(
            f"An image array of dtype {array.dtype} has no known intensity range. "
            f"Pass uint8, uint16 or floats from 0 to 1, or load the model with {format_parameter('levels')}."
        )


def _convert_to_rgb(
    image: Image.Image | Raster, header: ImageHeader, options: DecodeOptions, origin: object
) -> DecodedImage:
    return DecodedImage(_copy_to_array(_convert_to_upright_rgb(image, header, options, origin)), header.size)


def _convert_to_upright_rgb(
    image: Image.Image | Raster, header: ImageHeader, options: DecodeOptions, origin: object
) -> Image.Image:
    if isinstance(image, Raster):
        image = image.to_image(options.levels, origin)
    return apply_orientation(_flatten_to_rgb(image), header.orientation)


def _flatten_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _copy_to_array(image: Image.Image) -> Pixels:
    width, height = image.size
    if width * height < 4 * PIXEL_CHUNK_SIZE:
        return np.asarray(image)
    # Converting a large image in one call would make two temporary copies of it.
    pixels = np.empty((height, width, 3), np.uint8)
    row_count = PIXEL_CHUNK_SIZE // width + 1
    for top in range(0, height, row_count):
        pixels[top : top + row_count] = np.asarray(image.crop((0, top, width, min(top + row_count, height))))
    return pixels
