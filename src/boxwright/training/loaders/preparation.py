"""Preparing a dataset for a run: decode options, the train/validation split, and hashes that identify the data."""

import hashlib
import logging
import operator
from collections.abc import Callable, Collection, Sequence
from itertools import product

import numpy as np
from msgspec.structs import replace

from boxwright.artifacts.card import DataProvenance
from boxwright.data.dataset import Dataset, Sample, log_problems, map_class_indices
from boxwright.data.duplicates import compute_content_hash
from boxwright.data.image_metadata import estimate_intensity_range
from boxwright.data.splits import TrainValSplit, choose_split, select_training_split
from boxwright.data.validation import find_class_problems, find_label_problems
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS, DecodeOptions
from boxwright.models.checkpoint import Checkpoint
from boxwright.training.config import TrainingConfig
from boxwright.training.loaders.sample import TrainingSample

log = logging.getLogger(__name__)


def select_decode_options(
    dataset: Dataset, config: TrainingConfig, initial_checkpoint: Checkpoint | None
) -> DecodeOptions:
    """Return the decode options of the run.

    The dataset's explicit options take precedence over those of `initial_checkpoint`. If neither sets the intensity
    range, it is estimated from the training images that have more than 8 bits.
    """
    defaults = initial_checkpoint.card.imaging if initial_checkpoint else DEFAULT_DECODE_OPTIONS
    options = dataset.imaging.with_defaults(defaults)
    if options.levels:
        return options
    samples = dataset.split(select_training_split(dataset, config.train_split, config.val_split))
    levels = estimate_intensity_range(
        [sample.with_decode_options(options) for sample in samples if sample.path.is_file()]
    )
    if not levels:
        return options
    log.info(
        "In images of more than 8 bits, %g is black and %g is white. The model stores this range; %s overrides it.",
        *levels,
        format_parameter("levels"),
    )
    return replace(options, levels=levels)


def split_dataset(
    dataset: Dataset,
    config: TrainingConfig,
    class_names: Sequence[str],
    previously_trained_hashes: Collection[str],
    *,
    fold_count: int = 0,
    is_stratified: bool = True,
) -> tuple[TrainValSplit, list[TrainingSample], list[Sample]]:
    """Return the split, and its shuffled training and validation samples with labels that index `class_names`."""
    split = choose_split(
        dataset,
        config.train_split,
        config.val_split,
        config.group_by,
        previously_trained_hashes,
        fold_count=fold_count,
        is_stratified=is_stratified,
    )
    class_indices = map_class_indices(dataset.names, class_names)
    train_samples = [sample.map_classes(class_indices) for sample in _shuffle_samples(split.train)]
    val_samples = [sample.map_classes(class_indices) for sample in _shuffle_samples(split.val)]
    if all(sample.crowd.all() for sample in train_samples):
        raise BoxwrightError(f"The training images of {dataset.source} contain no objects to train on.")

    log_problems(find_label_problems([*train_samples, *val_samples], class_names))
    samples_by_split = {"train": train_samples}
    if val_samples:
        samples_by_split[split.val_name] = val_samples
    for problem in find_class_problems(dataset.source, class_names, samples_by_split):
        log.warning(problem.message)
    log.info(
        "Training on %d images of %d classes; validating on %d (%s).",
        len(train_samples),
        len(class_names),
        len(val_samples) or len(split.fold_indices),
        split.val_name,
    )
    return split, [TrainingSample.from_sample(sample) for sample in train_samples], val_samples


def _shuffle_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Shuffle deterministically, so that a prefix cut off by a deadline is a random subset."""
    return [samples[index] for index in np.random.default_rng(0).permutation(len(samples))]


def compute_data_digest(split: TrainValSplit) -> str:
    """Hash the images, annotations and decode options of a split. `run.json` stores the result to validate a resume."""
    return _hash_split(split, (float, float))


def matches_data_digest(split: TrainValSplit, stored_digest: str) -> bool:
    """Return whether `split` is the data that `stored_digest` was computed from.

    A run in format 1 may have hashed a level of 200 as either "200.0" or "200", depending on how it was passed.
    """
    level_converters = product((float, _convert_whole_number_to_int), repeat=2)
    return any(_hash_split(split, converters) == stored_digest for converters in level_converters)


def _convert_whole_number_to_int(value: float) -> float:
    return int(value) if value == int(value) else value


def _hash_split(split: TrainValSplit, level_converters: Sequence[Callable[[float], float]]) -> str:
    """The hashed bytes are part of run format 1. `level_converters` set the types of the black and white levels."""
    digest = hashlib.sha256()
    for sample in (*split.train, *split.val):
        digest.update(split.content_hashes[sample.path].encode())
        digest.update(sample.boxes.tobytes())
        digest.update(sample.labels.tobytes())
        options = sample.imaging
        if options != DEFAULT_DECODE_OPTIONS:
            levels = options.levels and tuple(map(operator.call, level_converters, options.levels, strict=True))
            digest.update(f"Imaging(page={options.page}, channels={options.channels}, levels={levels})".encode())
    return digest.hexdigest()


def compute_data_provenance(
    split: TrainValSplit, train_samples: Sequence[TrainingSample], previously_trained_hashes: Collection[str]
) -> DataProvenance:
    """Record the content hashes of the training and validation images, so that evaluation can detect leakage."""
    trained_hashes = set(previously_trained_hashes)
    for sample in train_samples:  # Pseudo-labeled images are not part of the split.
        trained_hashes.add(split.content_hashes.get(sample.path) or compute_content_hash(sample.path))
    return DataProvenance(
        trained_on=tuple(sorted(trained_hashes)),
        held_out=tuple(split.content_hashes[sample.path] for sample in split.val),
        held_out_name=split.val_name,
    )
