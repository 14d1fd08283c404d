"""Warping regions of an image to a fixed size, as R-CNN does (Girshick et al., 2014, appendix A)."""

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import centres, sides
from boxwright.images.decoding import Pixels
from boxwright.images.transforms import PADDING_VALUE


def warp_regions(pixels: Pixels, boxes: NDArray[np.float32], crop_size: int, context: float) -> Pixels:
    """Return (N, crop_size, crop_size, 3) crops. `context` is the fraction of a crop outside its box, at each edge."""
    crops = np.empty((len(boxes), crop_size, crop_size, 3), np.uint8)
    pyramid = [pixels]
    sampling_steps = sides(boxes).clip(min=1) / (1 - 2 * context) / crop_size
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    for crop, center, step in zip(crops, centres(boxes), sampling_steps, strict=True):
        # Bilinear warping aliases when it shrinks by more than 2, so large boxes are sampled from a coarser level.
        level = max(int(np.log2(step.prod()) / 2), 0)
        while len(pyramid) <= level:
            pyramid.append(cv2.pyrDown(pyramid[-1]))
        origin = center - step * (crop_size - 1) / 2 - 0.5
        crop_to_source = np.column_stack([np.diag(step), origin]) / 2**level
        cv2.warpAffine(pyramid[level], crop_to_source, crop.shape[:2], crop, flags, borderValue=(PADDING_VALUE,) * 3)
    return crops
