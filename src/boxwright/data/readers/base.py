"""The records that format readers produce, and the builder that converts them to samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxwright.data.dataset import ObjectClass, Problem, ProblemType, Sample, normalize_class_name
from boxwright.data.image_metadata import (
    BOXES_UPRIGHT,
    boxes_fit_only_transposed,
    infer_label_frame_size,
    is_stored_size,
    try_read_image_header,
)
from boxwright.data.masks import MaskSource, Size, create_mask_source_array
from boxwright.errors import BoxwrightError, format_truncated_list
from boxwright.geometry import area

UNREADABLE_LABEL_FILE = ProblemType("unreadable-label-file", "unreadable label files")
LABEL_WITHOUT_IMAGE = ProblemType("label-without-image", "labels without an image, skipped")
EMPTY_BOX = ProblemType("empty-box", "boxes without area, dropped")
UNSUPPORTED_SHAPE = ProblemType("unsupported-shape", "shapes that enclose no area, skipped")
SHAPE_WITHOUT_CLASS = ProblemType("shape-without-class", "shapes without a class, skipped")
MULTIPLE_CLASSES = ProblemType("multiple-classes", "shapes with several classes, read as one object per class")
GROUP_MERGED = ProblemType("group-merged", "groups of shapes, each read as one object")

DEFAULT_CLASS_NAME = "object"  # for a file in which no shape has a class
MAX_COORDINATE = 1e30  # Larger values would overflow float32.
MAX_NORMALIZED_COORDINATE = 1.01


class LabelFileError(BoxwrightError):
    """An error in one label file, with its line number where the format has lines."""

    def __init__(self, path: Path, line: int | None, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")
        self.line = line


class RawAnnotation(NamedTuple):
    """One object, as its label file states it."""

    name: str  # of its class
    box: Sequence[float]  # xyxy
    line: int = 0  # 0 where the format is not line-based
    crowd: bool = False
    difficult: bool = False
    mask_source: MaskSource | None = None


class RawImageRecord(NamedTuple):
    """The annotations of one image."""

    label_path: Path
    image_path: Path
    size: Size  # as declared; (0, 0) if it is not
    annotations: list[RawAnnotation]
    split: str = ""

    @property
    def boxes(self) -> list[Sequence[float]]:
        return [annotation.box for annotation in self.annotations]


@dataclass
class DatasetBuilder:
    """Collects the classes, splits and problems that a reader finds."""

    classes: tuple[ObjectClass, ...] = ()
    splits: dict[str, Sequence[Sample]] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    split_ids: dict[str, dict[str, int]] = field(default_factory=dict)
    confirmed_images: set[Path] = field(default_factory=set)  # The labeling tool records that someone submitted them.

    @contextmanager
    def capture_file_errors(self, path: Path) -> Iterator[None]:
        """Record an error in one label file as a problem, so that `check` can continue with the others."""
        try:
            yield
        except BoxwrightError as error:
            line = error.line if isinstance(error, LabelFileError) else None
            self.problems.append(Problem(UNREADABLE_LABEL_FILE, path, str(error), line, "error"))

    def report_problem(self, problem_type: ProblemType, path: Path, message: str, line: int | None = None) -> None:
        self.problems.append(Problem(problem_type, path, message, line or None))

    def report_missing_image(self, path: Path, reference: object, line: int | None = None) -> None:
        self.report_problem(LABEL_WITHOUT_IMAGE, path, f"There is no image {reference}.", line)

    def assign_classes(
        self, shape: RawAnnotation, class_names: Sequence[str], path: Path, image_name: str
    ) -> list[RawAnnotation]:
        """Return one copy of `shape` for each class, and report a count of classes other than one."""
        names = list(dict.fromkeys(filter(None, map(str.strip, class_names))))
        if len(names) != 1:
            location = f"The shape of {image_name} at [{', '.join(f'{value:.6g}' for value in shape.box)}]"
            if names:
                self.report_problem(MULTIPLE_CLASSES, path, f"{location} is {' and '.join(names)}.", shape.line)
            else:
                self.report_problem(SHAPE_WITHOUT_CLASS, path, f"{location} has no class.", shape.line)
        return [shape._replace(name=name) for name in names]

    def build_samples(
        self, records: Sequence[RawImageRecord], names: Iterable[str] = (), first_id: int = 1
    ) -> list[Sample]:
        """Convert each record to a sample, and set `classes`: `names` in order, then any others that occur, sorted."""
        used_names = {annotation.name for record in records for annotation in record.annotations}
        raw_names = [*names, *sorted(used_names)]
        class_names = dict.fromkeys(map(normalize_class_name, raw_names))
        labels = {name: label for label, name in enumerate(class_names)}
        self.classes = tuple(ObjectClass(name, first_id + label) for name, label in labels.items())
        labels_by_raw_name = {name: labels[normalize_class_name(name)] for name in raw_names}
        samples = [self._build_sample(record, labels_by_raw_name) for record in records]
        if any(map(has_upright_boxes_in_stored_size, samples)):
            return list(map(self.correct_stored_size, samples))
        return samples

    def _build_sample(self, record: RawImageRecord, labels_by_name: dict[str, int]) -> Sample:
        annotations = record.annotations
        labels = [labels_by_name[annotation.name] for annotation in annotations]
        mask_sources = [annotation.mask_source for annotation in annotations]
        sample = replace(
            Sample.from_boxes(record.image_path, record.size, record.boxes, labels),
            crowd=np.array([annotation.crowd for annotation in annotations], bool),
            difficult=np.array([annotation.difficult for annotation in annotations], bool),
            segmentations=create_mask_source_array(mask_sources) if any(mask_sources) else None,
            label_path=record.label_path,
            line_numbers=np.array([annotation.line for annotation in annotations], np.int32),
        )
        has_area = area(sample.boxes) > 0
        if has_area.all():
            return sample
        for index in np.flatnonzero(~has_area).tolist():
            annotation = annotations[index]
            message = f"The {annotation.name} of {record.image_path.name} at {list(annotation.box)} has no area."
            self.report_problem(EMPTY_BOX, record.label_path, message, annotation.line)
        return sample.filter_objects(has_area)

    def correct_stored_size(self, sample: Sample) -> Sample:
        """For an exporter that writes upright boxes but the stored size: declare the upright size instead.

        This keeps `resolve_image_size` from rotating the boxes, unless they fit only the stored pixels.
        """
        upright_size = sample.size[::-1]
        if not is_stored_size(sample.size, try_read_image_header(sample.path)):
            return sample
        if boxes_fit_only_transposed(sample.boxes, upright_size):
            return sample
        message = "{} is declared as {}×{}, but its boxes refer to the upright {}×{} image.".format(
            sample.path.name, *sample.size, *upright_size
        )
        self.report_problem(BOXES_UPRIGHT, sample.label_path or sample.path, message)
        return replace(sample, size=upright_size)

    def build_splits(self, records: Sequence[RawImageRecord], names: Iterable[str] = ()) -> None:
        """Set `classes` and `splits` from records that each name their split."""
        splits = defaultdict(list)
        label_paths: dict[tuple[str, Path], Path] = {}
        for record, sample in zip(records, self.build_samples(records, names), strict=True):
            key = record.split, record.image_path
            if key in label_paths:
                sources = " and ".join(map(str, dict.fromkeys([label_paths[key], record.label_path])))
                raise BoxwrightError(f"There are two entries for {record.image_path.name} in {sources}. Remove one.")
            label_paths[key] = record.label_path
            splits[record.split].append(sample)
        self.splits = dict(splits)

    def build_splits_from_documents(self, records: Sequence[RawImageRecord], names: Iterable[str] = ()) -> None:
        """Call `build_splits` for a format in which one file covers a whole split."""
        require_one_file_per_split((record.split, record.label_path) for record in records)
        self.build_splits(records, names)


def require_one_file_per_split(split_paths: Iterable[tuple[str, Path]]) -> None:
    """Refuse two label files for one split, which are usually two versions of the same labels."""
    first_paths: dict[str, Path] = {}
    for split, path in split_paths:
        first_path = first_paths.setdefault(split, path)
        if first_path != path:
            raise BoxwrightError(
                f"{format_truncated_list([first_path, path])} are two sets of labels. "
                "Give one as the dataset, or both to merge them."
            )


def has_upright_boxes_in_stored_size(sample: Sample) -> bool:
    """Test for proof that the exporter declares the size before EXIF orientation, but draws boxes after it."""
    if not boxes_fit_only_transposed(sample.boxes, sample.size):
        return False
    return is_stored_size(sample.size, try_read_image_header(sample.path))


def fill_image_size(record: RawImageRecord) -> RawImageRecord:
    """If the record declares no size, read it from the image, in the EXIF frame that the boxes fit."""
    if min(record.size) > 0:
        return record
    header = try_read_image_header(record.image_path)
    return record._replace(size=infer_label_frame_size(record.boxes, header)) if header else record


def has_normalized_boxes(records: Sequence[RawImageRecord]) -> bool:
    """Test whether there are boxes, and all their coordinates are fractions of the image size."""
    boxes = [box for record in records for box in record.boxes]
    return bool(boxes) and all(max(box) <= MAX_NORMALIZED_COORDINATE for box in boxes)


def denormalize_boxes(record: RawImageRecord) -> RawImageRecord:
    """Convert boxes from fractions of the image size to pixels."""
    record = fill_image_size(record)
    if min(record.size) <= 0:
        raise LabelFileError(
            record.label_path, None, f"its boxes are fractions of {record.image_path}, which is missing or unreadable."
        )
    annotations = [
        annotation._replace(box=np.multiply(annotation.box, record.size * 2).tolist())
        for annotation in record.annotations
    ]
    return record._replace(annotations=annotations)


def parse_float(text: str | None, field_name: str, path: Path, line: int | None) -> float:
    """Parse a finite number, whose decimal mark may be a comma."""
    text = text or ""
    try:
        value = float(text.replace(",", "."))
        if abs(value) < MAX_COORDINATE:
            return value
    except ValueError:
        pass
    raise LabelFileError(path, line, f"{field_name} should be a number, not '{text[:40]}'.")


def parse_flag(value: object) -> bool:
    """Parse a boolean as tools and spreadsheets write it. Anything else, such as Open Images' -1, is false."""
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def apply_flag_attributes(annotation: RawAnnotation, attributes: Iterable[tuple[str, object]]) -> RawAnnotation:
    """Set `crowd` and `difficult` from a tool's free-form (name, value) attributes."""
    flags = {name.strip().lower() for name, value in attributes if parse_flag(value)}
    if not flags:
        return annotation
    is_crowd = not flags.isdisjoint(("is_crowd", "iscrowd", "crowd", "ignore"))
    return annotation._replace(crowd=is_crowd, difficult="difficult" in flags)
