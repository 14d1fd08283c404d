"""Box arithmetic on NumPy arrays, PyTorch tensors and lists. Boxes are `[x1, y1, x2, y2]` unless stated otherwise."""

from boxwright.geometry.anchors import anchor_shapes, anchors_at
from boxwright.geometry.box_merging import merge_boxes
from boxwright.geometry.boxes import BoxFormat, area, centres, clip, convert, sides
from boxwright.geometry.coder import BoxCoder
from boxwright.geometry.matching import Matches, match
from boxwright.geometry.overlap import complete_iou, covered_share, distance_iou, generalized_iou, iou, iou_loss
from boxwright.geometry.placement import Placement
from boxwright.geometry.suppression import nms, threshold

__all__ = [
    "BoxCoder",
    "BoxFormat",
    "Matches",
    "Placement",
    "anchor_shapes",
    "anchors_at",
    "area",
    "centres",
    "clip",
    "complete_iou",
    "convert",
    "covered_share",
    "distance_iou",
    "generalized_iou",
    "iou",
    "iou_loss",
    "match",
    "merge_boxes",
    "nms",
    "sides",
    "threshold",
]
