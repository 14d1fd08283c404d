"""VGG Image Annotator (VIA) 1 and 2: the project file, the JSON export and the CSV export."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec

from boxwright.data.file_index import FileIndex
from boxwright.data.parsing import decode_json, read_bytes, read_file_prefix, read_text
from boxwright.data.readers.base import (
    DEFAULT_CLASS_NAME,
    UNSUPPORTED_SHAPE,
    DatasetBuilder,
    LabelFileError,
    RawAnnotation,
    RawImageRecord,
    apply_flag_attributes,
    fill_image_size,
)
from boxwright.data.readers.csv_header import iterate_header_candidates, normalize_column_names
from boxwright.data.readers.csv_table import SUFFIXES as TABLE_SUFFIXES
from boxwright.data.readers.csv_table import iterate_csv_rows
from boxwright.data.readers.polygons import (
    create_ellipse_annotation,
    create_polygon_annotation,
    create_rectangle_annotation,
)
from boxwright.errors import format_truncated_list

FORMAT_NAME = "VIA JSON"
CSV_COLUMNS = ("filename", "regionshapeattributes", "regionattributes")
CSV_SHAPE_COLUMN = re.compile(rb"region.shape.attributes", re.IGNORECASE)
# VIA has no class field. Among several region attributes, the first tier with a match names the class.
CLASS_ATTRIBUTE_TIERS = (
    ("class", "classes", "classname", "label", "labels", "category"),
    ("name", "names", "type", "object", "objects", "objectname", "species"),
)
FLAG_ATTRIBUTES = ("difficult", "iscrowd", "crowd", "ignore", "occluded", "truncated")


class Shape(msgspec.Struct):
    """`name` selects which of the other fields are set. All are in pixels."""

    name: str = ""
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    cx: float | None = None
    cy: float | None = None
    r: float | None = None
    rx: float | None = None
    ry: float | None = None
    theta: float | None = None  # radians clockwise
    all_points_x: list[float] = []
    all_points_y: list[float] = []


class Region(msgspec.Struct):
    shape_attributes: Shape
    region_attributes: dict[str, Any] = {}


class ImageEntry(msgspec.Struct):
    filename: str
    regions: list[Region | None] | dict[str, Region] = []  # VIA 1 writes a dictionary.


class AttributeDefinition(msgspec.Struct):
    options: dict[str, Any] = {}  # descriptions by option id


class Project(msgspec.Struct):
    images: dict[str, ImageEntry] | None = msgspec.field(default=None, name="_via_img_metadata")
    attributes: dict[str, dict[str, AttributeDefinition]] = msgspec.field(default={}, name="_via_attributes")


type RegionsByImage = dict[str, list[tuple[Region, int]]]  # (region, line number) by file name


def find_via_files(index: FileIndex) -> list[Path]:
    return list(filter(_is_via, index.list_label_files(".json", *TABLE_SUFFIXES)))


def _is_via(path: Path) -> bool:
    prefix = read_file_prefix(path)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return bool(CSV_SHAPE_COLUMN.search(prefix))
    return prefix.startswith(b"{") and any(
        key in prefix for key in (b'"_via_img_metadata"', b'"shape_attributes"', b'"file_attributes"')
    )


def read_via(index: FileIndex, paths: list[Path], builder: DatasetBuilder) -> None:
    records = []
    for path in paths:
        with builder.capture_file_errors(path):
            records += _read_records(index, path, builder)
    builder.build_splits_from_documents(records)


def _read_records(index: FileIndex, path: Path, builder: DatasetBuilder) -> list[RawImageRecord]:
    definitions: dict[str, AttributeDefinition] = {}
    if path.suffix.lower() in TABLE_SUFFIXES:
        regions_by_image = _read_csv_regions(path)
    else:
        regions_by_image, definitions = _read_json_regions(path)
    attribute = _select_class_attribute(regions_by_image, path)
    options = definitions[attribute].options if attribute in definitions else {}
    split = index.infer_document_split(path)
    image_paths = index.resolve_image_paths(list(regions_by_image), path, split)

    records = []
    for image_path, regions in zip(image_paths, regions_by_image.values(), strict=True):
        annotations = []
        for region, line in regions:
            shape = _convert_shape(region.shape_attributes, path, line)
            if shape is None:
                message = f"A {region.shape_attributes.name} region of {image_path.name} has no box."
                builder.report_problem(UNSUPPORTED_SHAPE, path, message, line)
                continue
            names = _list_selections(region.region_attributes.get(attribute)) if attribute else [DEFAULT_CLASS_NAME]
            # A numeric option id is not a useful class name if the project describes it.
            names = [str(options.get(name) or name) if name.isdigit() else name for name in names]
            shape = apply_flag_attributes(shape, region.region_attributes.items())
            annotations += builder.assign_classes(shape, names, path, image_path.name)
        records.append(fill_image_size(RawImageRecord(path, image_path, (0, 0), annotations, split)))
    return records


def _read_json_regions(path: Path) -> tuple[RegionsByImage, dict[str, AttributeDefinition]]:
    content = read_bytes(path)
    project = decode_json(content, Project, path, FORMAT_NAME)
    entries = project.images
    if entries is None:
        entries = decode_json(content, dict[str, ImageEntry], path, FORMAT_NAME)
    regions_by_image: RegionsByImage = {}
    for entry in entries.values():
        # VIA identifies an image by name and byte count, so these are different images.
        if entry.filename in regions_by_image:
            raise LabelFileError(path, None, f"two of its images are named {entry.filename}. Rename one.")
        regions = entry.regions.values() if isinstance(entry.regions, dict) else entry.regions
        regions_by_image[entry.filename] = [(region, 0) for region in regions if region]
    return regions_by_image, project.attributes.get("region", {})


def _read_csv_regions(path: Path) -> RegionsByImage:
    text = read_text(path)
    header_line, delimiter, column_names = _find_csv_header(text, path)
    regions_by_image: RegionsByImage = {}
    byte_counts: dict[str, str] = {}
    for line, cells in iterate_csv_rows(path, text, header_line, delimiter):
        if normalize_column_names(cells) == column_names:  # Concatenated files repeat their header.
            continue
        row = dict(zip(column_names, cells, strict=False))
        filename, shape_text, attributes_text = (row.get(name, "") for name in CSV_COLUMNS)
        if any(cells[len(column_names) :]):
            raise LabelFileError(path, line, "it has more fields than the header. Quote a file name that has a comma.")
        if not filename or not shape_text:
            raise LabelFileError(path, line, "its filename or region_shape_attributes is empty.")
        byte_count = row.get("filesize", "")
        if byte_counts.setdefault(filename, byte_count) != byte_count:
            raise LabelFileError(path, line, f"{filename} has two values of file_size, so it names two images.")
        location = f"VIA CSV on line {line}"
        shape = decode_json(shape_text.encode(), Shape, path, location)
        attributes = decode_json(attributes_text.encode() or b"{}", dict[str, Any], path, location)
        regions = regions_by_image.setdefault(filename, [])
        if shape.name:
            regions.append((Region(shape, attributes), line))
    return regions_by_image


def _find_csv_header(text: str, path: Path) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and column names."""
    for line, delimiter, column_names in iterate_header_candidates(text):
        if set(CSV_COLUMNS) <= set(column_names):
            return line, delimiter, column_names
    raise LabelFileError(path, None, "it needs the columns filename, region_shape_attributes and region_attributes.")


def _list_selections(value: object) -> list[str]:
    """Return the text of an attribute, or the checked options of a checkbox attribute."""
    if isinstance(value, dict):
        return [option for option, is_checked in value.items() if is_checked]
    text = "" if value is None else str(value).strip()
    return [text] if text else []


def _select_class_attribute(regions_by_image: RegionsByImage, path: Path) -> str:
    """Return the region attribute that holds the class, or an empty string if the regions have no attributes."""
    used_attributes = {
        name
        for regions in regions_by_image.values()
        for region, _ in regions
        for name, value in region.region_attributes.items()
        if _list_selections(value)
    }
    names = sorted(used_attributes)
    normalized_names = {
        name: normalized_name
        for name, normalized_name in zip(names, normalize_column_names(names), strict=True)
        if normalized_name not in FLAG_ATTRIBUTES
    }
    candidates = list(normalized_names)
    for tier in CLASS_ATTRIBUTE_TIERS:
        matches = [name for name in candidates if normalized_names[name] in tier]
        if matches:
            candidates = matches
            break
    if len(candidates) > 1:
        raise LabelFileError(
            path,
            None,
            f"the class could be any of the region attributes {format_truncated_list(candidates, 10)}. "
            "Rename the right one to 'class' in VIA's attribute editor.",
        )
    return candidates[0] if candidates else ""


def _convert_shape(shape: Shape, path: Path, line: int) -> RawAnnotation | None:
    """Return the shape's box and mask without a class, or None if it encloses no area."""

    def require_fields(*names: str) -> list[float]:
        for name in names:
            if getattr(shape, name) is None:
                raise LabelFileError(path, line, f"a {shape.name} region has no '{name}'.")
        return [getattr(shape, name) for name in names]

    match shape.name.strip().lower():
        case "rect":
            x, y, width, height = require_fields("x", "y", "width", "height")
            return create_rectangle_annotation("", (x, y, x + width, y + height), line=line)
        case "circle":
            return create_ellipse_annotation("", require_fields("cx", "cy"), require_fields("r", "r"), line=line)
        case "ellipse":
            degrees = math.degrees(shape.theta or 0)
            return create_ellipse_annotation("", require_fields("cx", "cy"), require_fields("rx", "ry"), degrees, line)
        case "polygon":
            if len(shape.all_points_x) != len(shape.all_points_y):
                raise LabelFileError(path, line, "a polygon's all_points_x and all_points_y differ in length.")
            return create_polygon_annotation("", list(zip(shape.all_points_x, shape.all_points_y, strict=True)), line)
    return None
