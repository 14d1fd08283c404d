"""Conversion of instance masks between image resolution and a fixed-size RoI mask that spans a box."""

import cv2
import numpy as np
from numpy.typing import NDArray

type Boxes = NDArray[np.float32]
type RoiMasks = NDArray[np.float32]  # (..., m, m) probabilities

MASK_THRESHOLD = 0.5


def crop_and_resize_mask(mask: NDArray[np.uint8], box: Boxes, size: int) -> NDArray[np.uint8]:
    """Resample the part of a binary `mask` under `box` to (size, size), with coverage scaled to 0..255."""
    x1, y1, x2, y2 = box.tolist()
    step_x = (x2 - x1) / size
    step_y = (y2 - y1) / size
    roi_to_image = np.array([[step_x, 0, x1 + step_x / 2 - 0.5], [0, step_y, y1 + step_y / 2 - 0.5]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    scaled_mask = mask * np.uint8(255)
    return cv2.warpAffine(scaled_mask, roi_to_image, (size, size), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _resize_to_box(
    roi_mask: RoiMasks, box: Boxes, image_size: tuple[int, int]
) -> tuple[tuple[slice, slice], NDArray[np.bool_]]:
    """Return the image region that the box covers, and the binary mask of that region."""
    x1, y1, x2, y2 = box.round().astype(int).tolist()
    left, right = np.clip((x1, x2), 0, image_size[0])
    top, bottom = np.clip((y1, y2), 0, image_size[1])
    resized = cv2.resize(roi_mask, (max(x2 - x1, 1), max(y2 - y1, 1)), interpolation=cv2.INTER_LINEAR)
    return np.s_[top:bottom, left:right], resized[top - y1 : bottom - y1, left - x1 : right - x1] >= MASK_THRESHOLD


def paste_masks(roi_masks: RoiMasks, boxes: Boxes, image_size: tuple[int, int]) -> NDArray[np.bool_]:
    """Convert (K, m, m) RoI masks to (K, height, width) binary masks. `image_size` is (width, height)."""
    masks = np.zeros((len(boxes), image_size[1], image_size[0]), bool)
    for mask, roi_mask, box in zip(masks, roi_masks, boxes, strict=True):
        region, region_mask = _resize_to_box(roi_mask, box, image_size)
        mask[region] = region_mask
    return masks


def build_instance_map(roi_masks: RoiMasks, boxes: Boxes, image_size: tuple[int, int]) -> NDArray[np.int32]:
    """Return the (height, width) instance index of each pixel, or -1. Where masks overlap, the lower index is used."""
    instance_map = np.full((image_size[1], image_size[0]), -1, np.int32)
    for index in reversed(range(len(boxes))):
        region, region_mask = _resize_to_box(roi_masks[index], boxes[index], image_size)
        instance_map[region][region_mask] = index
    return instance_map
