"""Anchor boxes (Ren et al., Faster R-CNN, 2015): a set of reference shapes repeated at every cell of a grid."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry.arrays import Array, to_float_arrays
from boxwright.geometry.boxes import build_boxes_from_centers


def anchor_shapes(sizes: Sequence[float], ratios: Sequence[float]) -> NDArray[np.float32]:
    """Return (A, 2) widths and heights: for each height-to-width ratio and each size, a box of area `size ** 2`."""
    ratio_roots = [float(ratio) ** 0.5 for ratio in ratios]
    shapes = [(size / root, size * root) for root in ratio_roots for size in map(float, sizes)]
    return np.array(shapes, np.float32).reshape(-1, 2)


def anchors_at(points: Array, shapes: Array) -> Array:
    """Return (N × A, 4) anchors: all (A, 2) `shapes` centered on each of the (N, 2) `points` in turn."""
    points, shapes = to_float_arrays(points, shapes)
    return build_boxes_from_centers(points.reshape(-1, 1, 2), shapes.reshape(-1, 2)).reshape(-1, 4)
