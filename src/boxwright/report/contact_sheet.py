"""A contact sheet of labeled images."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from boxwright.concurrency import map_with_prefetch
from boxwright.data.dataset import Sample
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import escape_surrogates
from boxwright.images.drawing import draw_boxes, encode_image
from boxwright.images.text import render_text
from boxwright.images.transforms import letterbox_image
from boxwright.output_files import write_output_file
from boxwright.subsampling import subsample_evenly

MAX_IMAGE_COUNT = 30
COLUMN_COUNT = 5
CELL_WIDTH = 360
CELL_MARGIN = 3
CAPTION_HEIGHT = 22
CAPTION_FONT_SIZE = 12
MAX_CAPTION_LENGTH = 48


def save_contact_sheet(samples: Sequence[Sample], class_names: Sequence[str], path: Path) -> None:
    """Draw the annotations of the first image of each class, and of evenly spaced other images."""
    if not samples:
        raise BoxwrightError(f"Cannot draw {format_parameter('sheet', path)}, because no image is readable.")
    first_sample_by_label = {label: sample for sample in reversed(samples) for label in sample.labels.tolist()}
    candidates = [*first_sample_by_label.values(), *subsample_evenly(samples, MAX_IMAGE_COUNT)]
    selected = list(dict.fromkeys(candidates))[:MAX_IMAGE_COUNT]

    def draw_sample(sample: Sample) -> Image.Image:
        view = letterbox_image(sample.decode_image(CELL_WIDTH), CELL_WIDTH - 2 * CELL_MARGIN, 1)
        labels = sample.labels.tolist()
        captions = [class_names[label] for label in labels]
        return draw_boxes(view.pixels, view.placement.to_view(sample.boxes), labels, captions)

    images = list(map_with_prefetch(draw_sample, selected))
    cell_height = max(image.height for image in images) + CAPTION_HEIGHT
    row_count = math.ceil(len(images) / COLUMN_COUNT)
    sheet = Image.new("RGB", (CELL_WIDTH * min(len(images), COLUMN_COUNT), cell_height * row_count), "white")
    for index, (sample, image) in enumerate(zip(selected, images, strict=True)):
        row, column = divmod(index, COLUMN_COUNT)
        left = column * CELL_WIDTH + CELL_MARGIN
        top = row * cell_height
        sheet.paste(image, (left, top + CAPTION_HEIGHT))
        caption = escape_surrogates(sample.path.name)[-MAX_CAPTION_LENGTH:]
        sheet.paste("black", (left, top + CELL_MARGIN), render_text(caption, CAPTION_FONT_SIZE))
    write_output_file(path, encode_image(sheet, path.suffix), "sheet")
