"""The rows of YOLO label files.

A row is a class index and fractions of the image size. The format has no header, so a row's layout is inferred from
its length, from `kpt_shape`, and from all rows of the same length together:

    box                       cx cy w h
    polygon or oriented box   x y x y x y ...
    pose                      cx cy w h, then x y or x y visibility for each keypoint

Ultralytics' predictions append a confidence to any of these, and its tracker then appends a track id.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.data.parsing import read_text
from boxwright.data.readers.base import LabelFileError

BOX_VALUE_COUNT = 4
ORIENTED_BOX_VALUE_COUNT = 8
BORDER_TOLERANCE = 0.02  # As a fraction of the image size.
MIN_KEYPOINTS_INSIDE_FRACTION = 0.9
MIN_TRACK_ROW_COUNT = 3


class YoloRow(NamedTuple):
    line: int
    label: int
    values: list[float]


class RowLayout(NamedTuple):
    """How to read the rows of one length."""

    coordinate_count: int  # 4 for a box; more for a polygon.
    has_confidence: bool = False
    error: str | None = None  # Why such rows cannot be read.


def read_rows(path: Path, class_count: int) -> list[YoloRow]:
    """Parse a label file whose class indices must be below `class_count`."""
    rows = []
    for line, text in enumerate(read_text(path).splitlines(), 1):
        fields = _split_fields(text)
        if not fields:
            continue
        try:
            label, *values = map(float, fields)
        except ValueError as error:
            message = f"expected numbers 'class cx cy w h', not '{' '.join(fields)[:60]}'."
            raise LabelFileError(path, line, message) from error
        if not label.is_integer() or not 0 <= label < class_count:
            message = f"class {fields[0]} is not between 0 and {class_count - 1}. Check the class names."
            raise LabelFileError(path, line, message)
        if len(values) < BOX_VALUE_COUNT:
            message = f"expected 'class cx cy w h' or a polygon, but found {len(fields)} numbers."
            raise LabelFileError(path, line, message)
        rows.append(YoloRow(line, int(label), values))
    return rows


def _split_fields(text: str) -> list[str]:
    text = text.partition("#")[0].replace('"', "").strip()
    # Commas are decimal marks only if another character separates the fields and no decimal point appears.
    if "." not in text and re.search(r"\d[\s;]+\d", text):
        text = text.replace(",", ".")
    return re.findall(r"[^\s;,]+", text)


def infer_row_layouts(rows: Iterable[YoloRow], keypoint_value_count: int | None) -> dict[int, RowLayout]:
    """Return the layout for each number of values after the class index.

    `keypoint_value_count` is the number of keypoint values in a row, or None if the dataset does not declare it.
    """
    values_by_length = defaultdict(list)
    for row in rows:
        if len(row.values) > BOX_VALUE_COUNT:
            values_by_length[len(row.values)].append(row.values)
    # The rows of a pose dataset all have one length, whereas polygons vary.
    may_have_keypoints = keypoint_value_count is None and len(values_by_length) == 1
    layouts = {BOX_VALUE_COUNT: RowLayout(BOX_VALUE_COUNT)}
    for length, values in values_by_length.items():
        if keypoint_value_count:
            layouts[length] = _get_pose_layout(length, keypoint_value_count)
        else:
            layouts[length] = _infer_layout(np.array(values), may_have_keypoints)
    return layouts


def _get_pose_layout(length: int, keypoint_value_count: int) -> RowLayout:
    extra_count = length - BOX_VALUE_COUNT - keypoint_value_count
    if 0 <= extra_count <= 2:
        return RowLayout(BOX_VALUE_COUNT, has_confidence=extra_count > 0)
    expected_count = 1 + BOX_VALUE_COUNT + keypoint_value_count
    return RowLayout(0, error=f"'kpt_shape' requires {expected_count} numbers in a row, but found {1 + length}.")


def _infer_layout(values: NDArray[np.float64], may_have_keypoints: bool) -> RowLayout:
    """Infer the layout of (N, L) rows, where L is above 4."""
    length = values.shape[1]
    if may_have_keypoints and _has_visibility_flags(values):
        return RowLayout(BOX_VALUE_COUNT)
    if may_have_keypoints and _resembles_keypoints(values):
        error = (
            f"rows of {1 + length} numbers could be boxes with keypoints, or polygons. "
            "Declare 'kpt_shape' or 'task: segment' in data.yaml."
        )
        return RowLayout(0, error=error)

    extra_count = length % 2  # Coordinates come in pairs, so an odd value is a confidence.
    if extra_count == 0 and _has_track_ids(values):
        extra_count = 2
    coordinate_count = length - extra_count
    if extra_count:
        is_plausible = _is_confidence(values[:, coordinate_count])
        if coordinate_count == BOX_VALUE_COUNT:
            is_plausible = is_plausible and _are_boxes_inside_image(values)
        if not is_plausible:
            error = (
                f"found {1 + length} numbers, which are not a box or a polygon in fractions of the image size "
                "followed by a confidence. Remove any column for a track id or an angle."
            )
            return RowLayout(0, error=error)
    return RowLayout(coordinate_count, has_confidence=extra_count > 0)


def _is_confidence(column: NDArray[np.float64]) -> bool:
    return bool(((column > 0) & (column <= 1)).all())


def _has_track_ids(values: NDArray[np.float64]) -> bool:
    track_ids = values[:, -1]
    if not (_is_confidence(values[:, -2]) and (track_ids >= 1).all() and (track_ids == track_ids.round()).all()):
        return False
    # A lone 1 is more likely the y coordinate of a vertex on the bottom edge.
    is_box = values.shape[1] == BOX_VALUE_COUNT + 2
    return bool(track_ids.max() > 1) or (is_box and len(values) >= MIN_TRACK_ROW_COUNT)


def _are_boxes_inside_image(values: NDArray[np.float64]) -> bool:
    extents = np.abs(values[:, :2] - 0.5) + values[:, 2:4] / 2
    return bool((extents <= 0.5 + BORDER_TOLERANCE).all())


def _has_visibility_flags(values: NDArray[np.float64]) -> bool:
    """Return whether every third value after the box is COCO's keypoint visibility: 0, 1 or 2."""
    keypoint_values = values[:, BOX_VALUE_COUNT:]
    if keypoint_values.shape[1] % 3:
        return False
    flags = keypoint_values[:, 2::3]
    # A polygon has coordinates of 0 and 1 too, but never of 2.
    return bool(np.isin(flags, (0, 1, 2)).all()) and (bool((flags == 2).any()) or _fits_keypoints(values, 3))


def _resembles_keypoints(values: NDArray[np.float64]) -> bool:
    if values.shape[1] in (ORIENTED_BOX_VALUE_COUNT, ORIENTED_BOX_VALUE_COUNT + 1):
        corners = values[:, :ORIENTED_BOX_VALUE_COUNT].reshape(-1, 4, 2)
        is_parallelogram = np.allclose(corners[:, 0] + corners[:, 2], corners[:, 1] + corners[:, 3], atol=1e-3)
        if is_parallelogram:
            return False
    return _fits_keypoints(values, 2) or _fits_keypoints(values, 3)


def _fits_keypoints(values: NDArray[np.float64], dimension_count: int) -> bool:
    """Return whether the rows start with a box that contains the points after it."""
    keypoint_count = (values.shape[1] - BOX_VALUE_COUNT) // dimension_count
    if keypoint_count == 0 or not _are_boxes_inside_image(values):
        return False
    centers = values[:, None, :2]
    sizes = values[:, None, 2:4]
    keypoint_values = values[:, BOX_VALUE_COUNT : BOX_VALUE_COUNT + keypoint_count * dimension_count]
    points = keypoint_values.reshape(len(values), keypoint_count, dimension_count)[..., :2]
    is_inside = (np.abs(points - centers) <= sizes / 2 + BORDER_TOLERANCE).all(2)
    is_annotated = (points > 0).any(2)  # Keypoints that are not annotated are at 0, 0 or negative.
    # In a polygon, `w h` would be the second vertex, and so lie near the other ones.
    has_distant_size = (np.abs(sizes - centers) > sizes / 2 + BORDER_TOLERANCE).any()
    if not has_distant_size or not is_annotated.any():
        return False
    return bool(is_inside[is_annotated].mean() >= MIN_KEYPOINTS_INSIDE_FRACTION)
