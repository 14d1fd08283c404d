"""Choosing training and validation images without leakage between them."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from boxwright.data.dataset import UNSPLIT, Dataset, Sample, normalize_split_name
from boxwright.data.duplicates import compute_content_hash
from boxwright.data.file_index import UNLISTED
from boxwright.data.grouping import find_groups
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.data.stratification import assign_folds, select_held_out_groups
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list

log = logging.getLogger(__name__)

HELD_OUT = "held-out"
CROSS_VALIDATION = "cross-validation"
MAX_FEW_SHOT_IMAGE_COUNT = 100


@dataclass(frozen=True)
class TrainValSplit:
    """The training and validation samples of one run."""

    train: list[Sample]
    val: list[Sample]  # Empty under cross-validation, or if all images form a single group.
    val_name: str
    content_hashes: dict[Path, str]
    fold_indices: dict[Path, int] = field(default_factory=dict)  # of the training images that are cross-validated


def choose_split(
    dataset: Dataset,
    train_split: str | None = None,
    val_split: str | None = None,
    group_by: str | None = None,
    previously_trained_hashes: Collection[str] = (),
    *,
    fold_count: int = 0,
    is_stratified: bool = True,
    held_out_hashes: Collection[str] | None = None,
) -> TrainValSplit:
    """Select training and validation samples that have no image group in common.

    `previously_trained_hashes` are content hashes of the images that an initial model or a teacher was trained on,
    which are never validated on. The `test` split is used only on request.

    If the dataset has no validation split, a small one is divided into `fold_count` folds, unless that is 0.
    Otherwise part of it is held out: the images with `held_out_hashes`, if those are given.
    """
    val_name = normalize_split_name(val_split or "val")
    val = dataset.split(val_name) if val_split or val_name in dataset.splits else []
    train = dataset.split(select_training_split(dataset, train_split, val_split))
    val_paths = {sample.path for sample in val}
    if val_split or not train_split:  # An explicit `train_split` takes precedence over the default validation split.
        train = [sample for sample in train if sample.path not in val_paths] or train
    train_paths = {sample.path for sample in train}
    if val and val_paths <= train_paths:
        log.info("The split '%s' is a subset of the training split, so other images are held out.", val_name)
        val = []

    train = resolve_image_sizes(train)
    val = resolve_image_sizes(val)
    paths = list(dict.fromkeys(sample.path for sample in train + val))
    content_hashes = {path: compute_content_hash(path) for path in paths}
    group_names = find_groups(paths, list(content_hashes.values()), group_by, train[0].imaging)
    groups = dict(zip(paths, group_names, strict=True))
    previously_trained_groups = {groups[path] for path in paths if content_hashes[path] in previously_trained_hashes}
    training_groups = {groups[path] for path in train_paths}

    excluded_groups = previously_trained_groups | training_groups
    leaked_names = [sample.path.name for sample in val if groups[sample.path] in excluded_groups]
    if leaked_names:
        log.warning(
            "Excluded %d images from '%s' that are duplicates or tiles of training images: %s. See %s.",
            len(leaked_names),
            val_name,
            format_truncated_list(leaked_names),
            format_parameter("group_by"),
        )
    val = [sample for sample in val if groups[sample.path] not in excluded_groups]
    _log_unused_images(dataset, set(paths))
    if val:
        return TrainValSplit(train, val, val_name, content_hashes)

    classes_by_group: dict[str, set[int]] = {name: set() for name in training_groups}
    if is_stratified:
        for sample in train:
            classes_by_group[groups[sample.path]].update(sample.labels[~sample.crowd].tolist())
    candidate_count = len(training_groups - previously_trained_groups)
    if 0 < fold_count <= candidate_count and len(train) <= MAX_FEW_SHOT_IMAGE_COUNT:
        folds = assign_folds(classes_by_group, previously_trained_groups, fold_count)
        fold_indices = {path: folds[groups[path]] for path in train_paths if groups[path] in folds}
        return TrainValSplit(train, [], CROSS_VALIDATION, content_hashes, fold_indices)

    if held_out_hashes is None:
        held_out_groups = select_held_out_groups(classes_by_group, previously_trained_groups)
    else:
        held_out_groups = {groups[path] for path in train_paths if content_hashes[path] in held_out_hashes}
    return TrainValSplit(
        train=[sample for sample in train if groups[sample.path] not in held_out_groups],
        val=[sample for sample in train if groups[sample.path] in held_out_groups],
        val_name=HELD_OUT,
        content_hashes=content_hashes,
    )


def _log_unused_images(dataset: Dataset, selected_paths: set[Path]) -> None:
    """Log the labeled images that are in neither the training nor the validation split."""
    counted_paths = set(selected_paths)
    # The smallest split first, so that an image of `val` and `trainval` is attributed to `val`.
    for name, samples in sorted(dataset.splits.items(), key=lambda item: len(item[1])):
        unused_paths = {sample.path for sample in samples} - counted_paths
        if not unused_paths:
            continue
        counted_paths |= unused_paths
        if name == "test":
            reason = "the split 'test' is reserved for evaluation"
        elif name in (UNSPLIT, UNLISTED):
            reason = "no split declaration or directory name assigns them to the training or validation split"
        else:
            reason = f"they are in the split '{name}'. See {format_parameter('train_split')}"
        level = logging.INFO if name == "test" else logging.WARNING
        log.log(level, "%d labeled images are not used, because %s.", len(unused_paths), reason)


def select_training_split(dataset: Dataset, train_split: str | None, val_split: str | None) -> str:
    """Return the name of the split to train on: `train_split`, a conventional name, or the only candidate."""
    if train_split:
        return train_split
    for name in ("train", "trainval", UNSPLIT):
        if name in dataset.splits:
            return name
    evaluation_splits = (normalize_split_name(val_split or "val"), "test")
    candidates = [name for name in dataset.splits if name not in evaluation_splits] or list(dataset.splits)
    if len(candidates) > 1:
        raise BoxwrightError(
            f"{dataset.source} has no 'train' split. "
            f"Choose one with {format_parameter('train_split')}: {format_truncated_list(candidates)}."
        )
    return candidates[0]
