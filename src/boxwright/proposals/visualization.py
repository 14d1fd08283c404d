"""Drawing one selective search hierarchy from fine to coarse."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from boxwright.images.colors import get_class_color
from boxwright.images.decoding import DecodedImage
from boxwright.proposals.modes import MODES
from boxwright.proposals.segmentation import Indices
from boxwright.proposals.selective_search import Hierarchy, build_hierarchies, resize_for_search

LEVEL_COUNT = 4
MIN_REGION_COUNT = 6


def cut_hierarchy(hierarchy: Hierarchy, region_count: int) -> Indices:
    """Return the (height, width) region indices at the point where `region_count` regions remain."""
    created_count = len(hierarchy.boxes) + 1 - region_count
    roots = np.arange(created_count, dtype=np.int32)
    for region in reversed(range(created_count)):
        parent = hierarchy.parents[region]
        if parent < created_count:
            roots[region] = roots[parent]
    return roots[hierarchy.labels]


def draw_hierarchy(image: DecodedImage, mode: str) -> Image.Image:
    """Draw a column for each level, with its regions in the top row and their boxes in the bottom row."""
    config = MODES[mode]
    pixels = resize_for_search(image)
    height, width = pixels.shape[:2]
    hierarchy = next(build_hierarchies(pixels, config.color_spaces[0], config))
    colors: NDArray[np.uint8] = np.array([get_class_color(region) for region in range(len(hierarchy.boxes))], np.uint8)
    initial_count = int(hierarchy.labels.max()) + 1
    region_counts = np.geomspace(initial_count, min(MIN_REGION_COUNT, initial_count), LEVEL_COUNT).round().astype(int)
    canvas = Image.new("RGB", (LEVEL_COUNT * width, 2 * height))
    for column, region_count in enumerate(region_counts):
        regions = cut_hierarchy(hierarchy, region_count)
        box_panel = Image.fromarray(pixels)
        draw = ImageDraw.Draw(box_panel)
        for region in np.unique(regions).tolist():
            draw.rectangle((hierarchy.boxes[region] - (0, 0, 1, 1)).tolist(), outline=get_class_color(region))
        canvas.paste(Image.fromarray(colors[regions] // 4 * 3 + pixels // 4), (column * width, 0))
        canvas.paste(box_panel, (column * width, height))
    return canvas
