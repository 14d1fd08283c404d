"""Create ML JSON: a list of images, whose boxes are given by their center and size.

Create ML and Roboflow write one file per split, and LabelImg one per image.
"""

import re
from pathlib import Path

import msgspec

from boxwright.data.file_index import FileIndex
from boxwright.data.parsing import decode_json, read_bytes, read_file_prefix
from boxwright.data.readers.base import (
    DatasetBuilder,
    LabelFileError,
    RawAnnotation,
    RawImageRecord,
    denormalize_boxes,
    fill_image_size,
    has_normalized_boxes,
)
from boxwright.data.readers.polygons import convert_center_box

IMAGE_KEY = re.compile(rb'"image(?:[fF]ilename)?"\s*:\s*"')
ANNOTATIONS_KEY = re.compile(rb'"annotations?"\s*:\s*\[')


class Coordinates(msgspec.Struct):
    x: float  # of the center
    y: float
    width: float
    height: float


class Annotation(msgspec.Struct):
    coordinates: Coordinates
    label: str | int = ""


class Entry(msgspec.Struct):
    """Apple's documentation has used each of these spellings."""

    image: str = ""
    imagefilename: str = ""
    image_filename: str = msgspec.field(default="", name="imageFilename")
    annotations: list[Annotation] | None = None
    annotation: list[Annotation] | None = None


def find_createml_files(index: FileIndex) -> list[Path]:
    return [path for path in index.list_label_files(".json") if is_createml(read_file_prefix(path))]


def is_createml(prefix: bytes) -> bool:
    """Test the start of a JSON file. Label Studio has the same keys, but its image is inside `data`."""
    if not prefix.startswith(b"[") or b'"data"' in prefix or b'"from_name"' in prefix:
        return False
    return bool(IMAGE_KEY.search(prefix) and ANNOTATIONS_KEY.search(prefix))


def read_createml(index: FileIndex, paths: list[Path], builder: DatasetBuilder) -> None:
    records = []
    for path in paths:
        with builder.capture_file_errors(path):
            entries = decode_json(read_bytes(path), list[Entry], path, "Create ML JSON")
            records += [_read_entry(index, path, entry, builder) for entry in entries]
    convert_record = denormalize_boxes if has_normalized_boxes(records) else fill_image_size
    builder.build_splits(list(map(convert_record, records)))


def _read_entry(index: FileIndex, path: Path, entry: Entry, builder: DatasetBuilder) -> RawImageRecord:
    reference = entry.image or entry.imagefilename or entry.image_filename
    if not reference:
        raise LabelFileError(path, None, "an entry has neither 'image' nor 'imagefilename'.")
    # The name of a per-image file, such as test.json for test.jpg, does not name a split.
    is_per_image_file = Path(reference).stem == path.stem
    split = index.infer_split(path) if is_per_image_file else index.infer_document_split(path)
    annotations = []
    for annotation in entry.annotations or entry.annotation or ():
        box = convert_center_box(*msgspec.structs.astuple(annotation.coordinates))
        annotations += builder.assign_classes(RawAnnotation("", box), [str(annotation.label)], path, reference)
    return RawImageRecord(path, index.resolve_image_path(reference, path, split), (0, 0), annotations, split)
