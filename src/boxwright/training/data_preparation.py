"""The first step of building a run: the split, the architecture, the initial weights, and the check on resume."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch
from msgspec.structs import replace

from boxwright.artifacts.card import ModelCard
from boxwright.data.dataset import Dataset, Sample
from boxwright.data.operations import apply_decode_options
from boxwright.data.splits import TrainValSplit, choose_split, select_training_split
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import escape_surrogates
from boxwright.images.decode_options import DecodeOptions
from boxwright.models import ModelSpec, get_family, get_preset
from boxwright.models.checkpoint import Checkpoint
from boxwright.training.config import TrainingConfig
from boxwright.training.diagnostics import warn_of_absent_classes
from boxwright.training.distillation.teacher import Teacher
from boxwright.training.distributed.process_group import DistributedContext
from boxwright.training.few_shot import select_discriminant
from boxwright.training.initialization import (
    create_model_spec,
    find_warm_start_checkpoint,
    load_initial_checkpoint,
    select_tile_size,
)
from boxwright.training.loaders.preparation import (
    compute_data_digest,
    matches_data_digest,
    select_decode_options,
    split_dataset,
)
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.budget import (
    FOLD_COUNT,
    can_afford_folds,
    compute_default_minutes,
)
from boxwright.training.planning.token_pruning import select_token_pruning
from boxwright.training.recipes import CROSS_VALIDATED_RECIPES
from boxwright.training.recipes.architecture import plan_architecture
from boxwright.training.recipes.proposal_count import fit_proposal_count
from boxwright.training.run_directory import RunManifest

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PreparedData:
    """The labeled data, and what depends on it alone."""

    config: TrainingConfig  # with the default budget, if none was given
    spec: ModelSpec
    decode_options: DecodeOptions
    tile_size: int  # 0 for no tiling
    split: TrainValSplit
    digest: str
    train_samples: list[TrainingSample]
    val_samples: list[Sample]
    initial_checkpoint: Checkpoint | None  # of `start_from` or of the warm start
    initial_model_name: str | None
    teacher: Teacher | None
    previously_trained_hashes: set[str]  # of the images that the initial model or the teacher was trained on

    @property
    def freezes_backbone(self) -> bool:
        return get_preset(self.spec.family, self.spec.preset).is_frozen

    def list_fold_samples(self) -> list[list[Sample]]:
        """Return the samples that each fold validates on, or no fold for a run without cross-validation."""
        fold_indices = self.split.fold_indices
        return [
            [sample.sample for sample in self.train_samples if fold_indices.get(sample.path) == fold_index]
            for fold_index in sorted(set(fold_indices.values()))
        ]


def prepare_data(
    dataset: Dataset,
    config: TrainingConfig,
    *,
    resumed_manifest: RunManifest | None,
    planner_version: int,
    device: torch.device,
    distributed: DistributedContext,
) -> PreparedData:
    """Split the dataset, and choose the architecture and the initial weights."""
    initial_checkpoint = load_initial_checkpoint(config.start_from) if config.start_from else None
    teacher = Teacher(config.teacher, distributed) if config.teacher else None
    initial_card = initial_checkpoint.card if initial_checkpoint else None
    spec = create_model_spec(config, dataset.classes, initial_card)
    decode_options = select_decode_options(dataset, config, initial_checkpoint)
    dataset = apply_decode_options(dataset, decode_options)
    previously_trained_hashes: set[str] = set()
    for model in (initial_checkpoint, teacher):
        if model:
            previously_trained_hashes.update(model.card.exposure.trained_on)
    tile_size = select_tile_size(config, initial_card)
    if resumed_manifest:
        fold_count = resumed_manifest.plan.fold_count
    else:
        fold_count = _select_fold_count(dataset, config, spec, tile_size, device)
    split, train_samples, val_samples = split_dataset(
        dataset,
        config,
        spec.names,
        previously_trained_hashes,
        fold_count=fold_count,
        is_stratified=planner_version > 1,
    )
    if config.minutes is None and config.epochs is None:
        config = replace(config, minutes=compute_default_minutes(len(train_samples)))
        log.info("No budget was given, so training uses %s.", format_parameter("minutes", config.minutes))
    if not resumed_manifest:  # The choice depends on the machine, so the manifest's config records it.
        select_backbone = partial(select_token_pruning, config, spec, train_samples, device)
        config = replace(config, backbone=distributed.run_on_main_and_broadcast(select_backbone))
    if planner_version > 1 and not initial_checkpoint:
        spec = create_model_spec(plan_architecture(config, train_samples), dataset.classes)
    if planner_version > 1 and "proposals" not in config.options:
        spec = fit_proposal_count(spec, train_samples, tile_size)
    if planner_version > 1 and "discriminant" not in config.options:
        spec = select_discriminant(spec, len(train_samples))

    digest = compute_data_digest(split)
    if len(set(distributed.all_gather_objects(digest))) > 1:
        raise BoxwrightError(f"{dataset.source} is not the same on every machine. Give each a full copy.")
    if resumed_manifest and not matches_data_digest(split, resumed_manifest.data_digest):
        refuse_changed_data(dataset)

    if initial_checkpoint:
        warn_of_absent_classes(initial_checkpoint.card.names, spec.names, train_samples)
    else:
        initial_checkpoint = find_warm_start_checkpoint(config, spec, split.content_hashes.values())
        if initial_checkpoint:
            previously_trained_hashes.update(initial_checkpoint.card.exposure.trained_on)
    return PreparedData(
        config=config,
        spec=spec,
        decode_options=decode_options,
        tile_size=tile_size,
        split=split,
        digest=digest,
        train_samples=train_samples,
        val_samples=val_samples,
        initial_checkpoint=initial_checkpoint,
        initial_model_name=escape_surrogates(initial_checkpoint.directory_name) if initial_checkpoint else None,
        teacher=teacher,
        previously_trained_hashes=previously_trained_hashes,
    )


def _select_fold_count(
    dataset: Dataset, config: TrainingConfig, spec: ModelSpec, tile_size: int, device: torch.device
) -> int:
    """Return 0 unless only the head trains, on cached features that the folds can also predict from."""
    trains_head_only = get_preset(spec.family, spec.preset).is_frozen and device.type == "cpu"
    is_supported = get_family(spec.family).recipe in CROSS_VALIDATED_RECIPES and not tile_size
    if not (config.cross_validate and trains_head_only and is_supported):
        return 0
    samples = dataset.split(select_training_split(dataset, config.train_split, config.val_split))
    return FOLD_COUNT if can_afford_folds(config, len(samples)) else 0


def require_same_data(dataset: Dataset, manifest: RunManifest, card: ModelCard) -> None:
    """Raise unless `dataset` has the images, labels and class names that a complete run was trained on."""
    config = manifest.config
    dataset = apply_decode_options(dataset, dataset.imaging.with_defaults(card.imaging))
    # The card lists the images of the initial model and the teacher too, so neither has to exist any more.
    split = choose_split(
        dataset,
        config.train_split,
        config.val_split,
        config.group_by,
        set(card.exposure.trained_on),
        held_out_hashes=set(card.exposure.held_out),
    )
    has_same_classes = set(dataset.names) <= set(card.names) if config.start_from else dataset.names == card.names
    if not has_same_classes or not matches_data_digest(split, manifest.data_digest):
        refuse_changed_data(dataset)


def refuse_changed_data(dataset: Dataset) -> NoReturn:
    """Raise the error for resuming a run on other data."""
    raise BoxwrightError(
        f"The data in {dataset.source} differs from the data that this run was started with. "
        f"To replace the run, use {format_parameter('overwrite', True)} without {format_parameter('resume', True)}; "
        f"to keep it, choose another {format_parameter('out')}."
    )
