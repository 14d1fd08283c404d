"""Drawing trails, lines, zones and running totals."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from PIL import Image, ImageDraw

from boxwright.images.colors import get_class_color
from boxwright.images.drawing import FONT_SIZE_FRACTION, LINE_WIDTH_FRACTION, MIN_FONT_SIZE
from boxwright.images.text import render_text
from boxwright.tracking.tracks import Track

LINE_COLOR = (255, 224, 0)
ZONE_COLOR = (0, 224, 255)
TEXT_MARGIN = 3


def draw_tracking_overlay(image: Image.Image, tracks: Sequence[Track], counts: Mapping[str, Any]) -> Image.Image:
    """Draw on `image` and return it. `counts` is the result of `Tracker.get_counts`."""
    draw = ImageDraw.Draw(image)
    line_width = max(round(max(image.size) * LINE_WIDTH_FRACTION), 1)
    font_size = max(round(max(image.size) * FONT_SIZE_FRACTION), MIN_FONT_SIZE)
    for track in tracks:
        draw.line([observation.center for observation in track.trail], get_class_color(track.label), line_width)

    regions = []
    for number, line in enumerate(counts["lines"], 1):
        crossings = line["crossings"].items()
        totals = ", ".join(f"{direction} {sum(class_counts.values())}" for direction, class_counts in crossings)
        regions.append((f"line {number}", totals, line["points"], LINE_COLOR))
    for number, zone in enumerate(counts["zones"], 1):
        totals = f"inside {sum(zone['occupancy'].values())}, entries {sum(zone['entries'].values())}"
        regions.append((f"zone {number}", totals, [*zone["points"], zone["points"][0]], ZONE_COLOR))
    for _, _, points, color in regions:
        draw.line([tuple(point) for point in points], color, line_width)
    # The totals are stacked in the top left corner, where they cannot overlap, and each region carries its name.
    for row_index, (name, totals, points, color) in enumerate(regions):
        tag = _render_label(name, color, font_size)
        left = min(max(round(points[0][0]), 0), image.width - tag.width)
        top = min(max(round(points[0][1]), len(regions) * tag.height), image.height - tag.height)
        image.paste(tag, (left, top))
        image.paste(_render_label(f"{name}: {totals}", color, font_size), (0, row_index * tag.height))
    return image


@lru_cache(maxsize=64)
def _render_label(text: str, color: tuple[int, int, int], font_size: int) -> Image.Image:
    mask = render_text(text, font_size)
    label = Image.new("RGB", (mask.width + 2 * TEXT_MARGIN, mask.height + 2 * TEXT_MARGIN))
    label.paste(color, (TEXT_MARGIN, TEXT_MARGIN), mask)
    return label
