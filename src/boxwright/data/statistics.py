"""Object counts and box size statistics of a dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from boxwright.data.dataset import Sample
from boxwright.data.validation import count_objects_per_class
from boxwright.geometry import area

BOX_SIZE_QUANTILES = {"smallest": 0, "p10": 0.1, "median": 0.5, "p90": 0.9, "largest": 1}
COCO_SIZE_NAMES = ("small", "medium", "large")
COCO_SIZE_BOUNDARIES = (32, 96)


def summarize_split(samples: Sequence[Sample], class_names: Sequence[str]) -> dict[str, Any]:
    """Count the images, boxes and empty images of a split, and its boxes per class. `boxes` includes `crowds`."""
    object_counts = count_objects_per_class(samples, len(class_names))
    return {
        "images": len(samples),
        "boxes": int(object_counts.sum()),
        "crowds": sum(int(sample.crowd.sum()) for sample in samples),
        "empty_images": sum(len(sample.boxes) == 0 for sample in samples),
        "classes": dict(zip(class_names, object_counts.tolist(), strict=True)),
    }


def summarize_box_sizes(samples: Sequence[Sample]) -> dict[str, float] | None:
    """Return quantiles of sqrt(box area) in pixels, and the counts in COCO's size ranges. None without boxes."""
    boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in samples)])
    if len(boxes) == 0:
        return None
    box_sizes = np.sqrt(area(boxes))
    quantiles = np.quantile(box_sizes, list(BOX_SIZE_QUANTILES.values())).round(1).tolist()
    counts = np.bincount(np.digitize(box_sizes, COCO_SIZE_BOUNDARIES), minlength=len(COCO_SIZE_NAMES)).tolist()
    return dict(zip(BOX_SIZE_QUANTILES, quantiles, strict=True)) | dict(zip(COCO_SIZE_NAMES, counts, strict=True))
