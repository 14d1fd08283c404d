"""Detecting a dataset's format from its contents, and reading it."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from boxwright.data.archives import extract_if_archive
from boxwright.data.dataset import UNSPLIT, Dataset, Problem, ProblemType, Sample, log_problems
from boxwright.data.file_index import FileIndex
from boxwright.data.operations import add_negative_images, apply_decode_options, merge_datasets, remap_classes
from boxwright.data.parsing import decode_json, read_bytes
from boxwright.data.path_names import group_by_directory
from boxwright.data.readers import coco, createml, csv_table, cvat, kitti, label_studio, labelme, via, voc, yolo
from boxwright.data.readers.base import LABEL_WITHOUT_IMAGE, DatasetBuilder
from boxwright.data.readers.unsupported import refuse_unsupported_format
from boxwright.data.review_status import exclude_unreviewed_samples, find_unreviewed_labels
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list
from boxwright.filesystem import StrPath, require_existing_path, to_path_list
from boxwright.images.decode_options import DecodeOptions
from boxwright.images.decoding import read_image_header
from boxwright.images.discovery import is_unsupported_image
from boxwright.validation import require_choice

log = logging.getLogger(__name__)

type DatasetSource = StrPath | Dataset
type DatasetSources = DatasetSource | Sequence[DatasetSource]

UNSUPPORTED_IMAGE = ProblemType("unsupported-image-format", "images in an unsupported format, skipped")


class LabelFormat(NamedTuple):
    """The functions that detect and read one label format."""

    find_files: Callable[[FileIndex], list[Path]]
    read: Callable[[FileIndex, list[Path], DatasetBuilder], None]
    # For a format whose configuration declares which directories make up the dataset.
    restrict_index: Callable[[FileIndex], FileIndex] = lambda index: index


# In order of precedence.
FORMATS = {
    "coco": LabelFormat(coco.find_coco_files, coco.read_coco),
    "voc": LabelFormat(voc.find_voc_files, voc.read_voc),
    "kitti": LabelFormat(kitti.find_kitti_files, kitti.read_kitti),
    "yolo": LabelFormat(yolo.find_yolo_files, yolo.read_yolo, yolo.restrict_to_declared_directories),
    "cvat": LabelFormat(cvat.find_cvat_files, cvat.read_cvat),
    "labelme": LabelFormat(labelme.find_labelme_files, labelme.read_labelme),
    "label-studio": LabelFormat(label_studio.find_label_studio_files, label_studio.read_label_studio),
    "createml": LabelFormat(createml.find_createml_files, createml.read_createml),
    "via": LabelFormat(via.find_via_files, via.read_via),
    "open-images": LabelFormat(csv_table.find_open_images_files, csv_table.read_csv_table),
    "csv": LabelFormat(csv_table.find_csv_files, csv_table.read_csv_table),
}


class DetectedFormat(NamedTuple):
    name: str
    file_index: FileIndex
    label_files: list[Path]


def read_dataset(
    data: DatasetSources,
    *,
    images: StrPath | None = None,
    missing_labels: str = "skip",
    format: str | None = None,
    negatives: StrPath | Iterable[StrPath] = (),
    rename: Mapping[str, str] | None = None,
    drop: Iterable[str] = (),
    reviewed_only: bool = False,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    levels: tuple[float, float] | None = None,
    lenient: bool = False,
) -> Dataset:
    """Read a directory, a label file or a ZIP file; or several, merged by class name.

    The arguments are the commands' data options. With `lenient`, problems are not logged, and an unreadable label
    file is listed in the dataset's `problems` instead of raising an error.
    """
    require_choice("missing_labels", missing_labels, ("skip", "empty"))
    if format:
        require_choice("format", format, FORMATS)
    image_path = require_existing_path(images) if images else None
    sources = [data] if isinstance(data, str | os.PathLike | Dataset) else data
    datasets = []
    for source in sources:
        if isinstance(source, Dataset):
            dataset = source
        else:
            dataset = _read_source(require_existing_path(source), image_path, missing_labels, format, lenient)
        if reviewed_only:
            dataset = exclude_unreviewed_samples(dataset)
        if not (lenient or isinstance(source, Dataset)):
            log_problems(dataset.problems)
        datasets.append(dataset)
    if reviewed_only and datasets and not any(dataset.splits for dataset in datasets):
        raise BoxwrightError(
            f"{format_parameter('reviewed_only', True)} leaves no image of {datasets[0].source}. "
            "Correct some labels, or accept them with 'boxwright review'."
        )
    dataset = add_negative_images(merge_datasets(datasets), to_path_list(negatives))
    dataset = remap_classes(dataset, rename or {}, [drop] if isinstance(drop, str) else drop)
    return apply_decode_options(dataset, DecodeOptions.from_arguments(page, channels, levels))


def _read_source(
    source: Path, image_path: Path | None, missing_labels: str, requested_format: str | None, lenient: bool
) -> Dataset:
    image_directory = extract_if_archive(image_path) if image_path else None
    source_index = FileIndex(extract_if_archive(source), image_directory)
    format_name, index, label_files = _detect_format(source, source_index, requested_format)
    builder = DatasetBuilder()
    FORMATS[format_name].read(index, label_files, builder)

    problems = builder.problems
    refuse_unsupported_format(problem.file for problem in problems if problem.severity == "error")
    errors = [problem.message for problem in problems if problem.severity == "error"]
    if errors and not lenient:
        remainder = f" 'boxwright check' lists {len(errors) - 1} more." if len(errors) > 1 else ""
        raise BoxwrightError(errors[0] + remainder)
    unsupported_images = [path for path in index.files_beside_images if is_unsupported_image(path)]
    splits = {split: samples for split, samples in builder.splits.items() if samples}
    if not splits and not errors:
        refuse_unsupported_format(label_files)
        raise BoxwrightError(f"{source} has no labeled images. {_explain_empty_dataset(problems, unsupported_images)}")

    for path in unsupported_images:
        problems.append(
            Problem(UNSUPPORTED_IMAGE, path, f"{path.suffix} files are not read. Convert it to PNG or TIFF.")
        )
    splits = _detach_images_of_other_splits(index, splits)
    unlabeled_images = [] if errors else _list_unlabeled_images(index, splits)
    if missing_labels == "empty":
        splits = _add_empty_samples(index, splits, unlabeled_images)
    else:
        remedy = f"if they show no objects, add {format_parameter('missing_labels', 'empty')}"
        problem_type = ProblemType("image-without-label", f"images without labels, skipped ({remedy})")
        problems += [Problem(problem_type, path, "It has no labels.") for path in unlabeled_images]
    samples = (sample for samples in splits.values() for sample in samples)
    unconfirmed_samples = (sample for sample in samples if sample.path not in builder.confirmed_images)
    problems += find_unreviewed_labels(index.files, unconfirmed_samples, builder.classes)

    input_paths = [source, *index.external_directories]
    if image_path:
        input_paths.append(image_path)
    return Dataset(source, format_name, builder.classes, splits, tuple(input_paths), tuple(problems), builder.split_ids)


def _detect_format(source: Path, index: FileIndex, requested_format: str | None) -> DetectedFormat:
    detected_formats: list[DetectedFormat] = []
    claimed_files: set[Path] = set()
    for name in [requested_format] if requested_format else FORMATS:
        format_index = FORMATS[name].restrict_index(index)
        label_files = FORMATS[name].find_files(format_index)
        if not claimed_files.issuperset(label_files):
            detected_formats.append(DetectedFormat(name, format_index, label_files))
            claimed_files.update(label_files)

    if not detected_formats:
        refuse_unsupported_format(index.files if index.source.is_dir() else [index.source])
        # A file that was meant as labels gets an error that names its defect.
        for path in index.list_label_files(*csv_table.SUFFIXES)[:1]:
            csv_table.require_header(path)
        for path in index.list_label_files(".json")[:1]:
            decode_json(read_bytes(path), msgspec.Raw, path, "JSON")
        raise BoxwrightError(
            f"{source} contains no labels in the format {requested_format or ', '.join(FORMATS)}. Check the path."
        )
    selected_format, *other_formats = detected_formats
    if other_formats:
        log.warning(
            "%s also contains %s labels; only the %s ones are read (%s). Choose with %s.",
            source,
            " and ".join(other_format.name for other_format in other_formats),
            selected_format.name,
            format_truncated_list(selected_format.label_files, 2),
            format_parameter("format"),
        )
    return selected_format


def _explain_empty_dataset(problems: Sequence[Problem], unsupported_images: Sequence[Path]) -> str:
    if unsupported_images:
        return f"{len(unsupported_images)} are in an unsupported format: {format_truncated_list(unsupported_images)}."
    if any(problem.problem_type == LABEL_WITHOUT_IMAGE for problem in problems):
        return f"Its labels match no image; pass the image directory as {format_parameter('images')}."
    return "Its label files list none."


def _detach_images_of_other_splits(
    index: FileIndex, splits: dict[str, Sequence[Sample]]
) -> dict[str, Sequence[Sample]]:
    """Mark an image as missing if it matched a file in another split's directory, which that split labels differently.

    Otherwise, if all validation images were absent, their boxes would land on training images with the same names.
    """
    if len(splits) < 2 or not index.images:
        return splits
    paths_by_split = {split: coco.get_image_paths(samples) for split, samples in splits.items()}
    result = dict(splits)
    for split, owner_split in permutations([name for name in ("train", "val", "test") if name in splits], 2):
        shared_paths = set(paths_by_split[split]).intersection(paths_by_split[owner_split])
        owned_paths = {path for path in shared_paths if index.infer_split(path) == owner_split}
        if not owned_paths:
            continue
        owner_boxes = {sample.path: sample.boxes for sample in splits[owner_split] if sample.path in owned_paths}
        samples = []
        for sample in result[split]:
            is_misplaced = sample.path in owner_boxes and not np.array_equal(sample.boxes, owner_boxes[sample.path])
            samples.append(replace(sample, path=index.root / split / sample.path.name) if is_misplaced else sample)
        result[split] = samples
    return result


def _list_unlabeled_images(index: FileIndex, splits: Mapping[str, Sequence[Sample]]) -> list[Path]:
    """Return the images without labels, except masks and those that belong to another label file."""
    if not index.images:
        return []
    labeled_images = {path for samples in splits.values() for path in coco.get_image_paths(samples)}
    remaining_images = [path for path in index.images if path not in labeled_images]
    if not remaining_images:
        return []
    labeled_directories = group_by_directory(labeled_images)
    labeled_stems = {path.stem for path in labeled_images}
    is_directory_source = index.source.is_dir()

    def belongs_to_dataset(path: Path) -> bool:
        if path.parent in labeled_directories or index.is_declared(path):
            return True
        is_mask = path.stem in labeled_stems and index.matcher.is_derived_directory(path.parent)
        return is_directory_source and not is_mask

    return list(filter(belongs_to_dataset, remaining_images))


def _add_empty_samples(
    index: FileIndex, splits: Mapping[str, Sequence[Sample]], images: Iterable[Path]
) -> dict[str, Sequence[Sample]]:
    """Add `images` as samples without objects. Those of no split go to the training split."""
    default_split = next((name for name in (UNSPLIT, "train", "trainval", *splits) if name in splits), UNSPLIT)
    new_samples = defaultdict(list)
    for path in images:
        sample = Sample.from_boxes(path, read_image_header(path).size)
        for split in index.get_image_splits(path) if index.is_declared(path) else [index.infer_split(path)]:
            new_samples[default_split if split == UNSPLIT else split].append(sample)
    return {**splits, **{split: [*splits.get(split, ()), *samples] for split, samples in new_samples.items()}}
