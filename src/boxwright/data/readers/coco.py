"""COCO JSON."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import ObjectClass, ProblemType, Sample, normalize_class_name
from boxwright.data.file_index import FileIndex
from boxwright.data.image_metadata import fits_only_transposed, is_stored_size, try_read_image_header
from boxwright.data.masks import CocoMaskSource, MaskSource, Size, create_mask_source_array
from boxwright.data.parsing import PREFIX_BYTES, IdLookup, decode_json, read_bytes, read_file_prefix
from boxwright.data.readers.base import (
    EMPTY_BOX,
    MAX_COORDINATE,
    MAX_NORMALIZED_COORDINATE,
    DatasetBuilder,
    LabelFileError,
    has_upright_boxes_in_stored_size,
    require_one_file_per_split,
)
from boxwright.data.readers.coco_annotations import FORMAT_NAME, decode_annotations
from boxwright.data.readers.unsupported import identify_unsupported_format
from boxwright.errors import BoxwrightError, format_truncated_list
from boxwright.geometry import convert

FEDERATED_LABELS = ProblemType(
    "federated-labels", "LVIS files, in which objects of classes that were not checked are read as background"
)


class ImageEntry(msgspec.Struct, gc=False):
    id: int | str
    file_name: str | None = None
    width: float | None = None
    height: float | None = None
    coco_url: msgspec.Raw = msgspec.Raw(b"null")  # LVIS has no `file_name`.
    neg_category_ids: msgspec.Raw = msgspec.Raw()  # LVIS
    unlabeled_category_ids: tuple[int, ...] = ()  # written by `convert` for merged datasets

    @property
    def size(self) -> Size:
        return round(self.width or 0), round(self.height or 0)

    @property
    def reference(self) -> str:
        return self.file_name or str(msgspec.json.decode(self.coco_url) or self.id).rpartition("/")[2]


class Document(msgspec.Struct):
    images: list[ImageEntry]
    categories: list[ObjectClass]
    annotations: list[msgspec.Raw] | None = None
    info: Any = None


def find_coco_files(index: FileIndex) -> list[Path]:
    paths = list(filter(_is_coco, index.list_label_files(".json")))
    # The official download keeps captions and keypoints beside the instances.
    return [path for path in paths if path.name.lower().startswith("instances")] or paths


def _is_coco(path: Path) -> bool:
    prefix = read_file_prefix(path)
    if not prefix.startswith(b"{"):
        return False
    if b'"images"' in prefix and b'"file_name"' in prefix:
        return True
    keys = [b'"annotations"', b'"file_name"', b'"coco_url"']
    # The prefix of a large file may hold nothing but categories. So does the whole notes.json of Label Studio.
    if b'"images"' in prefix or (path.stat().st_size > PREFIX_BYTES and path.name != "notes.json"):
        keys.append(b'"categories"')
    return any(key in prefix for key in keys) and not identify_unsupported_format(path)


def read_coco(index: FileIndex, paths: list[Path], builder: DatasetBuilder) -> None:
    require_one_file_per_split((index.infer_document_split(path), path) for path in paths)
    # Splits may number their categories differently, so they are matched by name. A class keeps its first id.
    classes: dict[str, ObjectClass] = {}
    for path in paths:
        with builder.capture_file_errors(path):
            content = read_bytes(path)
            document = decode_json(content, Document, path, FORMAT_NAME)
            names_by_id = _read_category_names(document, path)
            for category_id, name in names_by_id.items():
                classes.setdefault(name, ObjectClass(name, category_id))
            labels = {name: label for label, name in enumerate(classes)}
            label_lookup = IdLookup((category_id, labels[name]) for category_id, name in names_by_id.items())
            has_segmentations = b"segmentation" in content
            split = index.infer_document_split(path)
            builder.split_ids[split] = {name: category_id for category_id, name in names_by_id.items()}
            builder.splits[split] = CocoSamples(index, path, document, label_lookup, has_segmentations, builder)
            if document.images and len(document.images[0].neg_category_ids):
                message = "Its 'neg_category_ids' and 'not_exhaustive_category_ids' are not applied."
                builder.report_problem(FEDERATED_LABELS, path, message)
    builder.classes = tuple(classes.values())


def _read_category_names(document: Document, path: Path) -> dict[int, str]:
    names_by_id: dict[int, str] = {}
    for category in sorted(document.categories, key=attrgetter("id")):
        name = normalize_class_name(category.name) or str(category.id)
        first_name = names_by_id.setdefault(category.id, name)
        if first_name != name:
            raise BoxwrightError(
                f"{path} gives one id to several categories: {category.id} is {first_name} and {name}. Renumber them."
            )
    return names_by_id


def get_image_paths(samples: Sequence[Sample]) -> list[Path]:
    """Return the image paths, without creating the samples of a `CocoSamples`."""
    return samples.paths if isinstance(samples, CocoSamples) else [sample.path for sample in samples]


class _SortedColumns(NamedTuple):
    """The annotations sorted by image. Those of image i are at `starts[i]:starts[i + 1]`."""

    starts: list[int]
    file_rows: NDArray[np.int64]
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    coco_rows: NDArray[np.float64]


class CocoSamples(Sequence[Sample]):
    """The samples of one file. There may be millions of boxes, so a sample is created when it is first accessed."""

    def __init__(
        self,
        index: FileIndex,
        path: Path,
        document: Document,
        label_lookup: IdLookup,
        has_segmentations: bool,
        builder: DatasetBuilder,
    ) -> None:
        self._index = index
        self._path = path
        self._images = document.images
        self._label_lookup = label_lookup
        self._samples: list[Sample | None] = [None] * len(self._images)

        image_lookup = IdLookup(zip(map(attrgetter("id"), self._images), itertools.count()))
        if len(image_lookup) < len(self._images):
            raise BoxwrightError(f"{path} gives one id to several images, so their boxes cannot be told apart.")
        rows = document.annotations or []
        self._columns = decode_annotations(path, rows, image_lookup, label_lookup, builder)
        self._segmentation_rows = rows if has_segmentations or self._columns.mask_overrides else []
        self._validate_columns(image_lookup)

        is_label_studio = isinstance(document.info, dict) and document.info.get("contributor") == "Label Studio"
        if self._has_normalized_boxes():
            self._denormalize_boxes()
        elif is_label_studio:
            self._rescale_label_studio_polygons()
        self._drop_empty_boxes(builder)
        if is_label_studio or (index.images and self._has_upright_boxes_in_stored_size()):
            self._samples = list(map(builder.correct_stored_size, self))

    def _validate_columns(self, image_lookup: IdLookup) -> None:
        if self._label_lookup.unknown_ids:
            unknown_ids = format_truncated_list(self._label_lookup.unknown_ids)
            raise BoxwrightError(f"{self._path} uses category ids that its 'categories' lack: {unknown_ids}.")
        if image_lookup.unknown_ids:
            unknown_ids = format_truncated_list(image_lookup.unknown_ids)
            raise BoxwrightError(f"{self._path} has boxes on image ids that its 'images' lack: {unknown_ids}.")
        coco_rows = self._columns.coco_rows
        if not -MAX_COORDINATE < coco_rows.min(initial=0) <= coco_rows.max(initial=0) < MAX_COORDINATE:
            raise BoxwrightError(f"{self._path} has a 'bbox' that is not four finite numbers.")

    def _has_normalized_boxes(self) -> bool:
        """Test whether all boxes are fractions of the image size, as Azure Machine Learning exports them."""
        boxes = self._columns.coco_rows[:, :4]
        if not len(boxes) or boxes[0].max() > MAX_NORMALIZED_COORDINATE:
            return False
        return bool(boxes.max() <= MAX_NORMALIZED_COORDINATE and (boxes % 1).any())

    def _denormalize_boxes(self) -> None:
        self._columns.coco_rows[:, 4] = 0  # The unit of `area` is unknown, so it is recomputed.
        for row, image_index in enumerate(self._columns.image_indices.tolist()):
            image = self._images[image_index]
            if min(image.size) <= 0:
                raise LabelFileError(self._path, None, f"its boxes are fractions, but image {image.id} has no size.")
            self._columns.scale_row(row, np.array(image.size, np.float64), self._read_polygons(row))

    def _rescale_label_studio_polygons(self) -> None:
        """Label Studio scales the percentages of a rectangle by the upright size, but a polygon's by the stored one."""
        declares_stored_size = [
            is_stored_size(image.size, try_read_image_header(path))
            for image, path in zip(self._images, self.paths, strict=True)
        ]
        for row, image_index in enumerate(self._columns.image_indices.tolist()):
            polygons = self._read_polygons(row) if declares_stored_size[image_index] else []
            if polygons:
                width, height = self._images[image_index].size
                self._columns.scale_row(row, np.array([height / width, width / height]), polygons)

    def _read_polygons(self, row: int) -> list[list[float]]:
        return CocoMaskSource(self._path, self._segmentation_rows[row]).points if self._segmentation_rows else []

    def _drop_empty_boxes(self, builder: DatasetBuilder) -> None:
        """Assign boxes without area to an index past the last image, and compute the missing areas of the others."""
        image_indices = self._columns.image_indices
        coco_rows = self._columns.coco_rows
        widths, heights, areas = coco_rows[:, 2:].T
        np.multiply(widths, heights, out=areas, where=areas == 0)
        is_empty = (widths <= 0) | (heights <= 0)
        for row in np.flatnonzero(is_empty).tolist():
            message = (
                f"The bbox {coco_rows[row, :4].tolist()} of image {self._images[image_indices[row]].id} has no area."
            )
            builder.report_problem(EMPTY_BOX, self._path, message)
        image_indices[is_empty] = len(self._images)

    def _has_upright_boxes_in_stored_size(self) -> bool:
        """Apply `has_upright_boxes_in_stored_size` to only the images with a box outside their declared size."""
        sizes = np.zeros((len(self._images) + 1, 2))
        sizes[:-1, 0] = [image.width or 0 for image in self._images]
        sizes[:-1, 1] = [image.height or 0 for image in self._images]
        image_indices = self._columns.image_indices
        coco_rows = self._columns.coco_rows
        is_outside = coco_rows[:, 0] + coco_rows[:, 2] > sizes[:, 0][image_indices]
        is_outside |= coco_rows[:, 1] + coco_rows[:, 3] > sizes[:, 1][image_indices]
        image_indices = image_indices[is_outside]
        far_corners = coco_rows[is_outside, :2] + coco_rows[is_outside, 2:4]
        candidates = set(image_indices[fits_only_transposed(far_corners, sizes[image_indices])].tolist())
        return any(has_upright_boxes_in_stored_size(self[image_index]) for image_index in candidates)

    @cached_property
    def _sorted_columns(self) -> _SortedColumns:
        columns = self._columns
        order = np.argsort(columns.image_indices, kind="stable")
        coco_rows = columns.coco_rows[order]
        return _SortedColumns(
            starts=np.bincount(columns.image_indices + 1, minlength=len(self._images) + 1).cumsum().tolist(),
            file_rows=order,
            boxes=convert(coco_rows[:, :4], "xywh", "xyxy").astype(np.float32),
            labels=columns.labels[order],
            crowd=columns.crowd[order],
            difficult=columns.difficult[order],
            coco_rows=coco_rows,
        )

    @cached_property
    def paths(self) -> list[Path]:
        references = [image.reference for image in self._images]
        return self._index.resolve_image_paths(references, self._path, self._index.infer_document_split(self._path))

    def __len__(self) -> int:
        return len(self._images)

    def __iter__(self) -> Iterator[Sample]:
        return map(self._get_sample, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...
    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        selection = range(len(self))[index]
        return self._get_sample(selection) if isinstance(selection, int) else list(map(self._get_sample, selection))

    def _get_sample(self, image_index: int) -> Sample:
        sample = self._samples[image_index] or self._create_sample(image_index)
        self._samples[image_index] = sample
        return sample

    def _create_sample(self, image_index: int) -> Sample:
        image = self._images[image_index]
        columns = self._sorted_columns
        span = slice(columns.starts[image_index], columns.starts[image_index + 1])
        segmentations = None
        if self._segmentation_rows:
            segmentations = create_mask_source_array(self._create_mask_sources(columns.file_rows[span].tolist()))
        unlabeled_classes: tuple[int, ...] = ()
        if image.unlabeled_category_ids:
            labels = (self._label_lookup[category_id] for category_id in image.unlabeled_category_ids)
            unlabeled_classes = tuple(label for label in labels if label >= 0)
        return Sample(
            self.paths[image_index],
            image.size,
            columns.boxes[span],
            columns.labels[span],
            columns.crowd[span],
            columns.difficult[span],
            coco_rows=columns.coco_rows[span],
            id=image.id,
            segmentations=segmentations,
            label_path=self._path,
            unlabeled_classes=unlabeled_classes,
        )

    def _create_mask_sources(self, rows: list[int]) -> list[MaskSource]:
        overrides = self._columns.mask_overrides
        return [overrides.get(row) or CocoMaskSource(self._path, self._segmentation_rows[row]) for row in rows]
