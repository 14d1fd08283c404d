"""YOLO labels: one text file per image, with one row per object."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxwright.data.dataset import Problem, ProblemType, normalize_class_name
from boxwright.data.file_index import FileIndex
from boxwright.data.parsing import read_file_prefix
from boxwright.data.readers.base import DatasetBuilder, LabelFileError, RawAnnotation, RawImageRecord
from boxwright.data.readers.label_studio import UPLOAD_PREFIX
from boxwright.data.readers.polygons import create_polygon_annotation
from boxwright.data.readers.yolo_classes import ClassListResolver, is_class_list
from boxwright.data.readers.yolo_config import (
    CONFIG_SUFFIXES,
    YoloConfig,
    list_split_declarations,
    read_configs,
    select_top_level_configs,
)
from boxwright.data.readers.yolo_rows import BOX_VALUE_COUNT, RowLayout, YoloRow, infer_row_layouts, read_rows
from boxwright.errors import BoxwrightError
from boxwright.images.decoding import read_image_header

log = logging.getLogger(__name__)

MISSING_SPLIT_PATH = ProblemType("missing-split-path", "declared split paths that do not exist")
OUTSIDE_DECLARED_DATASET = ProblemType(
    "outside-declared-dataset", "label files outside the directories that the configuration declares, skipped"
)
PREDICTION_ROWS = ProblemType("prediction-rows", "label files with a confidence column, read as ground truth")

MAX_COORDINATE_FRACTION = 1.5  # A box may extend past the image border; larger values are pixels.
MAX_CLASS_COUNT = 100_000
LABEL_DIRECTORY_NAME = re.compile(r"labels|obj_\w+_data", re.IGNORECASE)
BOX_ROW = re.compile(rb"\d+(\s+[\d.]+){4}")


class LabelFile(NamedTuple):
    path: Path
    image_path: Path
    config: YoloConfig
    rows: list[YoloRow]


def restrict_to_declared_directories(index: FileIndex) -> FileIndex:
    """Return an index of the directories that the dataset's configuration declares, or `index` if it has none."""
    if not _may_be_yolo_source(index.source):
        return index
    try:
        configs = select_top_level_configs(index, read_configs(index))
    except BoxwrightError:  # `read_yolo` raises it again, if the dataset turns out to be in YOLO format.
        return index
    scope = [directory for config in configs for directory in config.directories or [config.path.parent]]
    if not any(config.directories for config in configs) or set(scope) == {index.root}:
        return index
    restricted_index = FileIndex(index.source, index.image_directory, scope)
    return restricted_index if find_yolo_files(restricted_index) else index


def _may_be_yolo_source(source: Path) -> bool:
    return source.is_dir() or source.suffix.lower() in CONFIG_SUFFIXES


def find_yolo_files(index: FileIndex) -> list[Path]:
    """Return the text files that are named after an image, are in a label directory, or resemble their neighbors."""
    if not _may_be_yolo_source(index.source):
        return []
    text_files = [path for path in _list_text_files(index) if index.is_in_scope(path)]
    matching_files = {path for path in text_files if index.matcher.has_stem(path.stem)}
    matching_directories = {path.parent for path in matching_files}
    return [
        path
        for path in text_files
        if path in matching_files
        or any(map(LABEL_DIRECTORY_NAME.fullmatch, _get_directory_names(path, index.root)))
        or (path.parent in matching_directories and BOX_ROW.match(read_file_prefix(path)))
    ]


def _list_text_files(index: FileIndex) -> list[Path]:
    return [path for path in index.files if path.suffix.lower() == ".txt" and not is_class_list(path)]


def _get_directory_names(path: Path, root: Path) -> tuple[str, ...]:
    return (path.relative_to(root) if path.is_relative_to(root) else path).parts[:-1]


def read_yolo(index: FileIndex, files: list[Path], builder: DatasetBuilder) -> None:
    """Read YOLO label files into `builder`. Class lists of different directories are merged by name."""
    configs = read_configs(index)
    top_level_configs = select_top_level_configs(index, configs)
    builder.problems += _find_declaration_problems(index, top_level_configs)
    resolve_config = cache(ClassListResolver(index, configs).resolve)

    label_files = []
    for path in files:
        config = resolve_config(path.parent)
        with builder.capture_file_errors(path):
            image_path = index.find_image(path.stem, path) or index.find_image(UPLOAD_PREFIX.sub("", path.stem), path)
            if image_path:
                rows = read_rows(path, len(config.class_names) or MAX_CLASS_COUNT)
                label_files.append(LabelFile(path, image_path, config, rows))
            else:
                builder.report_missing_image(path, path.stem)

    used_configs = {config.path: config for config in map(resolve_config, dict.fromkeys(path.parent for path in files))}
    class_names = [name for config in used_configs.values() for name in config.class_names]
    if label_files and not class_names:
        class_count = 1 + max((row.label for file in label_files for row in file.rows), default=-1)
        class_names = [str(label) for label in range(class_count)]
        log.warning("%s lists no class names, so indices are used. To name them, add a classes.txt.", index.root)
    samples = builder.build_samples(_create_records(label_files, builder), class_names, 0)

    if len(used_configs) > 1:
        unlabeled_classes = {path: _list_unlabeled_classes(config, builder) for path, config in used_configs.items()}
        config_paths = {file.path: file.config.path for file in label_files}
        samples = [
            replace(sample, unlabeled_classes=unlabeled_classes[config_paths[sample.label_path]])
            for sample in samples
            if sample.label_path
        ]
    builder.splits = index.assign_splits(samples, list_split_declarations(index, top_level_configs, set(files)))


def _find_declaration_problems(index: FileIndex, configs: Sequence[YoloConfig]) -> Iterator[Problem]:
    for config in configs:
        for split, reference in config.missing_locations:
            # Exporters list a test split whether or not it exists, and an image directory argument replaces all paths.
            if split != "test" and not index.image_directory:
                yield Problem(MISSING_SPLIT_PATH, config.path, f"'{split}: {reference}' does not exist.")
    if index.source.is_dir():
        for path in _list_text_files(index):
            if not index.is_in_scope(path) and BOX_ROW.match(read_file_prefix(path)):
                yield Problem(OUTSIDE_DECLARED_DATASET, path, f"No split of {configs[0].path} includes it.")


def _list_unlabeled_classes(config: YoloConfig, builder: DatasetBuilder) -> tuple[int, ...]:
    listed_names = set(map(normalize_class_name, config.class_names))
    return tuple(label for label, category in enumerate(builder.classes) if category.name not in listed_names)


def _create_records(label_files: Sequence[LabelFile], builder: DatasetBuilder) -> list[RawImageRecord]:
    rows_by_config: dict[tuple[Path, int | None], list[YoloRow]] = defaultdict(list)
    for file in label_files:
        rows_by_config[file.config.path, file.config.keypoint_value_count] += file.rows
    layouts_by_config = {key: infer_row_layouts(rows, key[1]) for key, rows in rows_by_config.items()}

    records = []
    for file in label_files:
        layouts = layouts_by_config[file.config.path, file.config.keypoint_value_count]
        with builder.capture_file_errors(file.path):
            size = read_image_header(file.image_path).size
            annotations = [_create_annotation(file, row, layouts, size) for row in file.rows]
            records.append(RawImageRecord(file.path, file.image_path, size, annotations))
            if any(layouts[len(row.values)].has_confidence for row in file.rows):
                message = "Its rows end with a confidence, so they are a model's predictions."
                builder.problems.append(Problem(PREDICTION_ROWS, file.path, message))
    return records


def _create_annotation(
    file: LabelFile, row: YoloRow, layouts: Mapping[int, RowLayout], size: tuple[int, int]
) -> RawAnnotation:
    layout = layouts[len(row.values)]
    if layout.error:
        raise LabelFileError(file.path, row.line, layout.error)
    coordinates = row.values[: layout.coordinate_count]
    if not all(abs(value) <= MAX_COORDINATE_FRACTION for value in coordinates):
        raise LabelFileError(
            file.path, row.line, "coordinates must be fractions of the image size (0 to 1), not pixels."
        )

    name = file.config.class_names[row.label] if file.config.class_names else str(row.label)
    if len(coordinates) > BOX_VALUE_COUNT:
        return create_polygon_annotation(name, np.reshape(coordinates, (-1, 2)) * size, row.line)
    center_x, center_y, box_width, box_height = coordinates
    image_width, image_height = size
    box = (
        (center_x - box_width / 2) * image_width,
        (center_y - box_height / 2) * image_height,
        (center_x + box_width / 2) * image_width,
        (center_y + box_height / 2) * image_height,
    )
    return RawAnnotation(name, box, row.line)
