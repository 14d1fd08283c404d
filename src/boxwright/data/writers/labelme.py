"""Writing LabelMe JSON."""

from collections.abc import Iterator
from typing import Any

import msgspec

from boxwright.data.dataset import UNSPLIT, Sample
from boxwright.data.writers.base import WriterContext

FORMAT_VERSION = "5.0.1"


def write_labelme(context: WriterContext) -> None:
    """Write each image and its JSON file into `<split>/`, or into `images/` if there are no splits."""
    for split, samples in context.splits.items():
        for source_sample in context.track_samples(samples, split):
            sample = context.clip_boxes(source_sample)
            image_path = context.copy_image(sample, "images" if split == UNSPLIT else split)
            width, height = sample.size
            document: dict[str, Any] = {
                "version": FORMAT_VERSION,
                "flags": {},
                "shapes": list(_create_shapes(context, sample)),
                "imagePath": image_path.name,
                "imageData": None,
                "imageHeight": height,
                "imageWidth": width,
            }
            image_path.with_suffix(".json").write_bytes(msgspec.json.format(msgspec.json.encode(document)))
    context.report_lost_classes()
    context.report_lost_ids(sorted(context.class_names), first_id=1)


def _create_shapes(context: WriterContext, sample: Sample) -> Iterator[dict[str, Any]]:
    """Yield a rectangle for each object, or its polygons, which share a `group_id` if there are several."""
    for index, polygons in enumerate(context.extract_polygons(sample)):
        flags = {"difficult": sample.difficult[index], "is_crowd": sample.crowd[index]}
        for points in polygons or [sample.boxes[index].reshape(2, 2)]:
            yield {
                "label": context.class_names[sample.labels[index]],
                "points": points.astype(float).round(3).tolist(),
                "group_id": index + 1 if len(polygons) > 1 else None,
                "shape_type": "polygon" if polygons else "rectangle",
                "flags": {name: True for name, is_set in flags.items() if is_set},
            }
