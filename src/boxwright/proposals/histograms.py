"""The color and texture histograms of regions, in several color spaces."""

from collections.abc import Callable

import cv2
import numpy as np
from numba import njit
from numpy.typing import NDArray

from boxwright.images.decoding import Pixels
from boxwright.proposals.segmentation import Floats, Indices

INTENSITY_BINS = 24  # per channel
ORIENTATION_BINS = 8
MAGNITUDE_BINS = 4
MAGNITUDE_THRESHOLDS = (1.5, 4.0, 10.0)  # of the central difference, in 8-bit levels
COLOR_BIN_COUNT = 3 * INTENSITY_BINS
TEXTURE_BIN_COUNT = 3 * ORIENTATION_BINS * MAGNITUDE_BINS


def _convert_to_gray(pixels: Pixels) -> Pixels:
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def _convert_to_rgi(pixels: Pixels) -> Pixels:
    """Return normalized red and green, which are invariant to shadows, and the intensity."""
    red, green, blue = (channel.astype(np.float32) for channel in cv2.split(pixels))
    total = red + green + blue + 1
    chromaticities = [(255 * (channel / total)).astype(np.uint8) for channel in (red, green)]
    return cv2.merge([*chromaticities, _convert_to_gray(pixels)])


COLOR_SPACES: dict[str, Callable[[Pixels], Pixels]] = {
    "hsv": lambda pixels: cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL),
    "lab": lambda pixels: cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab),
    "rgi": _convert_to_rgi,
    "hue": lambda pixels: np.repeat(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL)[..., :1], 3, 2),
    "intensity": lambda pixels: np.repeat(_convert_to_gray(pixels)[..., None], 3, 2),
}


@njit(cache=True, nogil=True, fastmath=True)
def compute_histogram_bins(padded: Floats) -> NDArray[np.uint8]:
    """Return the (2, height, 3 width) color and texture bin of each value. `padded` has a border of one pixel."""
    height = padded.shape[0] - 2
    row_length = 3 * (padded.shape[1] - 2)
    rows = padded.reshape(height + 2, -1)
    channels = (np.arange(row_length) % 3).astype(np.int32)
    bins = np.empty((2, height, row_length), np.uint8)
    for y in range(height):
        above = rows[y, 3:]
        left = rows[y + 1]
        center = rows[y + 1, 3:]
        right = rows[y + 1, 6:]
        below = rows[y + 2, 3:]
        color_bins = bins[0, y]
        texture_bins = bins[1, y]
        for x in range(row_length):
            color_bins[x] = channels[x] * INTENSITY_BINS + np.int32(center[x] * np.float32(INTENSITY_BINS / 256))
        for x in range(row_length):
            dx = right[x] - left[x]
            dy = below[x] - above[x]
            orientation = 4 * (dx < 0) + 2 * (dy < 0) + (abs(dx) < abs(dy))
            magnitude = max(abs(dx), abs(dy))
            magnitude_bin = (
                (magnitude > MAGNITUDE_THRESHOLDS[0])
                + (magnitude > MAGNITUDE_THRESHOLDS[1])
                + (magnitude > MAGNITUDE_THRESHOLDS[2])
            )
            texture_bins[x] = (
                COLOR_BIN_COUNT + (channels[x] * ORIENTATION_BINS + orientation) * MAGNITUDE_BINS + magnitude_bin
            )
    return bins


@njit(cache=True, nogil=True)
def describe_regions(labels: Indices, bins: NDArray[np.uint8]) -> tuple[Indices, Indices, Floats]:
    """Return the area in pixels, the box, and the concatenated L1-normalized histograms of each region."""
    region_count = labels.max() + 1
    height, width = labels.shape
    sizes = np.zeros(region_count, np.int32)
    boxes = np.zeros((region_count, 4), np.int32)
    boxes[:, 0] = width
    boxes[:, 1] = height
    counts = np.zeros((region_count, COLOR_BIN_COUNT + TEXTURE_BIN_COUNT), np.int32)
    for y in range(height):
        run_start = 0
        for x in range(width):
            region = np.uint32(labels[y, x])
            for channel in range(3):
                counts[region, bins[0, y, np.uint32(3 * x + channel)]] += 1
                counts[region, bins[1, y, np.uint32(3 * x + channel)]] += 1
            if x + 1 == width or labels[y, x + 1] != region:  # the end of a run of one region's pixels
                sizes[region] += x + 1 - run_start
                boxes[region, 0] = min(boxes[region, 0], run_start)
                boxes[region, 1] = min(boxes[region, 1], y)
                boxes[region, 2] = max(boxes[region, 2], x + 1)
                boxes[region, 3] = y + 1
                run_start = x + 1
    return sizes, boxes, (counts / (3 * sizes.reshape(-1, 1))).astype(np.float32)
