"""What the stages of a run share: an immutable context, and the state that they change."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import torch
from torch import Tensor

from boxwright.artifacts.card import ModelCard
from boxwright.data.dataset import Sample
from boxwright.models.checkpoint import Checkpoint, save_checkpoint
from boxwright.nn.network import Network
from boxwright.training.config import TrainingConfig
from boxwright.training.distillation.feature_distillation import TeacherFeatures
from boxwright.training.distributed.process_group import DistributedContext
from boxwright.training.events import ProgressCallback, StopTraining, TrainingEvent
from boxwright.training.features.cache import FeatureCache
from boxwright.training.features.extractor import FrozenBackbone
from boxwright.training.loaders.cached_views import CachedViews
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.plan import FOLD_STAGE, TrainingPlan
from boxwright.training.run_directory import RunDirectory
from boxwright.training.timer import BudgetTimer

PROGRESS_METADATA_KEY = "position"
RETAINED_KEY_PREFIX = "retained/"


@dataclass(frozen=True, kw_only=True)
class TrainingContext:
    run_directory: RunDirectory
    config: TrainingConfig
    plan: TrainingPlan
    card: ModelCard
    train_samples: Sequence[TrainingSample]  # Labels index the card's classes, as do those of `val_samples`.
    val_samples: Sequence[Sample]
    device: torch.device
    distributed: DistributedContext
    timer: BudgetTimer
    frozen_backbone: FrozenBackbone | None = None
    teacher_features: TeacherFeatures | None = None
    fold_samples: Sequence[Sequence[Sample]] = ()  # the training images that each fold validates on
    on_progress: ProgressCallback | None = None  # None on every rank or on none; only rank 0's is called

    @cached_property
    def feature_cache(self) -> FeatureCache:
        assert self.frozen_backbone
        return FeatureCache(self.frozen_backbone.extractor)


class WeightsOrigin(msgspec.Struct, frozen=True, kw_only=True):
    """The point of a run at which the network had certain weights. The field names are keys in the model card."""

    stage: str
    step: int  # within the stage
    epoch: float


class CurveProgress(msgspec.Struct, kw_only=True):
    """The state of the current stage's validation curve."""

    image_count: int | None = None  # None before the first point, and 0 if there is no time for a curve
    last_step: int = 0  # of the latest point
    best_ap: float = 0.0
    best_weights: WeightsOrigin | None = None


class TrainingProgress(msgspec.Struct, kw_only=True):
    """How far a run has come, as stored in a checkpoint's metadata."""

    stage_index: int = msgspec.field(name="stage", default=0)
    step: int = 0  # within the stage; in a linear stage, the number of images processed
    stage_fraction: float = msgspec.field(name="progress", default=0.0)
    elapsed_seconds: float = msgspec.field(name="seconds", default=0.0)  # at the last checkpoint
    trained_image_count: int = msgspec.field(name="pictures_seen", default=0)
    history: list[dict[str, Any]] = []  # the rows of `metrics.jsonl`
    curve: CurveProgress = msgspec.field(default_factory=CurveProgress)
    previous_stage_end: WeightsOrigin | None = None
    selected_weights: WeightsOrigin | None = None  # set if validation preferred earlier weights to the last ones
    used_sample_indices: set[int] | None = None  # of those that a batch contained; Boxwright 0.1 did not record them
    is_stopped: bool = False  # `on_progress` has raised `StopTraining`.

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> TrainingProgress:
        return msgspec.json.decode(checkpoint.metadata[PROGRESS_METADATA_KEY], type=cls)

    def advance_stage(self) -> None:
        self.stage_index += 1
        self.step = 0
        self.stage_fraction = 0.0
        self.curve = CurveProgress()


@dataclass(kw_only=True)
class TrainingState:
    network: Network
    progress: TrainingProgress = field(default_factory=lambda: TrainingProgress(used_sample_indices=set()))
    backbone_is_unchanged: bool = True  # since `TrainingContext.frozen_backbone` exported it
    resumed_tensors: Mapping[str, Tensor] = field(default_factory=dict)  # the state of the interrupted stage
    retained_tensors: dict[str, Tensor] = field(default_factory=dict)  # saved in every checkpoint, by checkpoint key
    cached_views: CachedViews | None = None  # shared by the stages that train on cached features

    @classmethod
    def from_checkpoint(cls, network: Network, checkpoint: Checkpoint) -> TrainingState:
        tensors = checkpoint.tensors
        return cls(
            network=network,
            progress=TrainingProgress.from_checkpoint(checkpoint),
            resumed_tensors=tensors,
            retained_tensors={key: tensor for key, tensor in tensors.items() if key.startswith(RETAINED_KEY_PREFIX)},
        )

    def retain_tensors(self, group: str, tensors: Mapping[str, Tensor]) -> None:
        """Store copies of `tensors` under the name `group`, for a later step or stage."""
        for name, tensor in tensors.items():
            self.retained_tensors[f"{RETAINED_KEY_PREFIX}{group}/{name}"] = tensor.detach().to("cpu", copy=True)

    def get_retained_tensors(self, group: str) -> dict[str, Tensor]:
        """Return the tensors of `group`, or none if it was not stored."""
        prefix = f"{RETAINED_KEY_PREFIX}{group}/"
        return {
            key.removeprefix(prefix): value for key, value in self.retained_tensors.items() if key.startswith(prefix)
        }

    def compute_epoch(self, context: TrainingContext) -> float:
        """Return the passes over the training samples so far, in all stages."""
        return self.progress.trained_image_count / len(context.train_samples)

    def describe_weights(self, context: TrainingContext) -> WeightsOrigin:
        """Return the origin of the network's current weights."""
        stage = context.plan.stages[self.progress.stage_index]
        return WeightsOrigin(stage=stage.name, step=self.progress.step, epoch=round(self.compute_epoch(context), 2))

    def get_row_fields(self, context: TrainingContext) -> dict[str, float]:
        """Return the keys that the loss rows and the validation curve rows of `metrics.jsonl` have in common."""
        fields = {"epoch": round(self.compute_epoch(context), 2), "seconds": round(context.timer.elapsed_seconds, 1)}
        if context.plan.stages[self.progress.stage_index].name == FOLD_STAGE:
            fields["fold"] = self.progress.stage_index + 1
        return fields

    def send_event(self, context: TrainingContext, event_type: type[TrainingEvent], **fields: Any) -> None:
        """Call `on_progress` on rank 0, and record on every rank whether it raised `StopTraining`."""
        if context.on_progress:
            is_stopped = context.distributed.run_on_main_and_broadcast(
                lambda: self._call_on_progress(context, event_type, **fields)
            )
            self.progress.is_stopped |= is_stopped

    def _call_on_progress(self, context: TrainingContext, event_type: type[TrainingEvent], **fields: Any) -> bool:
        assert context.on_progress
        step = self.progress.trained_image_count // context.plan.batch_size
        epoch = self.compute_epoch(context)
        try:
            context.on_progress(event_type(step=step, epoch=epoch, seconds=context.timer.elapsed_seconds, **fields))
        except StopTraining:
            return True
        return False

    def save_checkpoint(self, context: TrainingContext, stage_tensors: Mapping[str, Tensor] = {}) -> None:
        """On rank 0, write the network, the progress, and the tensors that the current stage needs to resume."""
        if not context.distributed.is_main_process:
            return
        self.progress.elapsed_seconds = context.timer.elapsed_seconds
        metadata = {PROGRESS_METADATA_KEY: msgspec.json.encode(self.progress).decode()}
        tensors = {**self.retained_tensors, **stage_tensors}
        save_checkpoint(context.run_directory.checkpoint_path, context.card, self.network, tensors, metadata)
        context.run_directory.write_metrics(self.progress.history)

    def save_checkpoint_if_due(
        self, context: TrainingContext, interval_seconds: float, get_stage_tensors: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        """Save a checkpoint if the last one, or else the start of the run, is at least `interval_seconds` old."""
        is_due = context.timer.elapsed_seconds - self.progress.elapsed_seconds >= interval_seconds
        if is_due and context.distributed.is_main_process:
            self.save_checkpoint(context, get_stage_tensors())
