"""The dataset types that every reader produces."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxwright.errors import BoxwrightError, format_truncated_list
from boxwright.filesystem import escape_surrogates
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS, DecodeOptions
from boxwright.images.decoding import DecodedImage, decode_image

log = logging.getLogger(__name__)

UNSPLIT = "all"  # The name of the only split of a dataset that declares none.
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
PER_OBJECT_FIELDS = ("boxes", "labels", "crowd", "difficult", "coco_rows", "segmentations", "line_numbers")


class ObjectClass(msgspec.Struct, frozen=True):
    """A class name and its category id in the label files."""

    name: str
    id: int


class ProblemType(NamedTuple):
    """A category of dataset problem."""

    code: str  # Stable across releases, for scripts that read `check --json`.
    description: str  # A plural noun phrase that follows a count.


class Problem(NamedTuple):
    """One defect of a dataset, located in a file."""

    problem_type: ProblemType
    file: Path
    message: str
    line: int | None = None
    severity: Literal["warning", "error"] = "warning"

    @property
    def code(self) -> str:
        return self.problem_type.code

    @property
    def description(self) -> str:
        return self.problem_type.description

    @property
    def location(self) -> str:
        return f"{self.file} (line {self.line})" if self.line else str(self.file)


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One image and its N annotated objects."""

    path: Path
    size: tuple[int, int]  # (width, height)
    boxes: NDArray[np.float32]  # (N, 4) xyxy, in pixels of the EXIF-oriented image
    labels: NDArray[np.int64]  # (N,) indices into the dataset's classes
    crowd: NDArray[np.bool_]  # (N,) regions of many objects, ignored in training and evaluation
    difficult: NDArray[np.bool_]  # (N,) trained on, but ignored in evaluation
    # (N, 5) COCO's own x, y, width, height and area. Float32 corners would move an IoU that lies on a threshold.
    coco_rows: NDArray[np.float64] | None = None
    id: int | str | None = None  # COCO's image id
    segmentations: NDArray[np.object_] | None = None  # (N,) a `MaskSource` or None for each object
    label_path: Path | None = None
    line_numbers: NDArray[np.int32] | None = None  # (N,) lines of `label_path`; 0 where the format has none
    imaging: DecodeOptions = DEFAULT_DECODE_OPTIONS
    # Indices of classes that this image's source dataset does not annotate. The image may show such objects, so
    # the loss and the metrics must not treat it as background for them.
    unlabeled_classes: tuple[int, ...] = ()

    @classmethod
    def from_boxes(cls, path: Path, size: tuple[int, int], boxes: ArrayLike = (), labels: ArrayLike = ()) -> Self:
        """Create a sample without crowd or difficult objects from (N, 4) xyxy boxes and (N,) labels."""
        box_array = np.asarray(boxes, np.float32).reshape(-1, 4)
        no_flags = np.zeros(len(box_array), bool)
        return cls(path, size, box_array, np.asarray(labels, np.int64), crowd=no_flags, difficult=no_flags)

    @property
    def is_evaluated(self) -> NDArray[np.bool_]:
        return ~(self.crowd | self.difficult)

    @property
    def segmentation_list(self) -> list[Any]:
        return [None] * len(self.boxes) if self.segmentations is None else list(self.segmentations)

    def filter_objects(self, keep_mask: NDArray[np.bool_]) -> Self:
        """Return the sample with only the objects that the (N,) `keep_mask` selects."""
        columns = {name: getattr(self, name) for name in PER_OBJECT_FIELDS}
        return replace(self, **{name: column[keep_mask] for name, column in columns.items() if column is not None})

    def map_classes(self, index_map: NDArray[np.int64]) -> Self:
        """Renumber class `i` as `index_map[i]`, and remove the objects of classes that map to -1.

        A class into which several are merged is unlabeled only if all of them were.
        """
        labels = index_map[self.labels]
        unlabeled_classes: tuple[int, ...] = ()
        if self.unlabeled_classes:
            labeled_classes = np.delete(index_map, self.unlabeled_classes)
            unlabeled_classes = tuple(np.setdiff1d(index_map[index_map >= 0], labeled_classes).tolist())
        return replace(self, labels=labels, unlabeled_classes=unlabeled_classes).filter_objects(labels >= 0)

    def with_decode_options(self, options: DecodeOptions) -> Self:
        """Return the sample with its image decoded according to `options`."""
        return self if options == self.imaging else replace(self, imaging=options)

    def decode_image(self, long_side: int) -> DecodedImage:
        """Decode the image with a long side of at least `long_side` pixels, or at full size if that is smaller."""
        return decode_image(self.path, long_side, self.imaging)

    def encode_masks(self) -> list[dict[str, Any] | None]:
        """Return each object's mask as COCO RLE, or None for an object without a mask."""
        return [mask_source(self.size) if mask_source else None for mask_source in self.segmentation_list]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples by split name, with their classes."""

    source: Path
    format: str
    classes: tuple[ObjectClass, ...]
    splits: dict[str, Sequence[Sample]]  # Splits may overlap, as `trainval` and `val` do.
    input_paths: tuple[Path, ...] = ()  # Files and directories that no command may write into.
    problems: tuple[Problem, ...] = ()  # Those found while reading.
    split_ids: dict[str, dict[str, int]] = field(default_factory=dict)  # Category ids by split and class name.
    added_sources: tuple[Path, ...] = ()  # The datasets and negative images that were merged into `source`.

    def format_sources(self) -> str:
        """Return the file or directory name of every source, for a model card."""
        return escape_surrogates(", ".join(path.resolve().name for path in (self.source, *self.added_sources)))

    @property
    def names(self) -> list[str]:
        return [category.name for category in self.classes]

    @property
    def samples(self) -> list[Sample]:
        """The samples of all splits, each once."""
        if len(self.splits) == 1:
            return list(*self.splits.values())
        return list({(sample.path, sample.id): sample for split in self.splits.values() for sample in split}.values())

    @property
    def imaging(self) -> DecodeOptions:
        return next((samples[0].imaging for samples in self.splits.values()), DEFAULT_DECODE_OPTIONS)

    def split(self, name: str) -> list[Sample]:
        """Return the samples of one split. `all` selects every sample, unless a split has that name."""
        normalized_name = normalize_split_name(name)
        if normalized_name in self.splits:
            return list(self.splits[normalized_name])
        if normalized_name == UNSPLIT:
            return self.samples
        raise BoxwrightError(f"{self.source} has no split '{name}'. It has: {', '.join(self.splits)}.")

    def get_split_classes(self, split: str) -> list[ObjectClass]:
        """Return the classes with the category ids of `split`'s own label file, and -1 for those that it lacks."""
        category_ids = self.split_ids.get(split)
        if category_ids is None:
            return list(self.classes)
        return [ObjectClass(name, category_ids.get(name, -1)) for name in self.names]

    def map_samples(self, transform: Callable[[Sample], Sample]) -> Dataset:
        """Return the dataset with `transform` applied to each sample of each split."""
        return replace(self, splits={name: list(map(transform, samples)) for name, samples in self.splits.items()})

    def __repr__(self) -> str:
        splits = ", ".join(f"{name}: {len(samples)}" for name, samples in self.splits.items())
        return f"<{self.format} dataset {self.source}, {len(self.classes)} classes, {splits}>"


def normalize_class_name(name: str) -> str:
    """Strip `name` and convert it to NFC, since accented and Korean letters have two Unicode encodings."""
    return unicodedata.normalize("NFC", name.strip())


def normalize_split_name(name: str) -> str:
    """Return the canonical spelling of a split name: `Validation` becomes `val`."""
    return SPLIT_NAMES.get(name.lower(), name.lower())


def map_class_indices(source_names: Sequence[str], target_names: Sequence[str]) -> NDArray[np.int64]:
    """Return the index in `target_names` of each of `source_names`, or -1 where it is absent."""
    index_by_name = {name: index for index, name in enumerate(target_names)}
    return np.array([index_by_name.get(name, -1) for name in source_names], np.int64)


def log_problems(problems: Iterable[Problem]) -> None:
    """Log one warning for each type of problem, with its count and first locations."""
    locations_by_description = defaultdict(list)
    for problem in problems:
        locations_by_description[problem.description].append(problem.location)
    for description, locations in locations_by_description.items():
        log.warning("%d %s: %s", len(locations), description, format_truncated_list(list(dict.fromkeys(locations))))
