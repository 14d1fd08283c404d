"""LabelMe JSON: one file per image, which may embed the image. AnyLabeling and X-AnyLabeling write it too."""

import io
import math
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxwright.data.archives import cache_image_bytes
from boxwright.data.dataset import ProblemType
from boxwright.data.file_index import FileIndex
from boxwright.data.masks import PatchMaskSource
from boxwright.data.parsing import decode_json, read_bytes, read_file_prefix
from boxwright.data.readers.base import (
    GROUP_MERGED,
    UNSUPPORTED_SHAPE,
    DatasetBuilder,
    LabelFileError,
    RawAnnotation,
    RawImageRecord,
    apply_flag_attributes,
)
from boxwright.data.readers.polygons import (
    create_ellipse_annotation,
    create_polygon_annotation,
    group_shapes,
    merge_shapes,
)

RESERVED_LABEL = ProblemType("reserved-label", "shapes labeled __ignore__ or _background_, skipped")

FORMAT_NAME = "LabelMe JSON"
RESERVED_LABELS = ("__ignore__", "_background_")
# The points of a rotated rectangle are its corners after the rotation.
POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")
BOX_TYPES = ("rectangle", "cuboid", "mask")


class Shape(msgspec.Struct):
    label: str | int | None
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None
    difficult: bool | None = None  # X-AnyLabeling
    mask: bytes | None = None  # a PNG of the rectangle between `points`


class Document(msgspec.Struct, rename="camel"):
    shapes: list[Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None
    image_data: msgspec.Raw = msgspec.Raw(b"null")


def find_labelme_files(index: FileIndex) -> list[Path]:
    return [path for path in index.list_label_files(".json") if _is_labelme(read_file_prefix(path))]


def _is_labelme(prefix: bytes) -> bool:
    return prefix.startswith(b"{") and any(key in prefix for key in (b'"shapes"', b'"imagePath"', b'"imageData"'))


def read_labelme(index: FileIndex, paths: list[Path], builder: DatasetBuilder) -> None:
    records = []
    for path in paths:
        with builder.capture_file_errors(path):
            document = decode_json(read_bytes(path), Document, path, FORMAT_NAME)
            image_path = index.find_image_for_label_file(path, document.image_path or "")
            image_path = image_path or _extract_embedded_image(path, document)
            if image_path is None:
                builder.report_missing_image(path, document.image_path or path.stem)
                continue
            size = round(document.image_width or 0), round(document.image_height or 0)
            records.append(RawImageRecord(path, image_path, size, _read_annotations(path, document, builder)))
    builder.splits = index.assign_splits(builder.build_samples(records), ())


def _extract_embedded_image(path: Path, document: Document) -> Path | None:
    content = decode_json(bytes(document.image_data), bytes | None, path, FORMAT_NAME)  # type: ignore[arg-type]
    if not content:
        return None
    suffix = ".png" if content.startswith(b"\x89PNG") else ".jpg"
    return cache_image_bytes(content, path.stem + suffix)


def _read_annotations(path: Path, document: Document, builder: DatasetBuilder) -> list[RawAnnotation]:
    shapes = []
    for position, shape in enumerate(document.shapes, 1):
        name = "" if shape.label is None else str(shape.label).strip()
        annotation = _convert_shape(shape, path)
        if name in RESERVED_LABELS:
            builder.report_problem(RESERVED_LABEL, path, f"Shape {position} is labeled {name}, which is not a class.")
        elif annotation is None:
            builder.report_problem(UNSUPPORTED_SHAPE, path, f"Shape {position} has shape_type '{shape.shape_type}'.")
        else:
            flags = [*(shape.flags or {}).items(), ("difficult", shape.difficult)]
            group_id = None if shape.group_id == "" else shape.group_id
            for labeled in builder.assign_classes(apply_flag_attributes(annotation, flags), [name], path, path.stem):
                shapes.append((labeled, group_id))

    groups = group_shapes(shapes)
    for group in groups:
        # Grouped polygons are LabelMe's notation for an occluded object. Grouped rectangles have other uses too.
        box_count = sum(part.mask_source is None for part in group)
        if box_count > 1:
            message = f"{box_count} rectangles labeled {group[0].name} share a group_id, so they are one object."
            builder.report_problem(GROUP_MERGED, path, message)
    return list(map(merge_shapes, groups))


def _convert_shape(shape: Shape, path: Path) -> RawAnnotation | None:
    """Return the shape's box and mask without a class, or None if it encloses no area."""
    shape_type = (shape.shape_type or "polygon").strip().lower()
    if shape_type == "circle" and len(shape.points) == 2:
        radius = math.dist(*shape.points)
        return create_ellipse_annotation("", shape.points[0], (radius, radius))
    annotation = create_polygon_annotation("", shape.points)
    if shape_type == "mask" and shape.mask:
        left, top, right, bottom = map(round, annotation.box)
        mask_source = PatchMaskSource(left, top, partial(_decode_mask_patch, shape.mask, path))
        # The second point is the last pixel inside the patch.
        return RawAnnotation("", [left, top, right + 1, bottom + 1], mask_source=mask_source)
    if shape_type in BOX_TYPES:
        return annotation._replace(mask_source=None)
    return annotation if shape_type in POLYGON_TYPES else None


def _decode_mask_patch(content: bytes, path: Path) -> NDArray[np.uint8]:
    try:
        with Image.open(io.BytesIO(content), formats=("PNG",)) as image:
            return np.asarray(image.convert("L"))
    except (OSError, Image.DecompressionBombError) as error:
        raise LabelFileError(path, None, f"a shape's 'mask' is not a valid PNG: {error}.") from error
