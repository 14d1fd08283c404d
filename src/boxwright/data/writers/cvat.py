"""Writing the XML format "CVAT for images 1.1"."""

from collections.abc import Iterator
from xml.etree import ElementTree

from boxwright.data.dataset import UNSPLIT, Sample
from boxwright.data.mask_provenance import ModelLabeledMask
from boxwright.data.writers.base import WriterContext, create_xml_element, write_xml

FLAG_NAMES = ("difficult", "is_crowd")
SHAPE_ATTRIBUTES = {"source": "manual", "occluded": 0, "z_order": 0}


def write_cvat(context: WriterContext) -> None:
    """Write `images/` and one `<split>.xml` per CVAT task, or `annotations.xml` if there are no splits."""
    has_flags = not all(sample.is_evaluated.all() for sample in context.dataset.samples)
    for split, samples in context.splits.items():
        root = create_xml_element("annotations", {"version": "1.1"})
        root.append(_create_metadata(context, split, len(samples), has_flags))
        for image_id, source_sample in enumerate(context.track_samples(samples, split)):
            sample = context.clip_boxes(source_sample)
            width, height = sample.size
            name = context.copy_image(sample, "images").name
            image = create_xml_element("image", id=image_id, name=name, width=width, height=height)
            if split != UNSPLIT:
                image.set("subset", split)
            image.extend(list(_create_shapes(context, sample)))
            root.append(image)
        write_xml(root, context.create_path("annotations.xml" if split == UNSPLIT else f"{split}.xml"))
    context.report_lost_ids(context.class_names, first_id=1)


def _create_metadata(context: WriterContext, split: str, image_count: int, has_flags: bool) -> ElementTree.Element:
    labels = create_xml_element("labels")
    for class_name in context.class_names:
        label = create_xml_element("label", {"name": class_name, "type": "any"})
        attributes = ElementTree.SubElement(label, "attributes")
        for flag_name in FLAG_NAMES if has_flags else ():
            fields = {"mutable": False, "input_type": "checkbox", "default_value": "false", "values": "false"}
            attributes.append(create_xml_element("attribute", {"name": flag_name, **fields}))
        labels.append(label)
    task = create_xml_element("task", {"name": split, "size": image_count, "mode": "annotation"})
    task.append(labels)
    metadata = create_xml_element("meta")
    metadata.append(task)
    return metadata


def _create_shapes(context: WriterContext, sample: Sample) -> Iterator[ElementTree.Element]:
    """Yield a box for each object, or its polygons, which share a `group_id` if there are several."""
    mask_sources = sample.segmentation_list
    for index, polygons in enumerate(context.extract_polygons(sample)):
        attributes = {"label": context.class_names[sample.labels[index]], **SHAPE_ATTRIBUTES}
        if isinstance(mask_sources[index], ModelLabeledMask):
            attributes["source"] = "semi-auto"
        if len(polygons) > 1:
            attributes["group_id"] = index + 1
        shapes = []
        for polygon in polygons:
            points = ";".join(f"{x:.2f},{y:.2f}" for x, y in polygon.tolist())
            shapes.append(create_xml_element("polygon", points=points, **attributes))
        if not polygons:
            x1, y1, x2, y2 = (f"{value:.2f}" for value in sample.boxes[index].tolist())
            shapes.append(create_xml_element("box", xtl=x1, ytl=y1, xbr=x2, ybr=y2, **attributes))
        for shape in shapes:
            for flag_name, is_set in zip(FLAG_NAMES, (sample.difficult[index], sample.crowd[index]), strict=True):
                if is_set:
                    shape.append(create_xml_element("attribute", "true", name=flag_name))
            yield shape
