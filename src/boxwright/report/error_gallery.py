"""Crops of a class-balanced selection of the listed errors. Each image is decoded at most once."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np
from PIL import Image

from boxwright.concurrency import map_with_prefetch
from boxwright.data.dataset import Sample
from boxwright.errors import BoxwrightError
from boxwright.geometry import area, centres, clip, convert, sides
from boxwright.geometry.boxes import build_boxes_from_centers
from boxwright.geometry.overlap import enclose_boxes
from boxwright.images.transforms import letterbox_image
from boxwright.report.error_lists import ErrorEntry, select_class_balanced
from boxwright.report.rendering import format_data_url

MAX_CROPS_PER_SECTION = 60
CROP_SIZE = 224
CROP_JPEG_QUALITY = 72
CONTEXT_FACTOR = 1.8  # of the boxes' long side
DECODING_THREAD_COUNT = 2  # bounds the memory for very large images


class GalleryItem(NamedTuple):
    section: str
    row_index: int  # in the section's list
    entry: ErrorEntry


class GalleryCrop(NamedTuple):
    item: GalleryItem
    data_url: str
    size: tuple[int, int]
    xywh_boxes: dict[str, list[float]]  # in pixels of the crop


def build_error_gallery(samples: Sequence[Sample], sections: Mapping[str, Sequence[ErrorEntry]]) -> list[GalleryCrop]:
    """Crop errors at the default thresholds, in the order of their lists. An unreadable image gives no crop."""
    items_by_image = defaultdict(list)
    for section, entries in sections.items():
        row_indices = np.flatnonzero([entry.row.is_default_error for entry in entries])
        labels = np.array([entries[row_index].row.label for row_index in row_indices.tolist()], np.int64)
        for row_index in row_indices[select_class_balanced(labels, MAX_CROPS_PER_SECTION)].tolist():
            entry = entries[row_index]
            items_by_image[entry.row.image_index].append(GalleryItem(section, row_index, entry))

    def crop_image(image_index: int) -> list[GalleryCrop]:
        try:
            return _crop_sample(samples[image_index], items_by_image[image_index])
        except BoxwrightError:
            return []

    crops = chain.from_iterable(map_with_prefetch(crop_image, items_by_image, DECODING_THREAD_COUNT))
    return sorted(crops, key=lambda crop: (crop.item.section, crop.item.row_index))


def _crop_sample(sample: Sample, items: Sequence[GalleryItem]) -> list[GalleryCrop]:
    regions = np.array([reduce(enclose_boxes, item.entry.boxes.values()) for item in items])
    window_sizes = np.maximum(CONTEXT_FACTOR * sides(regions).max(1, keepdims=True), CROP_SIZE / 3)
    image = sample.decode_image(max(round(max(sample.size) * CROP_SIZE / window_sizes.min()), CROP_SIZE))
    windows = clip(build_boxes_from_centers(centres(regions), window_sizes), image.size).round().astype(int)
    crops = []
    for item, window in zip(items, windows, strict=True):
        if area(window) == 0:
            continue
        view = letterbox_image(image.crop_to_window(window.tolist()), CROP_SIZE, 1)
        crop = Image.fromarray(view.pixels)
        buffer = io.BytesIO()
        crop.save(buffer, "JPEG", quality=CROP_JPEG_QUALITY, optimize=True)
        data_url = format_data_url(buffer.getvalue(), "jpeg")
        xywh_boxes = {
            role: convert(view.placement.to_view(box - window[[0, 1, 0, 1]]), "xyxy", "xywh").round(1).tolist()
            for role, box in item.entry.boxes.items()
        }
        crops.append(GalleryCrop(item, data_url, crop.size, xywh_boxes))
    return crops
