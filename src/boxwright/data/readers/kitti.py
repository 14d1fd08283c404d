"""KITTI object labels: one text file per image, with a row per object.

A row is the class, truncation, occlusion, observation angle, the 2-D box in pixels, seven 3-D values, and optionally a
score.
"""

import itertools
import re
from collections import defaultdict
from pathlib import Path

from boxwright.data.dataset import normalize_split_name
from boxwright.data.file_index import UNLISTED, FileIndex
from boxwright.data.parsing import read_file_prefix, read_lines, read_text
from boxwright.data.readers.base import (
    DatasetBuilder,
    LabelFileError,
    RawAnnotation,
    RawImageRecord,
    fill_image_size,
    parse_float,
)
from boxwright.data.readers.voc import CORNER_TAGS, find_split_lists

VALUE_COUNTS = (14, 15)  # after the class, without and with a score
BOX_VALUES = slice(3, 7)
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
CAMERA_LABEL_DIRECTORY = re.compile(r"label_(\d)")
IGNORED_REGION_NAME = "dontcare"
PROBED_FILE_COUNT = 5  # per directory, so that detection does not open every file of a YOLO dataset
NAME_LIST_STEMS = ("classes", "labels", "readme")


def find_kitti_files(index: FileIndex) -> list[Path]:
    """Return the text files of each directory in which one of the first non-empty files has a KITTI row."""
    paths_by_directory = defaultdict(list)
    for path in index.list_label_files(".txt"):
        if path.stem.lower() not in NAME_LIST_STEMS:
            paths_by_directory[path.parent].append(path)
    kitti_paths = []
    for paths in paths_by_directory.values():
        prefixes = itertools.islice(filter(None, map(read_file_prefix, paths)), PROBED_FILE_COUNT)
        if any(_split_row(prefix.splitlines()[0].decode(errors="replace")) for prefix in prefixes):
            kitti_paths += paths
    return kitti_paths


def _split_row(row: str) -> tuple[str, list[str]] | None:
    """Return the class name, which may contain spaces, and the numbers after it; or None if it is not a KITTI row."""
    fields = row.replace('"', "").split()
    value_count = len(list(itertools.takewhile(NUMBER.fullmatch, reversed(fields))))
    name_fields = fields[: len(fields) - value_count]
    # A leading number is a YOLO class index, or the frame of a KITTI tracking row.
    if value_count not in VALUE_COUNTS or not name_fields or NUMBER.fullmatch(name_fields[0]):
        return None
    return " ".join(name_fields), fields[-value_count:]


def read_kitti(index: FileIndex, paths: list[Path], builder: DatasetBuilder) -> None:
    # ImageSets/test.txt numbers the unlabeled testing/ directory, whose file names repeat those of training/.
    listed_splits = {
        stem: split
        for name, list_path in find_split_lists(index)
        if (split := normalize_split_name(name)) in ("train", "val")
        for stem in read_lines(list_path)
    }
    records = []
    for path in paths:
        with builder.capture_file_errors(path):
            camera = CAMERA_LABEL_DIRECTORY.fullmatch(path.parent.name)
            image_path = index.find_image(f"image_{camera[1]}/{path.stem}" if camera else path.stem, path)
            if image_path is None:
                builder.report_missing_image(path, path.stem)
                continue
            split = listed_splits.get(path.stem, UNLISTED) if listed_splits else index.infer_split(image_path)
            records.append(fill_image_size(RawImageRecord(path, image_path, (0, 0), _read_annotations(path), split)))

    class_names = sorted({item.name for record in records for item in record.annotations if not item.crowd})
    builder.build_splits([_expand_ignored_regions(record, class_names) for record in records])


def _read_annotations(path: Path) -> list[RawAnnotation]:
    annotations = []
    value_counts = set()
    for line, row in enumerate(read_text(path).splitlines(), 1):
        if not row.strip() or row.lstrip().startswith("#"):
            continue
        fields = _split_row(row)
        if fields is None:
            raise LabelFileError(path, line, f"expected a class and 14 or 15 numbers, not '{row.strip()[:60]}'.")
        name, values = fields
        value_counts.add(len(values))
        # With a class named "type 2", every later field would be read one position early.
        if len(values) == max(VALUE_COUNTS) and not values[1].lstrip("-").isdigit() and values[0].isdigit():
            raise LabelFileError(path, line, f"'{name} {values[0]}' may be a class name. Replace its spaces by _.")
        box = [parse_float(text, tag, path, line) for text, tag in zip(values[BOX_VALUES], CORNER_TAGS, strict=True)]
        annotations.append(RawAnnotation(name, box, line, crowd=name.lower() == IGNORED_REGION_NAME))
    if len(value_counts) > 1:
        raise LabelFileError(
            path, None, "only some rows have a 15th number, which could be a score or end a class name."
        )
    return annotations


def _expand_ignored_regions(record: RawImageRecord, class_names: list[str]) -> RawImageRecord:
    """Replace each DontCare region, which may hold unlabeled objects of any class, by a crowd of each class."""
    objects = [annotation for annotation in record.annotations if not annotation.crowd]
    regions = [annotation for annotation in record.annotations if annotation.crowd]
    crowds = [region._replace(name=name) for region in regions for name in class_names]
    return record._replace(annotations=objects + crowds)
