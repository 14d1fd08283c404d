"""Writing COCO JSON."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from boxwright.data.dataset import Sample
from boxwright.data.mask_provenance import ModelLabeledMask
from boxwright.data.masks import compute_mask_area
from boxwright.data.writers.base import WriterContext
from boxwright.geometry import area, convert


def write_coco(context: WriterContext) -> None:
    """Write `annotations/instances_<split>.json` and `images/<split>/`."""
    category_ids = _assign_category_ids(context)
    categories = [
        {"id": category_id, "name": name, "supercategory": ""}
        for category_id, name in zip(category_ids, context.class_names, strict=True)
    ]
    difficult_count = sum(int(sample.difficult.sum()) for sample in context.dataset.samples)
    context.conversion_warnings["objects lose their 'difficult' flag, which COCO lacks"] = difficult_count

    for split, samples in context.splits.items():
        images = []
        annotations: list[dict[str, Any]] = []
        for sample, image_id in zip(context.track_samples(samples, split), _assign_image_ids(samples), strict=True):
            file_name = context.copy_image(sample, "images", split).name
            width, height = sample.size
            image: dict[str, Any] = {"id": image_id, "file_name": file_name, "width": width, "height": height}
            if sample.unlabeled_classes:
                image["unlabeled_category_ids"] = [category_ids[label] for label in sample.unlabeled_classes]
            images.append(image)
            for label, fields in zip(sample.labels.tolist(), _create_object_fields(sample), strict=True):
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": category_ids[label]}
                annotations.append(ids | fields)
        document = {"info": {}, "licenses": [], "images": images, "categories": categories, "annotations": annotations}
        context.create_path("annotations", f"instances_{split}.json").write_bytes(msgspec.json.encode(document))


def _assign_category_ids(context: WriterContext) -> list[int]:
    category_ids = [category.id for category in context.dataset.classes]
    if len(set(category_ids)) < len(category_ids):  # Each split's file may have numbered its own classes.
        context.conversion_warnings["classes were renumbered, because their ids were not unique"] = len(category_ids)
        return list(range(1, len(category_ids) + 1))
    # The ids of a COCO source are kept even then, since results files refer to them.
    if 0 in category_ids and context.dataset.format != "coco":
        message = "category ids were increased by 1, because CVAT's importer reads id 0 as no class"
        context.conversion_warnings[message] = len(category_ids)
        return [category_id + 1 for category_id in category_ids]
    return category_ids


def _assign_image_ids(samples: Sequence[Sample]) -> list[int]:
    """Return the samples' own ids if they are unique integers, and otherwise consecutive ones."""
    image_ids = [sample.id for sample in samples if isinstance(sample.id, int)]
    return image_ids if len(set(image_ids)) == len(samples) else list(range(1, len(samples) + 1))


def _create_object_fields(sample: Sample) -> list[dict[str, Any]]:
    rows = sample.coco_rows
    if rows is None:
        rows = np.column_stack([convert(sample.boxes, "xyxy", "xywh"), area(sample.boxes)]).astype(float).round(3)
    objects = []
    for index, mask_source in enumerate(sample.segmentation_list):
        *box, object_area = rows[index].tolist()
        # CVAT's importer requires `segmentation`, even if it is empty.
        fields = {"bbox": box, "area": object_area, "iscrowd": int(sample.crowd[index]), "segmentation": []}
        rle = mask_source(sample.size) if mask_source else None
        if rle:
            polygons = [points for points in getattr(mask_source, "points", None) or () if len(points) >= 6]
            fields["segmentation"] = polygons or rle
            if sample.coco_rows is None:
                fields["area"] = compute_mask_area(rle)
        if isinstance(mask_source, ModelLabeledMask):
            fields["mask_labelled_by_model"] = mask_source.model
        objects.append(fields)
    return objects
