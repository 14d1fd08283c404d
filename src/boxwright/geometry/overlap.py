"""IoU and its variants. All functions broadcast: `iou(a[:, None], b)` is the (N, M) matrix."""

import math
from typing import Literal

from boxwright.geometry.arrays import Array, get_namespace, to_box_arrays
from boxwright.geometry.boxes import area, centres, concatenate_pairs, sides
from boxwright.validation import require_choice

EPSILON = 1e-9  # The overlap of two empty boxes is 0 instead of NaN.


def intersect_boxes(a: Array, b: Array) -> Array:
    """Return the intersection boxes. That of disjoint boxes has area 0."""
    a, b = to_box_arrays(a, b)
    xp = get_namespace(a)
    return concatenate_pairs(xp.maximum(a[..., :2], b[..., :2]), xp.minimum(a[..., 2:], b[..., 2:]))


def enclose_boxes(a: Array, b: Array) -> Array:
    """Return the smallest boxes that contain both `a` and `b`."""
    a, b = to_box_arrays(a, b)
    xp = get_namespace(a)
    return concatenate_pairs(xp.minimum(a[..., :2], b[..., :2]), xp.maximum(a[..., 2:], b[..., 2:]))


def _compute_intersection_and_union(a: Array, b: Array) -> tuple[Array, Array]:
    a, b = to_box_arrays(a, b)
    intersection = area(intersect_boxes(a, b))
    return intersection, (area(a) + area(b) - intersection).clip(min=EPSILON)


def iou(a: Array, b: Array) -> Array:
    """Return the intersection over union."""
    intersection, union = _compute_intersection_and_union(a, b)
    return intersection / union


def covered_share(a: Array, b: Array) -> Array:
    """Return the intersection over the area of `a`: the fraction of `a` that is inside `b`."""
    a, b = to_box_arrays(a, b)
    return area(intersect_boxes(a, b)) / area(a).clip(min=EPSILON)


def generalized_iou(a: Array, b: Array) -> Array:
    """Return GIoU (Rezatofighi et al., 2019): IoU minus the uncovered fraction of the enclosing box."""
    intersection, union = _compute_intersection_and_union(a, b)
    enclosing_area = area(enclose_boxes(a, b)).clip(min=EPSILON)
    return intersection / union - (enclosing_area - union) / enclosing_area


def _compute_distance_penalty(a: Array, b: Array) -> Array:
    squared_distance = ((centres(a) - centres(b)) ** 2).sum(-1)
    squared_diagonal = (sides(enclose_boxes(a, b)) ** 2).sum(-1)
    return squared_distance / squared_diagonal.clip(min=EPSILON)


def distance_iou(a: Array, b: Array) -> Array:
    """Return DIoU (Zheng et al., 2020): IoU minus the squared ratio of center distance to enclosing diagonal."""
    a, b = to_box_arrays(a, b)
    return iou(a, b) - _compute_distance_penalty(a, b)


def _compute_aspect_angle(boxes: Array) -> Array:
    sizes = sides(boxes)
    return get_namespace(boxes).atan2(sizes[..., 0], sizes[..., 1].clip(min=EPSILON))


def complete_iou(a: Array, b: Array) -> Array:
    """Return CIoU (Zheng et al., 2020): DIoU minus a penalty for the difference in aspect ratio."""
    a, b = to_box_arrays(a, b)
    aspect_error = (2 / math.pi * (_compute_aspect_angle(a) - _compute_aspect_angle(b))) ** 2
    overlap = iou(a, b)
    diou = overlap - _compute_distance_penalty(a, b)
    return diou - aspect_error**2 / (1 - overlap + aspect_error).clip(min=1e-7)


IOU_FUNCTIONS = {"iou": iou, "giou": generalized_iou, "diou": distance_iou, "ciou": complete_iou}


def iou_loss(predicted: Array, truth: Array, kind: Literal["iou", "giou", "diou", "ciou"] = "giou") -> Array:
    """Return one minus the IoU variant `kind` for each pair of boxes."""
    require_choice("kind", kind, IOU_FUNCTIONS)
    return 1 - IOU_FUNCTIONS[kind](predicted, truth)
