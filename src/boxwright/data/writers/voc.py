"""Writing PASCAL VOC."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from boxwright.data.dataset import Sample
from boxwright.data.masks import Rle, decode_mask
from boxwright.data.readers.voc import CORNER_TAGS
from boxwright.data.writers.base import WriterContext, create_xml_element, write_xml
from boxwright.images.colors import get_class_color

IMAGE_DIRECTORY_NAME = "JPEGImages"
MAX_INSTANCE_COUNT = 254  # In an instance map, palette index 0 is background and 255 is void.


def write_voc(context: WriterContext) -> None:
    """Write `Annotations`, `JPEGImages`, `ImageSets/Main`, `SegmentationObject` and `labelmap.txt`."""
    for source_sample in context.track_samples(context.dataset.samples):
        sample = context.clip_boxes(source_sample)
        image_path = context.copy_image(sample, IMAGE_DIRECTORY_NAME)
        masks = sample.encode_masks()
        annotation = _create_annotation(context, sample, image_path.name, has_masks=any(masks))
        write_xml(annotation, context.create_path("Annotations", f"{image_path.stem}.xml"))
        if any(masks):
            message = f"masks were left out of images with more than {MAX_INSTANCE_COUNT} objects"
            context.conversion_warnings[message] += sum(map(bool, masks[MAX_INSTANCE_COUNT:]))
            instance_map = _create_instance_map(masks[:MAX_INSTANCE_COUNT], sample.size)
            instance_map.save(context.create_path("SegmentationObject", f"{image_path.stem}.png"))

    for split, samples in context.splits.items():
        stems = "".join(f"{Path(context.image_names[sample.path]).stem}\n" for sample in samples)
        context.create_path("ImageSets", "Main", f"{split}.txt").write_text(stems, "utf-8")
    context.create_path("labelmap.txt").write_text(_format_label_map(context.class_names), "utf-8")
    context.report_lost_classes()
    context.report_lost_ids(sorted(context.class_names), first_id=1)


def _create_annotation(context: WriterContext, sample: Sample, file_name: str, has_masks: bool) -> ElementTree.Element:
    rounded_boxes = sample.boxes.round().astype(int)
    # VOC counts pixels from 1 and includes the far edge.
    near_corners = rounded_boxes[:, :2] + 1
    voc_boxes = np.hstack([near_corners, np.maximum(rounded_boxes[:, 2:], near_corners + 1)])
    is_rounded = (np.abs(voc_boxes - (1, 1, 0, 0) - sample.boxes) > 0.01).any(1)
    context.conversion_warnings["boxes were rounded to whole pixels"] += int(is_rounded.sum())
    context.conversion_warnings["crowds became 'difficult' objects"] += int(sample.crowd.sum())

    width, height = sample.size
    header = {
        "folder": IMAGE_DIRECTORY_NAME,
        "filename": file_name,
        "source": {"database": "Unknown"},
        "size": {"width": width, "height": height, "depth": 3},
        "segmented": int(has_masks),
    }
    root = create_xml_element("annotation", header)
    for label, box, is_evaluated in zip(sample.labels, voc_boxes.tolist(), sample.is_evaluated, strict=True):
        fields = {
            "name": context.class_names[label],
            "pose": "Unspecified",
            "truncated": 0,
            "difficult": int(not is_evaluated),
            "bndbox": dict(zip(CORNER_TAGS, box, strict=True)),
        }
        root.append(create_xml_element("object", fields))
    return root


def _format_label_map(class_names: Sequence[str]) -> str:
    """Return CVAT's `name:r,g,b:parts:actions` lines, without which its importer accepts only VOC's 20 classes."""
    colors = {"background": (0, 0, 0)}
    for label, name in enumerate(class_names):
        if ":" not in name:
            colors.setdefault(name, get_class_color(label))
    return "".join(f"{name}:{red},{green},{blue}::\n" for name, (red, green, blue) in colors.items())


def _create_instance_map(masks: Sequence[Rle | None], size: tuple[int, int]) -> Image.Image:
    width, height = size
    instance_indices = np.zeros((height, width), np.uint8)
    for instance_index, rle in enumerate(masks, 1):
        if rle:
            instance_indices[decode_mask(rle) > 0] = instance_index
    image = Image.fromarray(instance_indices)
    image.putpalette([0, 0, 0, *(channel for index in range(255) for channel in get_class_color(index))])
    return image
