"""PASCAL VOC XML, with the extensions that CVAT, Roboflow, roLabelImg and the LabelMe web tool write."""

import math
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from boxwright.data.dataset import SPLIT_NAMES
from boxwright.data.file_index import FileIndex
from boxwright.data.masks import read_instance_mask
from boxwright.data.parsing import XmlElement, read_file_prefix, read_xml
from boxwright.data.readers.base import (
    DatasetBuilder,
    LabelFileError,
    RawAnnotation,
    RawImageRecord,
    apply_flag_attributes,
    denormalize_boxes,
    has_normalized_boxes,
    parse_flag,
    parse_float,
)
from boxwright.data.readers.polygons import convert_center_box, create_polygon_annotation, create_rectangle_annotation
from boxwright.data.readers.unsupported import identify_unsupported_format

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
ROOT_TAG = re.compile(rb"<annotation[\s>/]", re.IGNORECASE)
VERTEX_X_TAG = re.compile(r"x(\d+|_\w+)")  # x1, or x_left_top
ATTRIBUTE_PAIR = re.compile(r"(\w+)=([^,\n]*)")
ANGLE_TAGS = ("rotation", "angle", "bndbox/angle")
FLAG_TAGS = ("difficult", "iscrowd", "ignore")


def find_voc_files(index: FileIndex) -> list[Path]:
    """Return every XML file if any is VOC, so that a damaged one is reported instead of skipped."""
    paths = index.list_label_files(".xml")
    has_voc_file = any(
        ROOT_TAG.search(read_file_prefix(path)) and not identify_unsupported_format(path) for path in paths
    )
    return paths if has_voc_file else []


def read_voc(index: FileIndex, paths: list[Path], builder: DatasetBuilder) -> None:
    instance_maps = defaultdict(list)
    for path in index.images_under_root:
        if path.parent.name.lower() == "segmentationobject":
            instance_maps[path.stem].append(path)

    records = []
    is_zero_based = False
    for path in paths:
        with builder.capture_file_errors(path):
            root = read_xml(path)
            if root.tag != "annotation":
                continue
            image_path = index.find_image_for_label_file(path, root.get_text("filename"))
            if image_path is None:
                builder.report_missing_image(path, path.stem)
                continue
            instance_map = _select_instance_map(instance_maps[image_path.stem], path)
            records.append(_read_record(root, path, image_path, instance_map))
            is_zero_based = is_zero_based or _has_zero_based_exporter(root)

    if has_normalized_boxes(records):
        records = list(map(denormalize_boxes, records))
        is_zero_based = True
    samples = builder.build_samples(records)
    # VOC counts pixels from 1 and includes the far edge. Many tools count from 0, which a coordinate of 0 reveals.
    if not is_zero_based and all(min(box) > 0 for record in records for box in record.boxes):
        offset = np.array([1, 1, 0, 0], np.float32)
        samples = [replace(sample, boxes=sample.boxes - offset) for sample in samples]
    builder.splits = index.assign_splits(samples, find_split_lists(index))


def find_split_lists(index: FileIndex) -> list[tuple[str, Path]]:
    """Return (split, path) for each ImageSets/Main/<split>.txt, but not for per-class lists such as cat_train.txt."""
    return [
        (path.stem, path)
        for path in index.files
        if path.suffix.lower() == ".txt"
        and path.parent.name.lower() in ("main", "imagesets")
        and not ("_" in path.stem and path.stem.rpartition("_")[2].lower() in SPLIT_NAMES)
    ]


def _select_instance_map(candidates: list[Path], label_path: Path) -> Path | None:
    """Among instance maps of one name, select the one in the same VOC tree as the label file."""
    if len(candidates) > 1:
        candidates = [path for path in candidates if label_path.is_relative_to(path.parent.parent)]
    return candidates[0] if candidates else None


def _has_zero_based_exporter(root: XmlElement) -> bool:
    """Test for the marks of Label Studio, CVAT, and the tools that write shapes instead of VOC's corners."""
    if root.get_text("owner/name") == "Label Studio":
        return True
    return any(
        element.find("bndbox/xmin") is None or "rotation" in _read_attributes(element)
        for element in root.find_elements("object")
    )


def _read_record(root: XmlElement, path: Path, image_path: Path, instance_map: Path | None) -> RawImageRecord:
    annotations = []
    for position, element in enumerate(root.find_elements("object"), 1):
        if parse_flag(element.get_text("deleted")):
            continue
        name = element.get_text("name")
        if not name:
            raise LabelFileError(path, element.line, f"object {position} has no <name>.")
        attributes = _read_attributes(element)
        degrees = parse_float(attributes.get("rotation") or "0", "rotation", path, element.line)
        flags = [*attributes.items(), *((tag, element.get_text(tag)) for tag in FLAG_TAGS)]
        for shape in _read_shapes(element, name, degrees, path):
            annotation = apply_flag_attributes(shape, flags)
            if instance_map:
                annotation = annotation._replace(mask_source=partial(read_instance_mask, instance_map, position))
            annotations.append(annotation)
    width = parse_float(root.get_text("size/width") or root.get_text("imagesize/ncols") or "0", "<width>", path, None)
    height = parse_float(
        root.get_text("size/height") or root.get_text("imagesize/nrows") or "0", "<height>", path, None
    )
    return RawImageRecord(path, image_path, (round(width), round(height)), annotations)


def _read_attributes(element: XmlElement) -> dict[str, str]:
    """Return CVAT's <attributes> of an object: child elements in VOC, and `name=value, ...` text in LabelMe XML."""
    if element.get_text("attributes"):
        return dict(ATTRIBUTE_PAIR.findall(element.get_text("attributes")))
    attributes = element.find_elements("attributes/attribute")
    return {attribute.get_text("name"): attribute.get_text("value") for attribute in attributes}


def _parse_children(element: XmlElement, tags: tuple[str, ...], path: Path, line: int) -> list[float]:
    return [parse_float(element.get_text(tag), f"<{tag}>", path, line) for tag in tags]


def _read_shapes(element: XmlElement, name: str, degrees: float, path: Path) -> list[RawAnnotation]:
    """Return the shapes of an <object>: one, unless it has several <bndbox> elements."""
    line = element.line
    boxes = element.find_elements("bndbox") or element.find_elements("segm/box")
    rotated_boxes = element.find_elements("robndbox")
    vertices = [
        coordinate
        for container in (element.find_elements("polygon") or rotated_boxes or boxes)[:1]
        for coordinate in _read_vertices(container, path, line)
    ]
    polygon = create_polygon_annotation(name, vertices, line) if vertices else None
    boxes = [box for box in boxes if polygon is None or box.find("xmin") is not None]
    if not boxes:
        if polygon and element.get_text("type") == "bounding_box":
            return [create_rectangle_annotation(name, polygon.box, degrees, line=line)]
        if polygon:
            return [polygon]
        if not rotated_boxes:
            raise LabelFileError(path, line, f"the object '{name}' has no <bndbox>.")
        *center_box, radians = _parse_children(rotated_boxes[0], ("cx", "cy", "w", "h", "angle"), path, line)
        return [create_rectangle_annotation(name, convert_center_box(*center_box), math.degrees(radians), line=line)]

    for tag in ANGLE_TAGS:
        angle = element.get_text(tag)
        if angle and parse_float(angle, f"<{tag}>", path, line):
            raise LabelFileError(path, line, f"<{tag}> is {angle}, but VOC defines neither its unit nor its pivot.")
    corners = [_parse_children(box, CORNER_TAGS, path, line) for box in boxes]
    if degrees:
        return [create_rectangle_annotation(name, box, degrees, line=line) for box in corners]
    return [RawAnnotation(name, box, line, mask_source=polygon.mask_source if polygon else None) for box in corners]


def _read_vertices(container: XmlElement, path: Path, line: int) -> list[float]:
    """Return x, y, x, y, ... from <pt><x/><y/></pt> children, or from pairs such as <x1/><y1/>."""
    points = container.find_elements("pt")
    if points:
        return [value for point in points for value in _parse_children(point, ("x", "y"), path, line)]
    texts = {child.tag: child.text for child in container}
    x_tags = filter(VERTEX_X_TAG.fullmatch, texts)
    tags = [tag for x_tag in x_tags for tag in (x_tag, f"y{x_tag[1:]}")]
    return [parse_float(texts.get(tag), f"<{tag}>", path, line) for tag in tags]
