"""Converting masks to polygons, for formats that store no bitmaps."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.data.masks import Rle, compute_mask_box, decode_mask

SIMPLIFICATION_TOLERANCE_PIXELS = 0.75  # Enough to straighten the staircase of a diagonal edge.


def trace_polygons(rle: Rle) -> list[NDArray[np.float64]]:
    """Return the outer boundary of each connected component of a mask, as (P, 2) vertices in pixels."""
    left, top, width, height = map(int, compute_mask_box(rle))
    if width == 0 or height == 0:
        return []
    cropped_mask = decode_mask(rle)[top : top + height, left : left + width]
    # Contours pass through pixel indices. At twice the resolution, they can be rounded to the pixels' corners.
    upsampled_mask = cropped_mask.repeat(2, axis=0).repeat(2, axis=1)
    contours, _ = cv2.findContours(upsampled_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygons = []
    for contour in contours:
        corners = (contour + 1) // 2
        simplified_corners = cv2.approxPolyDP(corners, SIMPLIFICATION_TOLERANCE_PIXELS, closed=True)
        vertices = simplified_corners if len(simplified_corners) >= 4 else corners
        polygons.append(vertices.reshape(-1, 2).astype(float) + np.array([left, top]))
    return polygons


def join_polygons(polygons: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Join (P, 2) polygons into one, with connecting edges that are traversed both ways and so enclose no area."""
    closed_polygons = [np.vstack([polygon, polygon[:1]]) for polygon in polygons]
    return_path = [polygon[:1] for polygon in reversed(polygons[:-1])]
    return np.vstack([*closed_polygons, *return_path])[:-1]
