"""Converting the shapes that labeling tools draw to boxes and masks.

Angles are in degrees, clockwise as the image is displayed. Each function returns the axis-aligned box around its shape.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxwright.data.masks import PolygonMaskSource, merge_mask_sources
from boxwright.data.readers.base import RawAnnotation

ELLIPSE_VERTEX_COUNT = 48


def create_polygon_annotation(name: str, points: ArrayLike, line: int = 0) -> RawAnnotation:
    """`points` is (N, 2) or flat, in pixels. With fewer than three points the annotation has no mask."""
    vertices = np.array(points, np.float64).reshape(-1, 2)
    if not len(vertices):
        return RawAnnotation(name, [0.0] * 4, line)
    box = [*vertices.min(0).tolist(), *vertices.max(0).tolist()]
    mask_source = PolygonMaskSource([vertices.ravel().tolist()]) if len(vertices) > 2 else None
    return RawAnnotation(name, box, line, mask_source=mask_source)


def create_rectangle_annotation(
    name: str, box: Sequence[float], degrees: float = 0, pivot: Sequence[float] | None = None, line: int = 0
) -> RawAnnotation:
    """`box` is any two opposite corners before the rotation about `pivot`, which defaults to its center.

    Only a rotated rectangle has a mask.
    """
    x1, y1, x2, y2 = box
    if degrees % 360 == 0:
        return RawAnnotation(name, [min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)], line)
    corners = np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], np.float64)
    center = ((x1 + x2) / 2, (y1 + y2) / 2)
    return create_polygon_annotation(name, _rotate_points(corners, degrees, pivot or center), line)


def create_ellipse_annotation(
    name: str, center: Sequence[float], radii: Sequence[float], degrees: float = 0, line: int = 0
) -> RawAnnotation:
    """`radii` are along x and y before the rotation. The box is exact, and the mask is an inscribed polygon."""
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
    vertices = np.column_stack([np.cos(angles), np.sin(angles)]) * radii + center
    annotation = create_polygon_annotation(name, _rotate_points(vertices, degrees, center), line)
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    half_width = math.hypot(radii[0] * cosine, radii[1] * sine)
    half_height = math.hypot(radii[0] * sine, radii[1] * cosine)
    return annotation._replace(box=convert_center_box(*center, 2 * half_width, 2 * half_height))


def convert_center_box(*values: float) -> list[float]:
    """Convert center x, center y, width and height to an xyxy box."""
    x, y, width, height = values
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _rotate_points(points: NDArray[np.float64], degrees: float, pivot: Sequence[float]) -> NDArray[np.float64]:
    cosine = np.cos(np.radians(degrees))
    sine = np.sin(np.radians(degrees))
    return (points - pivot) @ [[cosine, sine], [-sine, cosine]] + pivot


def group_shapes(shapes: Iterable[tuple[RawAnnotation, Hashable | None]]) -> list[list[RawAnnotation]]:
    """Group (shape, group id) pairs by class and group id, in order. A shape whose id is None forms its own group."""
    groups: dict[Hashable, list[RawAnnotation]] = defaultdict(list)
    for index, (shape, group_id) in enumerate(shapes):
        key = index if group_id is None else (shape.name, group_id)
        groups[key].append(shape)
    return list(groups.values())


def merge_shapes(shapes: Sequence[RawAnnotation]) -> RawAnnotation:
    """Merge the parts of one object: the box around all of them, and the union of their masks."""
    if len(shapes) == 1:
        return shapes[0]
    boxes = np.array([shape.box for shape in shapes])
    mask_sources = [shape.mask_source for shape in shapes if shape.mask_source]
    return shapes[0]._replace(
        box=[*boxes[:, :2].min(0).tolist(), *boxes[:, 2:].max(0).tolist()],
        crowd=any(shape.crowd for shape in shapes),
        difficult=any(shape.difficult for shape in shapes),
        mask_source=merge_mask_sources(mask_sources) if mask_sources else None,
    )
