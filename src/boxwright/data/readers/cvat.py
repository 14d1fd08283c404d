"""CVAT XML, both "for images" and "for video"."""

import itertools
import re
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import UNSPLIT, normalize_split_name
from boxwright.data.file_index import FileIndex
from boxwright.data.masks import PatchMaskSource, Size
from boxwright.data.parsing import XmlElement, read_file_prefix, read_xml
from boxwright.data.readers.base import (
    GROUP_MERGED,
    UNSUPPORTED_SHAPE,
    DatasetBuilder,
    LabelFileError,
    RawAnnotation,
    RawImageRecord,
    apply_flag_attributes,
    parse_flag,
    parse_float,
)
from boxwright.data.readers.polygons import (
    create_ellipse_annotation,
    create_polygon_annotation,
    create_rectangle_annotation,
    group_shapes,
    merge_shapes,
)
from boxwright.data.readers.unsupported import identify_unsupported_format
from boxwright.images.files import MAX_PIXELS

ROOT_TAG = re.compile(rb"<annotations[\s>]", re.IGNORECASE)
FRAME_STEM = re.compile(r"frame_(\d+)", re.IGNORECASE)
LABEL_TYPES_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton")
CUBOID_COORDINATES = [axis + corner + face for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]

# A shape, and the element that holds its `label` and `group_id`: the shape itself, or its <track>.
type LabeledShape = tuple[XmlElement, XmlElement]


def find_cvat_files(index: FileIndex) -> list[Path]:
    paths = [path for path in index.list_label_files(".xml") if ROOT_TAG.search(read_file_prefix(path))]
    return [path for path in paths if not identify_unsupported_format(path)]


def read_cvat(index: FileIndex, paths: list[Path], builder: DatasetBuilder) -> None:
    records = []
    class_names = []
    for path in paths:
        with builder.capture_file_errors(path):
            root = read_xml(path)
            if parse_flag(root.get_text("meta//flipped")):
                raise LabelFileError(path, None, "<flipped> is true, so its boxes are for images rotated by 180°.")
            class_names += _read_class_names(root)
            if root.find_elements("track"):
                records += _read_video_frames(index, path, root, builder)
            else:
                records += [_read_image(index, path, image, builder) for image in root.find_elements("image")]
    builder.build_splits_from_documents(records, class_names)


def _read_class_names(root: XmlElement) -> list[str]:
    """Return the declared labels, except those for whole-image tags, points, lines and skeletons.

    A label that is also used on a shape with an area is still added by `DatasetBuilder.build_samples`.
    """
    shapes = root.find_elements("image/*")
    tag_names = {shape.get("label") for shape in shapes if shape.tag == "tag"}
    tag_names -= {shape.get("label") for shape in shapes if shape.tag != "tag"}
    labels = root.find_elements("meta//labels/label")
    names = [label.get_text("name") for label in labels if label.get_text("type") not in LABEL_TYPES_WITHOUT_AREA]
    return [name for name in names if name and name not in tag_names]


def _select_split(index: FileIndex, path: Path, element: XmlElement) -> str:
    subset = normalize_split_name(element.get("subset", "").strip())
    return index.infer_document_split(path) if subset in ("", "default", UNSPLIT) else subset


def _parse_size(width: str | None, height: str | None, path: Path, line: int | None) -> Size:
    return round(parse_float(width or "0", "width", path, line)), round(
        parse_float(height or "0", "height", path, line)
    )


def _read_image(index: FileIndex, path: Path, image: XmlElement, builder: DatasetBuilder) -> RawImageRecord:
    split = _select_split(index, path, image)
    size = _parse_size(image.get("width"), image.get("height"), path, image.line)
    image_path = index.resolve_image_path(image.get("name", ""), path, split)
    shapes = [(shape, shape) for shape in image.find_elements("*") if shape.tag != "tag"]
    return RawImageRecord(path, image_path, size, _read_annotations(shapes, path, image_path, builder), split)


def _read_video_frames(index: FileIndex, path: Path, root: XmlElement, builder: DatasetBuilder) -> list[RawImageRecord]:
    """Return a record for each extracted frame of the annotated range. CVAT exports tracks already interpolated."""
    tracks = root.find_elements("track")
    split = _select_split(index, path, tracks[0])
    frame_paths = _find_frames(index, path, root, split)
    if not frame_paths or root.find_elements("image") or len(root.find_elements("meta//tasks/task")) > 1:
        raise LabelFileError(
            path,
            tracks[0].line,
            "its video tracks can be read only for one task, with frames named like frame_000000.png. "
            "Export it with 'Save images', or as 'CVAT for images'.",
        )
    next_frames = dict(itertools.pairwise(sorted(frame_paths)))
    shapes_by_frame: dict[int, list[LabeledShape]] = {frame: [] for frame in sorted(frame_paths)}
    missing_frames = set()
    for track in tracks:
        shapes = {_parse_frame(shape, path): shape for shape in track.find_elements("*[@frame]")}
        for frame, following_frame in itertools.pairwise([*sorted(shapes), -1]):
            shape = shapes[frame]
            if parse_flag(shape.get("outside")):
                continue
            if frame not in frame_paths:
                missing_frames.add(frame)
            elif next_frames.get(frame, following_frame) < following_frame:
                raise LabelFileError(
                    path, shape.line, f"its track has no shape for frame {next_frames[frame]}. Export it from CVAT."
                )
            else:
                shapes_by_frame[frame].append((shape, track))
    for frame in sorted(missing_frames):
        builder.report_missing_image(path, f"frame_{frame:06d}")

    size = _parse_size(
        root.get_text("meta//original_size/width"), root.get_text("meta//original_size/height"), path, None
    )
    records = []
    for frame, frame_shapes in shapes_by_frame.items():
        annotations = _read_annotations(frame_shapes, path, frame_paths[frame], builder)
        records.append(RawImageRecord(path, frame_paths[frame], size, annotations, split))
    return records


def _parse_frame(shape: XmlElement, path: Path) -> int:
    return round(parse_float(shape.get("frame"), "frame", path, shape.line))


def _find_frames(index: FileIndex, path: Path, root: XmlElement, split: str) -> dict[int, Path]:
    """Map frame numbers to the images below the label file's directory, or else to any that the index matches."""
    first_frame = parse_float(root.get_text("meta//start_frame") or "0", "<start_frame>", path, None)
    last_frame = parse_float(root.get_text("meta//stop_frame") or "1e18", "<stop_frame>", path, None)
    images = [image for image in index.images if FRAME_STEM.fullmatch(image.stem)]
    images = [image for image in images if image.is_relative_to(path.parent)] or images
    frame_paths = {}
    for stem in {image.stem for image in images}:
        frame = int(stem.partition("_")[2])
        image_path = index.find_image(stem, path, split)
        if image_path and first_frame <= frame <= last_frame:
            frame_paths[frame] = image_path
    return frame_paths


def _read_annotations(
    shapes: list[LabeledShape], path: Path, image_path: Path, builder: DatasetBuilder
) -> list[RawAnnotation]:
    parts = []
    for shape, owner in shapes:
        if parse_flag(shape.get("outside")):
            continue
        annotation = _convert_shape(shape, path)
        if annotation is None:
            builder.report_problem(UNSUPPORTED_SHAPE, path, f"A <{shape.tag}> has no box.", shape.line)
            continue
        attributes = [(element.get("name", ""), element.text) for element in shape.find_elements("attribute")]
        annotation = apply_flag_attributes(annotation, attributes)
        group_id = None if owner.get("group_id", "0") in ("0", "") else owner.get("group_id")
        for labeled in builder.assign_classes(annotation, [owner.get("label", "")], path, image_path.name):
            parts.append((labeled, group_id))

    # CVAT's own COCO export also merges a group. Groups have other uses, so each merge is reported.
    groups = group_shapes(parts)
    for group in groups:
        if len(group) > 1:
            message = f"{len(group)} shapes labeled {group[0].name} in {image_path.name} share a group_id."
            builder.report_problem(GROUP_MERGED, path, message, group[0].line)
    return list(map(merge_shapes, groups))


def _convert_shape(shape: XmlElement, path: Path) -> RawAnnotation | None:
    """Return the shape's box and mask without a class, or None if it encloses no area."""
    line = shape.line

    def parse_attributes(*names: str) -> list[float]:
        return [parse_float(shape.get(name), name, path, line) for name in names]

    degrees = parse_float(shape.get("rotation") or "0", "rotation", path, line)
    match shape.tag:
        case "box":
            return create_rectangle_annotation("", parse_attributes("xtl", "ytl", "xbr", "ybr"), degrees, line=line)
        case "ellipse":
            center = parse_attributes("cx", "cy")
            return create_ellipse_annotation("", center, parse_attributes("rx", "ry"), degrees, line)
        case "polygon":
            texts = re.split("[,;]", shape.get("points", "").strip("; "))
            if len(texts) % 2:
                raise LabelFileError(path, line, "a polygon's points should be x,y;x,y;...")
            return create_polygon_annotation("", [parse_float(text, "points", path, line) for text in texts], line)
        case "cuboid":
            return create_polygon_annotation("", parse_attributes(*CUBOID_COORDINATES), line)._replace(mask_source=None)
        case "mask":
            left, top, width, height = map(round, parse_attributes("left", "top", "width", "height"))
            decode_patch = partial(_decode_mask_patch, shape.get("rle", ""), (width, height), path, line)
            mask_source = PatchMaskSource(left, top, decode_patch) if shape.get("rle") else None
            return RawAnnotation("", (left, top, left + width, top + height), line, mask_source=mask_source)
    return None


def _decode_mask_patch(rle: str, size: Size, path: Path, line: int) -> NDArray[np.bool_]:
    """Decode run lengths that alternate between background and foreground, in row-major order."""
    width, height = size
    run_lengths = [round(parse_float(text, "rle", path, line)) for text in rle.split(",")]
    if min(run_lengths) < 0 or sum(run_lengths) != width * height or width * height > MAX_PIXELS:
        raise LabelFileError(path, line, f"the mask's rle does not describe a {width}×{height} part of its image.")
    is_foreground = np.arange(len(run_lengths)) % 2 == 1
    return np.repeat(is_foreground, run_lengths).reshape(height, width)
