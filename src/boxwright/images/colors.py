"""A palette in which consecutive labels get clearly different colors."""

from functools import cache
from itertools import product

import cv2
import numpy as np

PALETTE_SIZE = 96
CHANNEL_LEVELS = (0, 48, 96, 128, 160, 192, 224, 255)
FIRST_COLOR = (96, 255, 96)
# In CIELAB. Black text is legible on lighter colors, and colors of less chroma resemble the gray of many images.
MIN_LIGHTNESS = 52
MIN_CHROMA = 25
NEIGHBOR_COUNT = 4
MIN_NEIGHBOR_DISTANCE = 45


def get_class_color(label: int) -> tuple[int, int, int]:
    """Return the RGB color of a label. The palette repeats after `PALETTE_SIZE` labels."""
    return _build_palette()[label % PALETTE_SIZE]


@cache
def _build_palette() -> list[tuple[int, int, int]]:
    """Select colors by farthest-point sampling in CIELAB, each also far from its `NEIGHBOR_COUNT` predecessors."""
    colors = [(red, green, blue) for red, green, blue in product(CHANNEL_LEVELS, repeat=3)]
    lab = cv2.cvtColor(np.array([colors], np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    is_usable = (lab[:, 0] >= MIN_LIGHTNESS) & (np.hypot(lab[:, 1], lab[:, 2]) >= MIN_CHROMA)
    palette = [FIRST_COLOR]
    distances = []  # from each selected color to every candidate
    while len(palette) < PALETTE_SIZE:
        distances.append(np.linalg.norm(lab - lab[colors.index(palette[-1])], axis=1))
        is_allowed = is_usable & (np.min(distances[-NEIGHBOR_COUNT:], 0) >= MIN_NEIGHBOR_DISTANCE)
        palette.append(colors[np.argmax(np.min(distances, 0) * is_allowed)])
    return palette
