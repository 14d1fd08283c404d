"""Writing Label Studio tasks."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import msgspec

from boxwright.data.dataset import Sample
from boxwright.data.writers.base import WriterContext, create_xml_element, write_xml
from boxwright.geometry import BoxFormat, convert


def write_label_studio(context: WriterContext) -> None:
    """Write tasks with predictions and a labeling interface, for a project that serves the directory as local files."""
    tasks = []
    warnings = context.conversion_warnings
    for source_sample in context.track_samples(context.dataset.samples):
        sample = context.clip_boxes(source_sample)
        url = f"/data/local-files/?d=images/{quote(context.copy_image(sample, 'images').name)}"
        prediction = {"model_version": "boxwright", "result": list(_create_results(context, sample))}
        tasks.append({"data": {"image": url}, "predictions": [prediction]})
        warnings["masks were left out"] += sum(map(bool, sample.encode_masks()))
        warnings["objects lose their crowd or 'difficult' flag"] += int((~sample.is_evaluated).sum())
    if len(context.splits) > 1:
        warnings["splits were merged into one"] = len(context.splits)
    context.create_path("tasks.json").write_bytes(msgspec.json.encode(tasks))

    labels = create_xml_element("RectangleLabels", name="label", toName="image")
    labels.extend([create_xml_element("Label", value=name) for name in context.class_names])
    view = create_xml_element("View")
    view.extend([create_xml_element("Image", name="image", value="$image"), labels])
    write_xml(view, context.create_path("interface.xml"))


def _create_results(context: WriterContext, sample: Sample) -> Iterator[dict[str, Any]]:
    image_width, image_height = sample.size
    percentages = 100 * convert(sample.boxes.astype(float), "xyxy", BoxFormat("xywh", relative=True), sample.size)
    for index, (x, y, width, height) in enumerate(percentages.tolist()):
        class_name = context.class_names[sample.labels[index]]
        yield {
            "id": f"box{index}",
            "from_name": "label",
            "to_name": "image",
            "type": "rectanglelabels",
            "original_width": image_width,
            "original_height": image_height,
            "value": {"x": x, "y": y, "width": width, "height": height, "rotation": 0, "rectanglelabels": [class_name]},
        }
