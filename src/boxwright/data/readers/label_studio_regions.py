"""The regions of a Label Studio annotation.

One region may be spread over several results with the same id: its shape, its labels and its per-region choices.
`image_rotation` only rotates the view; coordinates refer to the unrotated image.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from boxwright.data.masks import Size, compute_mask_box, encode_mask
from boxwright.data.readers.base import LabelFileError, RawAnnotation
from boxwright.data.readers.polygons import (
    create_ellipse_annotation,
    create_polygon_annotation,
    create_rectangle_annotation,
)

REGION_TYPES = ("rectangle", "polygon", "ellipse", "brush", "keypoint", "vector", "bitmask", "magicwand", "video")
MAX_BRUSH_PIXELS = 100_000_000
CHANNEL_COUNT = 4  # A brush mask is stored as RGBA.


class Value(msgspec.Struct):
    """Positions and sizes are percentages of the image size."""

    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: float | None = None  # degrees clockwise about (x, y)
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    points: tuple[tuple[float, float], ...] = ()
    rle: tuple[int, ...] = ()
    sequence: Any = None  # the keyframes of a video region
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    ellipselabels: list[str] = []
    brushlabels: list[str] = []
    labels: list[str] = []
    choices: list[str | list[str]] = []  # A list is a path through nested choices.
    taxonomy: list[list[str]] = []

    @property
    def geometry(self) -> tuple[object, ...] | None:
        if self.x is None and not self.points and not self.rle:
            return None
        return self.x, self.y, self.width, self.height, self.radius_x, self.radius_y, self.points, self.rle


class Result(msgspec.Struct):
    id: str | int | None = None
    type: str = ""
    to_name: str = ""
    item_index: int | None = None
    value: Value = msgspec.field(default_factory=Value)
    original_width: float | None = None
    original_height: float | None = None

    @property
    def original_size(self) -> Size:
        return round(self.original_width or 0), round(self.original_height or 0)


class Region(NamedTuple):
    result: Result  # the first that has its shape
    class_names: list[str]


def collect_regions(results: Sequence[Result]) -> list[Region]:
    """Group results into regions. Results for the whole image, and relations, are omitted."""
    shape_results = defaultdict(list)
    results_without_shape = defaultdict(list)
    for position, result in enumerate(results):
        region_id = (position,) if result.id is None else result.id
        if result.value.geometry or result.type.startswith(REGION_TYPES):
            # Imported predictions sometimes give one id to different shapes.
            shape_results[region_id, result.to_name, result.value.geometry].append(result)
        else:
            results_without_shape[region_id].append(result)
    return [
        Region(group[0], _collect_class_names([*group, *results_without_shape[region_id]]))
        for (region_id, _, _), group in shape_results.items()
    ]


def _collect_class_names(results: Sequence[Result]) -> list[str]:
    """Return the region's labels. Choices are attributes of a labeled region, and the class of any other."""
    labels: list[str] = []
    choices: list[str] = []
    for value in (result.value for result in results):
        labels += [*value.rectanglelabels, *value.polygonlabels, *value.ellipselabels, *value.brushlabels]
        labels += value.labels
        choices += [item if isinstance(item, str) else item[-1] for item in (*value.choices, *value.taxonomy) if item]
    return labels or choices


def convert_region(region: Region, size: Size, path: Path) -> RawAnnotation | None:
    """Return the region's box and mask in pixels of an image of `size`, or None if it encloses no area."""
    value = region.result.value
    scale = np.array(size) / 100
    if value.rle:
        return _convert_brush(region.result, size, path)
    if value.points:
        return create_polygon_annotation("", value.points * scale)
    if value.x is None or value.y is None:
        return None
    pivot = ((value.x, value.y) * scale).tolist()
    degrees = value.rotation or 0
    if value.radius_x is not None and value.radius_y is not None:
        return create_ellipse_annotation("", pivot, ((value.radius_x, value.radius_y) * scale).tolist(), degrees)
    if value.width is None or value.height is None:
        return None
    far_corner = (pivot + (value.width, value.height) * scale).tolist()
    return create_rectangle_annotation("", [*pivot, *far_corner], degrees, pivot)


def _convert_brush(result: Result, size: Size, path: Path) -> RawAnnotation:
    width, height = result.original_size if min(result.original_size) > 1 else size
    try:
        mask = _decode_brush_rle(result.value.rle, width * height).reshape(height, width)
    except ValueError as error:
        raise LabelFileError(path, None, f"a brush region's 'rle' is not a {width}×{height} mask: {error}.") from error
    if (width, height) != size:
        rows = np.arange(size[1]) * height // size[1]
        columns = np.arange(size[0]) * width // size[0]
        mask = mask[np.ix_(rows, columns)]
    rle = encode_mask(mask)
    x, y, box_width, box_height = compute_mask_box(rle)
    return RawAnnotation("", [x, y, x + box_width, y + box_height], mask_source=_EncodedMaskSource(rle, path))


class _EncodedMaskSource(msgspec.Struct):
    rle: dict[str, Any]
    path: Path

    def __call__(self, size: Size) -> dict[str, Any]:
        if tuple(self.rle["size"]) != size[::-1]:
            raise LabelFileError(self.path, None, f"a brush mask is not the size of its {size[0]}×{size[1]} image.")
        return self.rle


class _BitReader:
    def __init__(self, content: bytes) -> None:
        self._bits = "".join(f"{byte:08b}" for byte in content)
        self._position = 0

    def read_integer(self, bit_count: int) -> int:
        start = self._position
        self._position += bit_count
        if self._position > len(self._bits):
            raise ValueError("it is truncated")
        return int(self._bits[start : self._position], 2)


def _decode_brush_rle(rle: Sequence[int], pixel_count: int) -> NDArray[np.bool_]:
    """Decode the bit stream of the JavaScript package @thi.ng/rle-pack, and return where alpha is nonzero.

    The header has the value count, the bits per value, and four field widths for run lengths. Each run then has a
    repeat flag, the index of its field width, its length, and one value if it repeats or else one per position.
    """
    reader = _BitReader(bytes(rle))
    value_count = reader.read_integer(32)
    if value_count != CHANNEL_COUNT * pixel_count:
        raise ValueError(f"it has {value_count // CHANNEL_COUNT:,} pixels")
    if pixel_count > MAX_BRUSH_PIXELS:
        raise ValueError(f"it is over the limit of {MAX_BRUSH_PIXELS:,} pixels")
    value_bits = reader.read_integer(5) + 1
    length_bits = [reader.read_integer(4) + 1 for _ in range(4)]
    is_nonzero = np.zeros(value_count, bool)
    start = 0
    while start < value_count:
        is_repeated = reader.read_integer(1)
        length = reader.read_integer(length_bits[reader.read_integer(2)]) + 1
        if is_repeated:
            is_nonzero[start : start + length] = reader.read_integer(value_bits) > 0
        else:
            is_nonzero[start : start + length] = [reader.read_integer(value_bits) > 0 for _ in range(length)]
        start += length
    return is_nonzero[CHANNEL_COUNT - 1 :: CHANNEL_COUNT]
