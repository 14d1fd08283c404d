"""Merging datasets, adding negative images, and renaming or dropping classes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from boxwright.data.dataset import UNSPLIT, Dataset, ObjectClass, Sample, map_class_indices
from boxwright.data.masks import create_mask_source_array
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath, require_existing_path
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS, DecodeOptions
from boxwright.images.decoding import read_image_header
from boxwright.images.discovery import find_images
from boxwright.validation import require_choice

DUPLICATE_TOLERANCE_PIXELS = 1


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Merge datasets by class name and split name.

    A dataset without splits goes to `train` if another one has splits. Classes that a dataset lacks become the
    `unlabeled_classes` of its samples, unless it has no classes at all, which makes it a set of negative images.
    """
    if len(datasets) == 1:
        return datasets[0]
    if not datasets:
        raise BoxwrightError("No dataset was given. Pass at least one.")
    classes = _merge_classes(datasets)
    class_names = [category.name for category in classes]
    has_splits = any(name != UNSPLIT for dataset in datasets for name in dataset.splits)

    splits: dict[str, dict[Path, Sample]] = defaultdict(dict)
    for dataset in datasets:
        index_map = map_class_indices(dataset.names, class_names)
        absent_classes = set(range(len(classes))).difference(index_map.tolist()) if dataset.classes else set()
        for split_name, samples in dataset.splits.items():
            samples_by_path = splits["train" if has_splits and split_name == UNSPLIT else split_name]
            for source_sample in samples:
                sample = source_sample.map_classes(index_map)
                sample = replace(sample, unlabeled_classes=tuple(sorted({*sample.unlabeled_classes, *absent_classes})))
                real_path = sample.path.resolve()
                if real_path in samples_by_path:
                    sample = _merge_samples(samples_by_path[real_path], sample)
                samples_by_path[real_path] = sample
    return Dataset(
        source=datasets[0].source,
        format="+".join(dict.fromkeys(dataset.format for dataset in datasets)),
        classes=classes,
        splits={name: list(samples_by_path.values()) for name, samples_by_path in splits.items()},
        input_paths=tuple(path for dataset in datasets for path in dataset.input_paths),
        problems=tuple(problem for dataset in datasets for problem in dataset.problems),
        added_sources=tuple(path for dataset in datasets for path in (dataset.source, *dataset.added_sources))[1:],
    )


def _merge_classes(datasets: Sequence[Dataset]) -> tuple[ObjectClass, ...]:
    """Return each class name once, with its first category id or else the next free one."""
    category_ids: dict[str, int] = {}
    used_ids: set[int] = set()
    for dataset in datasets:
        for category in dataset.classes:
            if category.name not in category_ids:
                free_id = next(candidate for candidate in count(category.id) if candidate not in used_ids)
                category_ids[category.name] = free_id
                used_ids.add(free_id)
    return tuple(ObjectClass(name, category_id) for name, category_id in category_ids.items())


def _merge_samples(first: Sample, second: Sample) -> Sample:
    """Combine two sets of annotations of one image. An object that both contain is kept once."""
    corner_distances = np.abs(second.boxes[:, None] - first.boxes).max(2)
    is_duplicate = (corner_distances <= DUPLICATE_TOLERANCE_PIXELS) & (second.labels[:, None] == first.labels)
    second = second.filter_objects(~is_duplicate.any(1))
    return replace(
        first,
        boxes=np.concatenate([first.boxes, second.boxes]),
        labels=np.concatenate([first.labels, second.labels]),
        crowd=np.concatenate([first.crowd, second.crowd]),
        difficult=np.concatenate([first.difficult, second.difficult]),
        segmentations=create_mask_source_array([*first.segmentation_list, *second.segmentation_list]),
        coco_rows=None,
        line_numbers=None,
        unlabeled_classes=tuple(label for label in first.unlabeled_classes if label in second.unlabeled_classes),
    )


def add_negative_images(dataset: Dataset, sources: Iterable[StrPath]) -> Dataset:
    """Add the images in `sources` to the training split, as background for every class."""
    source_paths = [require_existing_path(source) for source in sources]
    if not source_paths:
        return dataset
    object_counts = {sample.path.resolve(): len(sample.boxes) for sample in dataset.samples}
    negative_paths = {path.resolve(): path for path in find_images(source_paths)}
    new_samples = []
    for real_path, path in negative_paths.items():
        if real_path not in object_counts:
            new_samples.append(Sample.from_boxes(path, read_image_header(path).size))
        elif object_counts[real_path]:
            raise BoxwrightError(f"{path} is in {format_parameter('negatives')}, but has labeled objects. Move it.")

    def mark_fully_labeled(sample: Sample) -> Sample:
        if sample.unlabeled_classes and sample.path.resolve() in negative_paths:
            return replace(sample, unlabeled_classes=())
        return sample

    splits = dataset.map_samples(mark_fully_labeled).splits
    training_splits = [name for name in ("train", "trainval") if name in splits] or list(splits)[:1]
    for name in training_splits:
        splits[name] = [*splits[name], *new_samples]
    return replace(
        dataset,
        splits=splits,
        input_paths=(*dataset.input_paths, *source_paths),
        added_sources=(*dataset.added_sources, *source_paths),
    )


def remap_classes(dataset: Dataset, rename: Mapping[str, str], drop: Iterable[str]) -> Dataset:
    """Rename and drop classes. Classes with one new name merge, and a dropped class's objects become background."""
    dropped_names = set(drop)
    if not dropped_names and not rename:
        return dataset
    known_names = [*dataset.names, *rename.values()]
    for name in dropped_names:
        require_choice("drop", name, known_names)
    for old_name, new_name in rename.items():
        require_choice("rename", old_name, known_names)
        if not new_name.strip():
            raise BoxwrightError(
                f"{format_parameter('rename')} gives '{old_name}' an empty name. "
                f"To remove the class, use {format_parameter('drop', old_name)}."
            )

    new_names = [rename.get(name, name).strip() for name in dataset.names]
    classes: dict[str, ObjectClass] = {}
    for new_name, category in zip(new_names, dataset.classes, strict=True):
        if dropped_names.isdisjoint((new_name, category.name)):
            classes.setdefault(new_name, ObjectClass(new_name, category.id))
    is_dropped = [name in dropped_names for name in dataset.names]
    index_map = np.where(is_dropped, -1, map_class_indices(new_names, list(classes)))

    split_ids = {
        split: {rename.get(name, name): category_id for name, category_id in category_ids.items()}
        for split, category_ids in dataset.split_ids.items()
    }
    dataset = dataset.map_samples(lambda sample: sample.map_classes(index_map))
    return replace(dataset, classes=tuple(classes.values()), split_ids=split_ids)


def apply_decode_options(dataset: Dataset, options: DecodeOptions) -> Dataset:
    """Override every sample's decode options with the fields that `options` sets."""
    if options == DEFAULT_DECODE_OPTIONS:
        return dataset
    return dataset.map_samples(lambda sample: sample.with_decode_options(options.with_defaults(sample.imaging)))
