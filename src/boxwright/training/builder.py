"""Construction of a run, in four steps: prepare the data, initialize the network, plan, and restore or start."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from msgspec.structs import replace

from boxwright.artifacts.card import MAX_INPUT_SIZE, DataProvenance, ModelCard
from boxwright.data.dataset import Dataset
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.geometry.tiles import compute_tile_windows
from boxwright.models import build_network, get_family
from boxwright.models.checkpoint import Checkpoint, load_checkpoint, restore_network
from boxwright.nn.backbones import download_backbone_weights
from boxwright.nn.network import Network
from boxwright.training.config import TrainingConfig
from boxwright.training.context import TrainingContext, TrainingState
from boxwright.training.data_preparation import PreparedData, prepare_data, refuse_changed_data
from boxwright.training.devices.selection import has_fast_bfloat16
from boxwright.training.distillation.feature_distillation import TeacherFeatures
from boxwright.training.distributed.process_group import DistributedContext
from boxwright.training.events import ProgressCallback
from boxwright.training.features.cache import get_disk_budget_bytes
from boxwright.training.features.extractor import FrozenBackbone
from boxwright.training.initialization import rescale_conv_weights
from boxwright.training.loaders.preparation import compute_data_provenance
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.budget import (
    CROSS_VALIDATION_PARITY_IMAGE_COUNT,
    MIN_SLOW_MODEL_VAL_COUNT,
    PlanRequest,
    insert_fold_stages,
)
from boxwright.training.planning.plan import NETWORK_STAGE, TrainingPlan
from boxwright.training.planning.profiling import Profiler
from boxwright.training.recipes import RECIPES
from boxwright.training.recipes.base import Recipe, SampleRequest
from boxwright.training.run_directory import PLANNER_VERSION, RunDirectory, RunManifest, quote_config
from boxwright.training.timer import BudgetTimer

log = logging.getLogger(__name__)

MAX_TEACHER_FRACTION = 0.15  # of the budget, once for pseudo-labeling and once for feature extraction


@dataclass(frozen=True, kw_only=True)
class TrainingSet:
    """The recipe's samples, including pseudo-labeled ones, and their description for the card."""

    samples: list[TrainingSample]
    teacher_features: TeacherFeatures | None
    provenance: DataProvenance
    about: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class RunBuilder:
    """Every process builds the same run."""

    dataset: Dataset
    run_directory: RunDirectory
    resumed_manifest: RunManifest | None
    device: torch.device
    distributed: DistributedContext
    timer: BudgetTimer
    on_progress: ProgressCallback | None = None
    max_input_size: int = MAX_INPUT_SIZE

    @property
    def planner_version(self) -> int:
        return self.resumed_manifest.planner_version if self.resumed_manifest else PLANNER_VERSION

    def build_run(self, config: TrainingConfig) -> tuple[Recipe, TrainingContext, TrainingState]:
        data = prepare_data(
            self.dataset,
            config,
            resumed_manifest=self.resumed_manifest,
            planner_version=self.planner_version,
            device=self.device,
            distributed=self.distributed,
        )
        resumed_checkpoint = None
        if self.resumed_manifest and self.run_directory.checkpoint_path.exists():
            resumed_checkpoint = load_checkpoint(self.run_directory.checkpoint_path)
            if resumed_checkpoint.card.names != data.spec.names:
                refuse_changed_data(self.dataset)
            data = dataclasses.replace(data, initial_model_name=resumed_checkpoint.card.about.get("started_from"))
        recipe, state = self.initialize_network(data, resumed_checkpoint)
        context = self.create_context(data, recipe, state)
        self.restore_or_start_run(data, context, state)
        return recipe, context, state

    def initialize_network(
        self, data: PreparedData, resumed_checkpoint: Checkpoint | None
    ) -> tuple[Recipe, TrainingState]:
        """Build the network from the interrupted run's checkpoint, or else the initial one, or else a new head."""
        config = data.config
        checkpoint = resumed_checkpoint or data.initial_checkpoint

        torch.manual_seed(config.seed)
        if config.pretrained and not (checkpoint and checkpoint.has_backbone):
            download_backbone_weights(data.spec.backbone, self.timer.pause)
        if checkpoint:
            network = restore_network(checkpoint, data.spec)
        else:
            network = build_network(data.spec, config.size, pretrained=config.pretrained)
        recipe = RECIPES[get_family(data.spec.family).recipe](network.head)
        if data.freezes_backbone or (config.pretrained and not network.head.fine_tunes_backbone):
            network.backbone.freeze()
        else:
            network.backbone.unfreeze_layers()

        if resumed_checkpoint:
            return recipe, TrainingState.from_checkpoint(network, resumed_checkpoint)
        if checkpoint:
            rescale_conv_weights(network.head)
        return recipe, TrainingState(network=network)

    def create_context(self, data: PreparedData, recipe: Recipe, state: TrainingState) -> TrainingContext:
        """Prepare the recipe's samples, plan the run on rank 0, and create the model card."""
        network = state.network
        manifest = self.resumed_manifest
        if manifest:
            started_stages = manifest.plan.stages[: state.progress.stage_index + 1]
            needs_frozen_backbone = all(stage.name != NETWORK_STAGE for stage in started_stages)
        else:  # An accelerator trains adapters with the head from the first step, so it has no use for cached features.
            needs_frozen_backbone = self.device.type == "cpu" or not network.backbone.has_adapters
        frozen_backbone = None
        if data.freezes_backbone and needs_frozen_backbone:
            frozen_backbone = FrozenBackbone(network.backbone, self.device)
        training_set = self._prepare_training_set(data, recipe)

        tiles_per_image = 1
        if data.tile_size and data.val_samples:
            tile_counts = [len(compute_tile_windows(sample.size, data.tile_size)) for sample in data.val_samples]
            tiles_per_image = math.ceil(fmean(tile_counts))

        def create_plan() -> TrainingPlan:
            val_count = tiles_per_image * len(data.val_samples)
            request = self._create_plan_request(data, training_set.samples, val_count, network, frozen_backbone)
            if data.split.fold_indices:
                request = dataclasses.replace(
                    request, cross_validates=True, val_count=CROSS_VALIDATION_PARITY_IMAGE_COUNT
                )
                return insert_fold_stages(recipe.create_plan(request), len(training_set.samples))
            plan = recipe.create_plan(request)
            # A model with linear stages cannot predict before they have run.
            can_predict = all(stage.step_count for stage in plan.stages)
            # If the budget covers only the minimum of validation, one image would exceed the time for a curve's point.
            is_prediction_slow = plan.val_count < val_count and plan.val_count <= MIN_SLOW_MODEL_VAL_COUNT
            return replace(plan, has_validation_curve=can_predict and not is_prediction_slow)

        plan = manifest.plan if manifest else self.distributed.run_on_main_and_broadcast(create_plan, TrainingPlan)
        if plan.batch_size < self.distributed.world_size:
            raise BoxwrightError(
                f"{format_parameter('batch_size', plan.batch_size)} is too small "
                f"for {self.distributed.world_size} processes, each of which needs at least one image."
            )
        card = ModelCard(
            family=data.spec.family,
            preset=data.spec.preset,
            backbone=data.spec.backbone,
            options=data.spec.options,
            classes=data.spec.classes,
            views=replace(recipe.create_preprocess_config(plan, network.backbone), tile=data.tile_size),
            imaging=data.decode_options,
            iou=network.head.nms_iou,
            voting_iou=network.head.voting_iou,
            about=training_set.about,
            exposure=training_set.provenance,
        )
        return TrainingContext(
            run_directory=self.run_directory,
            config=data.config,
            plan=plan,
            card=card,
            train_samples=training_set.samples,
            val_samples=data.val_samples[: math.ceil(plan.val_count / tiles_per_image)],
            device=self.device,
            distributed=self.distributed,
            timer=self.timer,
            frozen_backbone=frozen_backbone,
            teacher_features=training_set.teacher_features,
            fold_samples=data.list_fold_samples(),
            on_progress=self.on_progress,
        )

    def restore_or_start_run(self, data: PreparedData, context: TrainingContext, state: TrainingState) -> None:
        """Restore the timer of an interrupted run, or write the first files of a new one."""
        progress = state.progress
        if state.resumed_tensors:
            self.timer.set_elapsed_seconds(progress.elapsed_seconds)
            log.info("Resuming at step %d, %.0f seconds in.", progress.step, progress.elapsed_seconds)
        else:
            manifest = RunManifest(
                quoted_config=quote_config(data.config),
                plan=context.plan,
                data_digest=data.digest,
                launch_id=self.distributed.launch_id,
                planner_version=self.planner_version,
            )
            self.distributed.run_on_main_and_broadcast(
                lambda: self.run_directory.start_run(manifest, data.split, self.dataset.source)
            )
            progress.elapsed_seconds = self.timer.elapsed_seconds
        if not self.run_directory.is_started:
            raise BoxwrightError(
                f"Not every machine can read {self.run_directory.path}. "
                f"Set {format_parameter('out')} to a directory on a shared file system."
            )

    def _prepare_training_set(self, data: PreparedData, recipe: Recipe) -> TrainingSet:
        config = data.config
        teacher = data.teacher
        distills = (
            teacher and teacher.has_features and recipe.supports_feature_distillation and not data.freezes_backbone
        )
        if teacher and not (distills or config.unlabelled):
            raise BoxwrightError(
                f"Without {format_parameter('unlabelled')}, {format_parameter('teacher', config.teacher)} needs "
                "an 'accurate' teacher and a 'fast' student that trains on full images."
            )
        teacher_seconds = MAX_TEACHER_FRACTION * config.budget_seconds
        samples = list(data.train_samples)
        if teacher and config.unlabelled:
            samples += teacher.generate_pseudo_labels(
                config.unlabelled,
                data.spec.names,
                data.split.content_hashes,
                self.timer.create_deadline(teacher_seconds),
            )
        request = SampleRequest(
            tile_size=data.tile_size,
            timer=self.timer,
            budget_seconds=config.budget_seconds,
            distributed=self.distributed,
        )
        prepared = recipe.prepare_samples(samples, request)
        teacher_features = None
        if teacher and distills:
            teacher_features = teacher.extract_features(prepared.samples, self.timer.create_deadline(teacher_seconds))
        return TrainingSet(
            samples=prepared.samples,
            teacher_features=teacher_features,
            provenance=compute_data_provenance(data.split, samples, data.previously_trained_hashes),
            about={
                "data": self.dataset.format_sources(),
                "started_from": data.initial_model_name,
                **prepared.statistics,
            },
        )

    def _create_plan_request(
        self,
        data: PreparedData,
        samples: list[TrainingSample],
        val_count: int,
        network: Network,
        frozen_backbone: FrozenBackbone | None,
    ) -> PlanRequest:
        bfloat16 = has_fast_bfloat16(self.device)
        world_size = self.distributed.world_size
        profiler = Profiler(
            network=network,
            frozen_backbone=frozen_backbone,
            device=self.device,
            bfloat16=bfloat16,
            world_size=world_size,
        )
        checkpoint = data.initial_checkpoint
        return PlanRequest(
            config=data.config,
            samples=samples,
            val_count=val_count,
            backbone=network.backbone,
            profiler=profiler,
            timer=self.timer,
            caches_features=frozen_backbone is not None,
            cache_budget_bytes=get_disk_budget_bytes() if frozen_backbone else math.inf,
            max_input_size=self.max_input_size,
            has_trained_head=checkpoint is not None and checkpoint.card.family == data.spec.family,
            has_accelerator=self.device.type != "cpu",
            bfloat16=bfloat16,
            world_size=world_size,
        )
