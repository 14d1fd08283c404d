"""Label Studio's JSON export: tasks, their annotations, and the image that each refers to."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from boxwright.data.dataset import ProblemType
from boxwright.data.file_index import FileIndex
from boxwright.data.image_metadata import is_stored_size, try_read_image_header
from boxwright.data.masks import Size
from boxwright.data.parsing import decode_json, read_bytes, read_file_prefix
from boxwright.data.readers.base import (
    DEFAULT_CLASS_NAME,
    UNSUPPORTED_SHAPE,
    DatasetBuilder,
    LabelFileError,
    RawImageRecord,
)
from boxwright.data.readers.createml import is_createml
from boxwright.data.readers.label_studio_regions import Region, Result, collect_regions, convert_region
from boxwright.data.readers.unsupported import identify_unsupported_format
from boxwright.errors import format_truncated_list
from boxwright.images.discovery import is_image

MULTIPLE_ANNOTATIONS = ProblemType(
    "multiple-annotations", "tasks with several annotations, of which the ground truth or else the latest is read"
)

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio puts it before the name of an uploaded file.
DETECTION_KEYS = (b'"from_name"', b'"rectanglelabels"', b'"polygonlabels"', b'"annotations"', b'"predictions"')
ASPECT_RATIO_TOLERANCE = 0.01


class TaskAnnotation(msgspec.Struct):
    result: list[Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class Task(msgspec.Struct):
    data: dict[str, Any]
    annotations: list[TaskAnnotation] = []
    predictions: list[TaskAnnotation | int] = []  # An export may list only their ids.


def find_label_studio_files(index: FileIndex) -> list[Path]:
    return list(filter(_is_label_studio, index.list_label_files(".json")))


def _is_label_studio(path: Path) -> bool:
    prefix = read_file_prefix(path)
    if not prefix.startswith(b"[") or not any(key in prefix for key in DETECTION_KEYS):
        return False
    return b'"from_name"' in prefix or not (is_createml(prefix) or identify_unsupported_format(path))


def read_label_studio(index: FileIndex, paths: list[Path], builder: DatasetBuilder) -> None:
    records = []
    for path in paths:
        with builder.capture_file_errors(path):
            records += _TaskReader(index, path, builder).read_records()
    builder.build_splits_from_documents(records)


class _TaskReader:
    """Reads the tasks of one file."""

    def __init__(self, index: FileIndex, path: Path, builder: DatasetBuilder) -> None:
        self._index = index
        self._path = path
        self._builder = builder
        self._split = index.infer_document_split(path)

    def read_records(self) -> list[RawImageRecord]:
        content = read_bytes(self._path)
        tasks = decode_json(content, list[Task], self._path, "Label Studio JSON (the full export, not JSON-MIN)")
        # Predictions are read only from a file without annotations, such as `label` writes.
        has_annotations = any(task.annotations for task in tasks)
        images = []
        for position, task in enumerate(tasks, 1):
            annotation = self._select_annotation(task.annotations if has_annotations else task.predictions, position)
            if annotation:
                images += self._assign_regions_to_images(task, collect_regions(annotation.result), position)
        if has_annotations:
            self._builder.confirmed_images.update(image_path for image_path, _ in images)
        has_classes = any(region.class_names for _, regions in images for region in regions)
        return [self._create_record(image_path, regions, has_classes) for image_path, regions in images]

    def _select_annotation(self, items: list[Any], position: int) -> TaskAnnotation | None:
        candidates = [item for item in items if isinstance(item, TaskAnnotation) and not item.was_cancelled]
        if len(candidates) > 1:
            message = f"Task {position} has {len(candidates)} annotations."
            self._builder.report_problem(MULTIPLE_ANNOTATIONS, self._path, message)
        return max(reversed(candidates), key=lambda item: (item.ground_truth, item.updated_at or ""), default=None)

    def _assign_regions_to_images(
        self, task: Task, regions: list[Region], position: int
    ) -> list[tuple[Path, list[Region]]]:
        """A task may show several images: one per <Image> tag, or a list of them in one tag."""
        regions_by_tag = defaultdict(list)
        for region in regions:
            if region.result.value.sequence is not None:
                raise LabelFileError(self._path, None, f"task {position} labels a video. Only image tasks are read.")
            regions_by_tag[region.result.to_name].append(region)
        keys = [self._select_image_key(task, tag, position) for tag in regions_by_tag]
        regions_by_key = dict(zip(keys, regions_by_tag.values(), strict=True))
        if len(regions_by_key) < len(regions_by_tag):
            tags = format_truncated_list(list(regions_by_tag))
            raise LabelFileError(self._path, None, f"task {position} labels {tags}, which are not keys of its 'data'.")
        if not regions_by_key:
            # An annotation without regions means that none of the task's images has an object.
            keys = self._list_image_keys(task)
            urls = [url for key in (["image"] if "image" in keys else keys) for url in _list_strings(task.data[key])]
            return [(image_path, []) for image_path in dict.fromkeys(map(self._resolve_image_path, urls))]

        images = []
        for key, key_regions in regions_by_key.items():
            urls = _list_strings(task.data[key])
            if any(not 0 <= (region.result.item_index or 0) < len(urls) for region in key_regions):
                raise LabelFileError(self._path, None, f"task {position} has an 'item_index' outside its '{key}'.")
            for item_index, url in enumerate(urls):
                item_regions = [region for region in key_regions if (region.result.item_index or 0) == item_index]
                images.append((self._resolve_image_path(url), item_regions))
        return images

    def _list_image_keys(self, task: Task) -> list[str]:
        """Return the keys of `data` that look like images. Among several, those that exist take precedence."""
        urls = {key: strings[0] for key, value in task.data.items() if (strings := _list_strings(value))}
        keys = [
            key
            for key, url in urls.items()
            if is_image(Path(_extract_url_path(url))) or (key == "image" and "/" in url)
        ]
        if len(keys) == 1:
            return keys
        if not keys and "image" in urls:
            return ["image"]
        return [key for key in keys or urls if self._find_image(urls[key])] or keys

    def _select_image_key(self, task: Task, tag: str, position: int) -> str:
        """The export has the name of the <Image> tag but not the key that it shows. They are usually equal."""
        keys = self._list_image_keys(task)
        if len(keys) == 1:
            return keys[0]
        if tag in keys:
            return tag
        if "image" in keys:
            return "image"
        if not keys:
            raise LabelFileError(self._path, None, f"the 'data' of task {position} names no image.")
        # Two keys, such as a URL and a file name, may name one image.
        if len({self._resolve_image_path(_list_strings(task.data[key])[0]) for key in keys}) == 1:
            return keys[0]
        raise LabelFileError(
            self._path,
            None,
            f"the regions of task {position} could belong to {format_truncated_list(keys)} of its 'data'. "
            f"Rename the key of the labeled image to '{tag or 'image'}'.",
        )

    def _find_image(self, url: str) -> Path | None:
        reference = _extract_url_path(url)
        image_path = self._index.find_image(reference, self._path, self._split)
        return image_path or self._index.find_image(_remove_upload_prefix(reference), self._path, self._split)

    def _resolve_image_path(self, url: str) -> Path:
        reference = _remove_upload_prefix(_extract_url_path(url))
        return self._find_image(url) or self._index.root / reference.lstrip("/")

    def _create_record(self, image_path: Path, regions: list[Region], has_classes: bool) -> RawImageRecord:
        size = _select_frame_size(image_path, regions)
        annotations = []
        for region in regions:
            if min(size) <= 0:
                raise LabelFileError(
                    self._path, None, f"a region of {image_path.name} has no original_width and original_height."
                )
            shape = convert_region(region, size, self._path)
            if shape is None:
                message = f"A {region.result.type} region of {image_path.name} has no box."
                self._builder.report_problem(UNSUPPORTED_SHAPE, self._path, message)
                continue
            class_names = region.class_names if has_classes else [DEFAULT_CLASS_NAME]
            annotations += self._builder.assign_classes(shape, class_names, self._path, image_path.name)
        return RawImageRecord(self._path, image_path, size, annotations, self._split)


def _list_strings(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item]


def _extract_url_path(url: str) -> str:
    """The URL is never fetched. Local storage has the path in its query, and cloud storage a signature."""
    return unquote(url.partition("?d=")[2] or url.partition("?")[0])


def _remove_upload_prefix(reference: str) -> str:
    directory, separator, name = reference.rpartition("/")
    if UPLOAD_PREFIX.match(name):
        return UPLOAD_PREFIX.sub("", name)
    return directory + separator + name


def _select_frame_size(image_path: Path, regions: list[Region]) -> Size:
    """Return the size that the regions' percentages are scaled by.

    This is the image's own, if the image is a resized copy or the declared size is absent or the 1×1 of an image that
    had not loaded. Any other mismatch is left for `resolve_image_size` to report.
    """
    width, height = max((region.result.original_size for region in regions), default=(0, 0))
    header = try_read_image_header(image_path) if regions else None
    if header is None or is_stored_size((width, height), header):
        return width, height
    if min(width, height) <= 1:
        return header.size
    is_resized = math.isclose(width / height, header.size[0] / header.size[1], rel_tol=ASPECT_RATIO_TOLERANCE)
    return header.size if is_resized else (width, height)
