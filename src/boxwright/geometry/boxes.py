"""Box formats and measurements. The last axis of every array holds a box's four coordinates."""

from dataclasses import dataclass
from typing import Literal, get_args

from boxwright.errors import BoxwrightError
from boxwright.geometry.arrays import Array, get_namespace, to_box_array
from boxwright.validation import require_choice

Layout = Literal["xyxy", "xywh", "cxcywh"]
Origin = Literal["top-left", "bottom-left"]


@dataclass(frozen=True)
class BoxFormat:
    """A box encoding: two corners, the corner nearest the origin and the size, or the center and the size."""

    layout: Layout = "xyxy"
    relative: bool = False  # fractions of the image's width and height instead of pixels
    origin: Origin = "top-left"

    def __post_init__(self) -> None:
        require_choice("layout", self.layout, get_args(Layout))
        require_choice("origin", self.origin, get_args(Origin))


def concatenate_pairs(first: Array, second: Array) -> Array:
    """Concatenate two (..., 2) arrays into one (..., 4) array."""
    return get_namespace(first).concat([first, second], axis=-1)


def repeat_for_corners(pair: tuple[float, float], boxes: Array) -> Array:
    """Return (x, y) as [x, y, x, y], with the dtype and device of the floating-point `boxes`."""
    return get_namespace(boxes).asarray([*pair, *pair], dtype=boxes.dtype, device=boxes.device)


def sides(boxes: Array) -> Array:
    """Return the (..., 2) widths and heights."""
    boxes = to_box_array(boxes)
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Array) -> Array:
    """Return the (..., 2) center points."""
    boxes = to_box_array(boxes)
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def build_boxes_from_centers(centers: Array, sizes: Array) -> Array:
    """Return (..., 4) boxes from floating-point (..., 2) centers and sizes."""
    return concatenate_pairs(centers - sizes / 2, centers + sizes / 2)


def area(boxes: Array) -> Array:
    """Return the (...) areas. A box with `x2 < x1` or `y2 < y1` has area 0."""
    sizes = sides(boxes).clip(min=0)
    return sizes[..., 0] * sizes[..., 1]


def clip(boxes: Array, size: tuple[float, float]) -> Array:
    """Clip boxes to an image of `size` (width, height)."""
    boxes = to_box_array(boxes)
    return get_namespace(boxes).minimum(boxes.clip(min=0), repeat_for_corners(size, boxes))


def contains_points(boxes: Array, points: Array, *, include_edges: bool) -> Array:
    """Return whether each of (..., 4) `boxes` contains the corresponding one of (..., 2) `points`. Broadcasts."""
    if include_edges:
        return ((points >= boxes[..., :2]) & (points <= boxes[..., 2:])).all(-1)
    return ((points > boxes[..., :2]) & (points < boxes[..., 2:])).all(-1)


def convert(
    boxes: Array, source: BoxFormat | Layout, target: BoxFormat | Layout, size: tuple[float, float] | None = None
) -> Array:
    """Convert boxes between formats. `size`, the image's (width, height), is required to change units or origin."""
    source = BoxFormat(source) if isinstance(source, str) else source
    target = BoxFormat(target) if isinstance(target, str) else target
    corners = _convert_to_corners(to_box_array(boxes), source.layout)
    if (source.relative, source.origin) != (target.relative, target.origin):
        corners = _convert_coordinate_system(corners, source, target, size)
    if target.layout == "xyxy":
        return corners
    positions = centres(corners) if target.layout == "cxcywh" else corners[..., :2]
    return concatenate_pairs(positions, sides(corners))


def _convert_to_corners(boxes: Array, layout: Layout) -> Array:
    first_pair = boxes[..., :2]
    second_pair = boxes[..., 2:]
    if layout == "cxcywh":
        return build_boxes_from_centers(first_pair, second_pair)
    if layout == "xywh":
        return concatenate_pairs(first_pair, first_pair + second_pair)
    return concatenate_pairs(first_pair, second_pair)


def _convert_coordinate_system(
    corners: Array, source: BoxFormat, target: BoxFormat, size: tuple[float, float] | None
) -> Array:
    if size is None:
        if not (source.relative and target.relative):
            raise BoxwrightError(f"Converting from {source} to {target} requires size=(width, height), got size=None.")
        size = (1, 1)
    if source.relative:
        corners = corners * repeat_for_corners(size, corners)
    if source.origin != target.origin:
        mirrored = corners[..., [0, 3, 2, 1]] * repeat_for_corners((1, -1), corners)
        corners = mirrored + repeat_for_corners((0, size[1]), corners)
    if target.relative:
        corners = corners / repeat_for_corners(size, corners)
    return corners
