"""Combining the detections of a large image's tiles."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import nms, sides
from boxwright.geometry.tiles import merge_tile_detections
from boxwright.inference.detections import Detections
from boxwright.inference.postprocessing import PostprocessConfig


def combine_tiles(
    tiles: Sequence[Detections], windows: NDArray[np.int64], tile_size: int, config: PostprocessConfig
) -> Detections:
    """Return one detection per object. `tiles` holds each window's detections; the last window is the whole image."""
    parts = Detections.concatenate(tiles)
    part_windows = np.repeat(windows, list(map(len, tiles)), 0)
    part_boxes = (parts.boxes + part_windows[:, [0, 1, 0, 1]]).astype(np.float32)
    image_size = (parts.width, parts.height)
    merged = merge_tile_detections(part_boxes, parts.scores, parts.labels, part_windows, image_size, tile_size)
    first_indices = np.array([indices[0] for indices in merged.source_indices], int)
    objects = replace(parts[first_indices], boxes=merged.boxes, scores=merged.scores)

    keep_indices = np.flatnonzero(objects.scores >= config.score_thresholds[objects.labels])
    labels = None if config.is_class_agnostic else objects.labels[keep_indices]
    nms_indices = nms(objects.boxes[keep_indices], objects.scores[keep_indices], config.iou_threshold, labels)
    keep_indices = keep_indices[nms_indices][: config.max_detections]
    detections = objects[keep_indices]

    if parts.class_scores is not None:
        class_scores = [tile.class_scores for tile in tiles if tile.class_scores is not None]
        detections = replace(detections, class_scores=np.max(class_scores, 0))
    if parts.roi_masks is not None and len(detections):
        roi_masks = []
        for index in keep_indices:
            source_indices = merged.source_indices[index]
            roi_masks.append(
                _merge_masks(parts.roi_masks[source_indices], part_boxes[source_indices], merged.boxes[index])
            )
        detections = replace(detections, roi_masks=np.stack(roi_masks))
    return detections


def _merge_masks(
    roi_masks: NDArray[np.float32], boxes: NDArray[np.float32], merged_box: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the union of masks that span `boxes`, as one mask that spans `merged_box`."""
    warped_masks = []
    for roi_mask, box in zip(roi_masks, boxes, strict=True):
        scale = sides(box) / sides(merged_box)
        shift = (box[:2] - merged_box[:2]) / sides(merged_box) * len(roi_mask) + (scale - 1) / 2
        warped_masks.append(cv2.warpAffine(roi_mask, np.column_stack([np.diag(scale), shift]), roi_mask.shape))
    return np.max(warped_masks, 0)
