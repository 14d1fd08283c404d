"""Writing YOLO text files in Ultralytics' layout."""

from pathlib import Path
from typing import Any

import numpy as np
import yaml

from boxwright.data.dataset import Sample
from boxwright.data.writers.base import WriterContext
from boxwright.data.writers.polygons import join_polygons
from boxwright.geometry import BoxFormat, convert


def write_yolo(context: WriterContext) -> None:
    """Write `data.yaml`, `images/<split>/` and `labels/<split>/`."""
    # Ultralytics rejects a dataset that mixes box rows with polygon rows.
    uses_polygons = context.include_masks and any(
        any(sample.filter_objects(~sample.crowd).encode_masks()) for sample in context.dataset.samples
    )
    label_texts: dict[Path, str] = {}  # An image of several splits is converted and counted once.
    for split, samples in context.splits.items():
        for sample in context.track_samples(samples, split):
            if sample.path not in label_texts:
                label_texts[sample.path] = _format_labels(context, sample, uses_polygons)
            stem = context.copy_image(sample, "images", split).stem
            context.create_path("labels", split, f"{stem}.txt").write_text(label_texts[sample.path], "utf-8")

    config = _declare_splits(context)
    if uses_polygons:
        config["task"] = "segment"
    config["names"] = dict(enumerate(context.class_names))
    context.create_path("data.yaml").write_text(yaml.safe_dump(config, allow_unicode=True, sort_keys=False), "utf-8")
    context.report_lost_ids(context.class_names, first_id=0)


def _declare_splits(context: WriterContext) -> dict[str, Any]:
    """Return each split's directory. Ultralytics requires `train` and `val`, so another split stands in for them."""
    directories = {split: f"images/{split}" for split in context.splits}
    training_split = min(directories, key=lambda split: (split != "train", split == "test", split == "val"))
    config = dict.fromkeys(("train", "val"), directories[training_split]) | directories
    if config["train"] == config["val"]:
        message = "split serves as both 'train' and 'val' in data.yaml; divide it before validating with Ultralytics"
        context.conversion_warnings[message] = 1
    return config


def _format_labels(context: WriterContext, sample: Sample, uses_polygons: bool) -> str:
    context.conversion_warnings["crowds were left out"] += int(sample.crowd.sum())
    context.conversion_warnings["objects lose their 'difficult' flag, which YOLO lacks"] += int(sample.difficult.sum())
    sample = context.clip_boxes(sample.filter_objects(~sample.crowd))
    relative_boxes = convert(sample.boxes.astype(float), "xyxy", BoxFormat("cxcywh", relative=True), sample.size)
    lines = []
    for index, polygons in enumerate(context.extract_polygons(sample)):
        if polygons:
            values = (join_polygons(polygons) / sample.size).clip(0, 1)
        elif uses_polygons:
            context.conversion_warnings["objects without a mask were written as rectangular polygons"] += 1
            x1, y1, x2, y2 = sample.boxes[index].tolist()
            values = np.divide([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], sample.size)
        else:
            values = relative_boxes[index]
        lines.append(f"{sample.labels[index]} {' '.join(f'{value:.7f}' for value in values.ravel().tolist())}\n")
    return "".join(lines)
