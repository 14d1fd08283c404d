"""Sample arrays of any numeric type, and their conversion to 8 bits."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxwright.errors import format_parameter

log = logging.getLogger(__name__)

SAMPLE_CHUNK_SIZE = 2**22  # bounds the memory of floating-point intermediates
MAX_FLAT_CONTRAST = 16  # of 255
MAX_CLIPPED_FRACTION = 0.25
MAX_STATISTICS_SAMPLES = 250_000


@dataclass(frozen=True, kw_only=True)
class Raster:
    """An image's samples as stored, and how to interpret them."""

    values: NDArray[Any]  # (height, width, channels): gray; red and green; RGB; or CMYK
    alpha: NDArray[Any] | None = None  # (height, width, 1), over the default range
    bit_depth: int | None = None  # of unsigned samples that are narrower than their dtype
    nodata: float = math.nan  # the value of missing samples; NaN always is
    is_premultiplied: bool = False
    is_min_white: bool = False

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> Raster:
        """Interpret an array of shape (height, width) or (height, width, 1 or 3 or 4) as gray, RGB or RGBA."""
        array = np.atleast_3d(array)
        return cls(values=array[..., :3], alpha=array[..., 3:] if array.shape[2] == 4 else None)

    @property
    def uses_levels(self) -> bool:
        """Whether `DecodeOptions.levels` applies. It does not to unsigned samples of up to 8 bits."""
        return self.values.dtype not in (np.uint8, np.bool_)

    @property
    def default_range(self) -> tuple[float, float]:
        """The values of black and white in the absence of `DecodeOptions.levels`."""
        dtype = self.values.dtype
        if dtype.kind in "fb":
            return 0, 1
        if dtype.itemsize > 2:  # 32-bit integers usually hold 16-bit data.
            return 0, 65535
        if dtype.kind == "u" and self.bit_depth:
            return 0, 2**self.bit_depth - 1
        return np.iinfo(dtype).min, np.iinfo(dtype).max

    def sample_valid_values(self) -> NDArray[Any]:
        """Return the values on a regular grid, flattened, without NaN, infinity and `nodata`."""
        values = subsample_grid(self.values)
        return values[np.isfinite(values) & ~self._find_missing(values)]

    def to_image(self, levels: tuple[float, float] | None, origin: object) -> Image.Image:
        """Convert to an 8-bit image, mapping `levels` to 0 and 255. Missing samples become 0.

        An image is never stretched by its own values. `origin` names it in a warning.
        """
        if not self.uses_levels:
            levels = None
        elif not levels:
            self._warn_if_default_range_is_unsuitable(origin)
        pixels = _scale_to_uint8(self.values, levels or self.default_range)
        if self.is_min_white:
            pixels = 255 - pixels
        if self.uses_levels and (self.is_min_white or not math.isnan(self.nodata)):
            pixels[self._find_missing(self.values)] = 0

        channel_count = pixels.shape[2]
        if channel_count == 2:
            pixels = np.dstack([pixels, np.zeros_like(pixels[..., 0])])
        if channel_count == 4:
            return Image.frombytes("CMYK", pixels.shape[1::-1], pixels.tobytes())
        if self.alpha is not None:
            alpha = _scale_to_uint8(self.alpha, self.default_range)
            # Compositing premultiplied color on white adds the transparency.
            pixels = np.minimum(pixels, alpha) + (255 - alpha) if self.is_premultiplied else np.dstack([pixels, alpha])
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    def _find_missing(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        if values.dtype.kind != "f":
            return values == self.nodata
        # Writers round the tag's text, often to seven digits.
        low, high = np.sort(self.nodata * np.array([1 - 1e-6, 1 + 1e-6]))
        return np.isnan(values) | ((values >= low) & (values <= high))

    def _warn_if_default_range_is_unsuitable(self, origin: object) -> None:
        values = self.sample_valid_values()
        if not values.size:
            return
        black, white = self.default_range
        minimum = float(values.min())
        maximum = float(values.max())
        is_flat = round((maximum - minimum) / (white - black) * 255) <= MAX_FLAT_CONTRAST
        if is_flat or np.mean((values < black) | (values > white)) > MAX_CLIPPED_FRACTION:
            log.warning(
                "%s has values from %g to %g, but black is %g and white is %g. Set them with %s.",
                *(origin, minimum, maximum, black, white, format_parameter("levels")),
            )


def subsample_grid(values: NDArray[Any]) -> NDArray[Any]:
    """Return a strided view of an image with at most about `MAX_STATISTICS_SAMPLES` samples."""
    stride = int((values.size / MAX_STATISTICS_SAMPLES) ** 0.5) + 1
    return values[::stride, ::stride]


def _scale_to_uint8(values: NDArray[Any], levels: tuple[float, float]) -> NDArray[np.uint8]:
    black, white = levels
    if values.dtype == np.uint8 and (black, white) == (0, 255):
        return values
    gain = np.float32(255 / (white - black))
    pixels = np.empty(values.shape, np.uint8)
    row_count = SAMPLE_CHUNK_SIZE // values[0].size + 1
    with np.errstate(over="ignore"):  # GDAL's usual nodata value is the lowest float32.
        for top in range(0, len(values), row_count):
            scaled = (values[top : top + row_count] - np.float32(black)) * gain
            pixels[top : top + row_count] = np.nan_to_num(scaled).round().clip(0, 255)
    return pixels
