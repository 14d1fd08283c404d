"""Decoding the `annotations` of a COCO file into columns, including the fields that labeling tools add."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import ProblemType
from boxwright.data.masks import CocoMaskSource, MaskSource, PolygonMaskSource, RleSegmentation, compute_mask_box
from boxwright.data.parsing import JSON_ERRORS, IdLookup, decode_json, join_json_chunks, stack_boxes
from boxwright.data.readers.base import (
    DatasetBuilder,
    LabelFileError,
    RawAnnotation,
    apply_flag_attributes,
    parse_flag,
)
from boxwright.data.readers.polygons import create_polygon_annotation, create_rectangle_annotation

IGNORED_ANNOTATION = ProblemType("ignored-annotation", "COCO files with annotations marked 'ignore', read as crowds")
MASK_NOT_CROWD = ProblemType("mask-not-crowd", "COCO files in which CVAT marked masks as crowds, read as objects")

FORMAT_NAME = "COCO JSON"
XYXY_MODE = 0  # values of detectron2's `bbox_mode`
XYWH_MODE = 1

type ZeroAngle = Annotated[float, msgspec.Meta(ge=0, le=0)]


class PlainAttributes(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """The attributes that CVAT gives every shape."""

    occluded: bool = False
    rotation: ZeroAngle = 0
    track_id: int = 0
    keyframe: bool = False


class PlainAnnotation(msgspec.Struct, gc=False):
    """An annotation whose standard fields say everything, which can be decoded with no Python code per row."""

    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    area: float = 0
    iscrowd: int | bool | None = 0
    # Any other value of these fails validation, and the chunk is decoded again as `ExtendedAnnotation`.
    ignore: Literal[0] | None = None
    attributes: PlainAttributes | None = None
    bbox_mode: Literal[1] | None = None
    rotation: ZeroAngle | None = None
    angle: ZeroAngle | None = None


class ExtendedAnnotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: Sequence[float] | None = None
    area: float | None = None
    iscrowd: int | bool | None = 0
    ignore: int | bool | None = None
    attributes: Any = None  # CVAT and Datumaro write a dictionary.
    bbox_mode: int | None = None
    rotation: float | None = None
    angle: float | None = None


@dataclass
class AnnotationColumns:
    """One row per annotation, in file order."""

    image_indices: NDArray[np.int64]
    labels: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    coco_rows: NDArray[np.float64]  # (N, 5): x, y, width, height, area
    mask_overrides: dict[int, MaskSource]  # by row, where the mask is not the `segmentation` as written

    def scale_row(self, row: int, scale: NDArray[np.float64], polygons: list[list[float]]) -> None:
        """Multiply a row's box, area and `polygons` by the (x, y) factors `scale`."""
        self.coco_rows[row] *= (*scale, *scale, scale.prod())
        if polygons:
            scaled_polygons = [(np.resize(scale, len(points)) * points).tolist() for points in polygons]
            self.mask_overrides[row] = PolygonMaskSource(scaled_polygons)


def decode_annotations(
    path: Path, rows: Sequence[msgspec.Raw], image_lookup: IdLookup, label_lookup: IdLookup, builder: DatasetBuilder
) -> AnnotationColumns:
    """Decode `rows` chunk by chunk. An annotation with neither a box nor a segmentation gets an empty box."""
    row_count = len(rows)
    columns = AnnotationColumns(
        image_indices=np.empty(row_count, np.int64),
        labels=np.empty(row_count, np.int64),
        crowd=np.empty(row_count, bool),
        difficult=np.zeros(row_count, bool),
        coco_rows=np.empty((row_count, 5)),
        mask_overrides={},
    )
    normalizer = _AnnotationNormalizer(path, rows, columns)
    for start, content in join_json_chunks(rows):
        chunk: Sequence[PlainAnnotation | ExtendedAnnotation] | None = _decode_plain_chunk(content)
        if chunk is None:
            chunk = decode_json(content, list[ExtendedAnnotation], path, f"{FORMAT_NAME} from annotation {start} on")
            for row, annotation in enumerate(chunk, start):
                normalizer.normalize_annotation(annotation, row)
        span = slice(start, start + len(chunk))
        columns.image_indices[span] = image_lookup.map_field(chunk, "image_id")
        columns.labels[span] = label_lookup.map_field(chunk, "category_id")
        columns.crowd[span] = np.fromiter(map(attrgetter("iscrowd"), chunk), bool, len(chunk))
        columns.coco_rows[span, :4] = stack_boxes(chunk, "bbox")
        columns.coco_rows[span, 4] = np.fromiter(map(attrgetter("area"), chunk), np.float64, len(chunk))

    if normalizer.ignored_count:
        message = f"{normalizer.ignored_count} annotations have 'ignore' set, and are neither trained on nor evaluated."
        builder.report_problem(IGNORED_ANNOTATION, path, message)
    if normalizer.cvat_mask_count:
        message = (
            f"CVAT sets 'iscrowd' on every mask, so these {normalizer.cvat_mask_count} are read as single objects."
        )
        builder.report_problem(MASK_NOT_CROWD, path, message)
    return columns


def _decode_plain_chunk(content: bytes) -> list[PlainAnnotation] | None:
    """Return None if any annotation of the JSON array needs `_AnnotationNormalizer`."""
    try:
        chunk = msgspec.json.decode(content, type=list[PlainAnnotation], strict=False)
    except JSON_ERRORS:
        return None
    has_cvat_crowd = any(map(attrgetter("attributes"), filter(attrgetter("iscrowd"), chunk)))
    return None if has_cvat_crowd else chunk


@dataclass
class _AnnotationNormalizer:
    """Rewrites the `bbox` and `iscrowd` of extended annotations to what their other fields imply."""

    path: Path
    rows: Sequence[msgspec.Raw]
    columns: AnnotationColumns
    ignored_count: int = 0
    cvat_mask_count: int = 0

    def normalize_annotation(self, annotation: ExtendedAnnotation, row: int) -> None:
        attributes = annotation.attributes if isinstance(annotation.attributes, dict) else {}
        annotation.area = annotation.area or 0
        annotation.bbox = self._resolve_box(annotation, attributes.get("rotation"), row)
        # CVAT gives every shape `occluded`, and exports a brush mask as RLE, which COCO reserves for crowds.
        if annotation.iscrowd and "occluded" in attributes:
            self._clear_crowd_flag_of_mask(annotation, row)
        if parse_flag(annotation.ignore) and not annotation.iscrowd:
            annotation.iscrowd = True
            self.ignored_count += 1
        if any(attributes.values()):
            flags = apply_flag_attributes(RawAnnotation("", ()), attributes.items())
            annotation.iscrowd = annotation.iscrowd or flags.crowd
            self.columns.difficult[row] = flags.difficult

    def _clear_crowd_flag_of_mask(self, annotation: ExtendedAnnotation, row: int) -> None:
        if isinstance(CocoMaskSource(self.path, self.rows[row]).decode_segmentation(), RleSegmentation):
            annotation.iscrowd = False
            self.cvat_mask_count += 1

    def _resolve_box(self, annotation: ExtendedAnnotation, cvat_rotation: object, row: int) -> Sequence[float]:
        """Return the axis-aligned xywh box."""
        box = annotation.bbox or ()
        is_rotated = bool(cvat_rotation or annotation.rotation or annotation.angle)
        if len(box) != 4 or is_rotated:
            # A segmentation is always in image coordinates, whatever the rotation of the box.
            segmentation_box = self._compute_segmentation_box(row)
            if segmentation_box or not box:
                return segmentation_box or (0, 0, 0, 0)
        if len(box) != 4:
            raise self._create_error(row, f"'bbox' {list(box)}, not [x, y, width, height]")
        if annotation.rotation or annotation.angle:
            angle = annotation.rotation or annotation.angle
            raise self._create_error(row, f"a rotation of {angle}, but COCO defines neither its unit nor its pivot")
        if annotation.bbox_mode == XYXY_MODE:
            box = _convert_to_xywh(box)
        elif annotation.bbox_mode not in (None, XYWH_MODE):
            raise self._create_error(row, f"'bbox_mode' {annotation.bbox_mode}; only 0 (xyxy) and 1 (xywh) are read")
        return self._rotate_box(box, cvat_rotation, row) if cvat_rotation else box

    def _rotate_box(self, box: Sequence[float], rotation: object, row: int) -> Sequence[float]:
        """Apply CVAT's rotation: degrees clockwise about the center."""
        try:
            degrees = msgspec.convert(rotation, float, strict=False)
        except msgspec.ValidationError as error:
            raise self._create_error(row, f"the attribute 'rotation' {rotation!r}, which is not a number") from error
        x, y, width, height = box
        shape = create_rectangle_annotation("", (x, y, x + width, y + height), degrees)
        if shape.mask_source:
            self.columns.mask_overrides[row] = shape.mask_source
        return np.round(_convert_to_xywh(shape.box), 6).tolist()

    def _compute_segmentation_box(self, row: int) -> Sequence[float] | None:
        mask_source = CocoMaskSource(self.path, self.rows[row])
        segmentation = mask_source.decode_segmentation()
        if isinstance(segmentation, RleSegmentation):
            rle = mask_source(segmentation.size[::-1])
            return compute_mask_box(rle) if rle else None
        coordinates = [value for points in segmentation or () for value in points]
        if len(coordinates) % 2:
            raise self._create_error(row, f"a polygon of {len(coordinates)} numbers, which are not x, y pairs")
        return _convert_to_xywh(create_polygon_annotation("", coordinates).box) if coordinates else None

    def _create_error(self, row: int, cause: str) -> LabelFileError:
        return LabelFileError(self.path, None, f"annotations[{row}] has {cause}.")


def _convert_to_xywh(box: Sequence[float]) -> list[float]:
    x1, y1, x2, y2 = box
    return [x1, y1, x2 - x1, y2 - y1]
