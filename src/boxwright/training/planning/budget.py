"""Allocation of the time budget to validation and to the training stages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from msgspec.structs import replace

from boxwright.artifacts.card import MAX_INPUT_SIZE
from boxwright.nn.backbones.base import Backbone
from boxwright.training.config import TrainingConfig
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.object_statistics import ObjectStatistics
from boxwright.training.planning.plan import FOLD_STAGE, RIDGE_STAGE, SVM_STAGE, StagePlan, TrainingPlan
from boxwright.training.planning.profiling import Profiler
from boxwright.training.timer import BudgetTimer

IMAGES_PER_DEFAULT_MINUTE = 90
MIN_DEFAULT_MINUTES = 3
MAX_DEFAULT_MINUTES = 30
EXPORT_SECONDS = 5.0
LINKING_SECONDS = 6.0  # to link a model to its published backbone, and to load the result
SELECTIVE_SEARCH_SECONDS = 0.15  # per image, including the pooling of its proposals
VALIDATION_FRACTION = 0.09
MIN_VAL_COUNT = 16
MIN_SLOW_MODEL_VAL_COUNT = 8  # for a model that takes seconds per image
PARITY_IMAGE_COUNT = 16  # validation images that are predicted in every precision
MIN_TRAINING_FRACTION = 0.25  # of the remaining time, however slow validation is
LINEAR_STAGE_FRACTIONS = {SVM_STAGE: 0.3, RIDGE_STAGE: 0.12}  # of the training time
DEFAULT_CPU_BATCH_SIZE = 8  # for up to two processes
FOLD_COUNT = 3
FOLD_STEP_FRACTION = 0.2  # of the head's steps, for each fold
# In a shorter run the folds' heads would be too undertrained to stand for the final one.
MIN_FOLD_STEP_COUNT = 50
MIN_CROSS_VALIDATION_MINUTES = 1.5
CROSS_VALIDATION_STEP_COUNT = 400  # in all; for a budget in minutes, the input size is reduced to approach it
CROSS_VALIDATION_PARITY_IMAGE_COUNT = 8  # training images, since none is held out


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """The inputs of a planner."""

    config: TrainingConfig
    samples: Sequence[TrainingSample]
    val_count: int  # inputs that a full validation predicts: images, or their tiles
    backbone: Backbone
    profiler: Profiler  # used only for a budget in minutes, so that a plan in epochs is the same on every machine
    timer: BudgetTimer
    caches_features: bool = False  # The backbone is frozen, and the head trains on its cached features.
    cache_budget_bytes: float = math.inf
    max_input_size: int = MAX_INPUT_SIZE  # the largest whose latency is acceptable
    has_trained_head: bool = False  # The run starts from a model of its own family.
    cross_validates: bool = False  # The plan must consist of a head stage.
    has_accelerator: bool = False
    bfloat16: bool = False
    world_size: int = 1

    @property
    def batch_size(self) -> int:
        """The total over all processes. The default grows with the process count, beyond two."""
        per_process = 8 if self.has_accelerator else DEFAULT_CPU_BATCH_SIZE // 2
        return self.config.batch_size or per_process * max(self.world_size, 2)

    @cached_property
    def objects(self) -> ObjectStatistics:
        return ObjectStatistics.from_samples(self.samples)

    def compute_remaining_seconds(self, export_seconds: float = EXPORT_SECONDS) -> float:
        """Return the time that remains for training and validation: infinite for a budget in epochs."""
        reserved_seconds = export_seconds + estimate_linking_seconds(self.backbone)
        return max(self.config.budget_seconds - self.timer.elapsed_seconds - reserved_seconds, 1.0)

    def create_epoch_stage(self, name: str) -> StagePlan:
        """Plan a gradient stage that runs for `config.epochs`."""
        image_count = (self.config.epochs or 1) * len(self.samples)
        return StagePlan(name=name, step_count=math.ceil(image_count / self.batch_size), deadline_seconds=None)

    def create_timed_stage(
        self, name: str, seconds: float, seconds_per_image: float, *, start_seconds: float = 0.0
    ) -> StagePlan:
        """Plan a gradient stage that starts `start_seconds` from now and runs for `seconds`."""
        return StagePlan(
            name=name,
            step_count=max(round(seconds / seconds_per_image / self.batch_size), 1),
            deadline_seconds=self.timer.elapsed_seconds + start_seconds + seconds,
        )


def estimate_linking_seconds(backbone: Backbone) -> float:
    """Return the time that saving takes beyond the usual, if the model will refer to the published backbone."""
    return LINKING_SECONDS if backbone.published_weights else 0.0


def compute_default_minutes(image_count: int) -> int:
    """Return the budget of a run that was given neither `minutes` nor `epochs`."""
    return min(max(round(image_count / IMAGES_PER_DEFAULT_MINUTE), MIN_DEFAULT_MINUTES), MAX_DEFAULT_MINUTES)


def reserve_validation_time(
    remaining_seconds: float, seconds_per_image: float, available_count: int, *, min_count: int, parity_cost: float
) -> tuple[int, float]:
    """Return how many images to validate on, and the seconds that then remain for training.

    `parity_cost` is the extra time per image of the precision parity check, in units of `seconds_per_image`.
    """
    affordable_count = int(VALIDATION_FRACTION * remaining_seconds / seconds_per_image)
    val_count = min(available_count, max(affordable_count, min_count))
    validation_seconds = (val_count + parity_cost * min(val_count, PARITY_IMAGE_COUNT)) * seconds_per_image
    return val_count, max(remaining_seconds - validation_seconds, MIN_TRAINING_FRACTION * remaining_seconds)


def can_afford_folds(config: TrainingConfig, image_count: int) -> bool:
    """Return whether the budget of a run on a CPU suffices for cross-validation. The default budget does."""
    if config.epochs:
        step_count = config.epochs * image_count / (config.batch_size or DEFAULT_CPU_BATCH_SIZE)
        return FOLD_STEP_FRACTION * step_count >= MIN_FOLD_STEP_COUNT
    return config.budget_seconds >= 60 * MIN_CROSS_VALIDATION_MINUTES


def insert_fold_stages(plan: TrainingPlan, image_count: int) -> TrainingPlan:
    """Divide a plan's only stage, the head stage, between the folds and the final head."""
    (head_stage,) = plan.stages
    fold_step_count = max(round(FOLD_STEP_FRACTION * head_stage.step_count), 1)
    fold_stages = [replace(head_stage, name=FOLD_STAGE, step_count=fold_step_count) for _ in range(FOLD_COUNT)]
    final_stage = replace(head_stage, step_count=max(head_stage.step_count - FOLD_COUNT * fold_step_count, 1))
    return replace(plan, stages=(*fold_stages, final_stage), cached_view_count=max(plan.cached_view_count, image_count))


def append_linear_stages(
    plan: TrainingPlan, names: Sequence[str], start_seconds: float, *, keep_gradient_stages: bool = True
) -> TrainingPlan:
    """Add the linear stages `names`, which take their time from the gradient stages that begin at `start_seconds`."""
    fractions = [LINEAR_STAGE_FRACTIONS[name] for name in names]
    if not keep_gradient_stages:
        fractions = [fraction / sum(fractions) for fraction in fractions]
    gradient_fraction = 1 - sum(fractions)

    def scale_deadline(stage: StagePlan, fraction: float) -> float | None:
        if stage.deadline_seconds is None:
            return None
        return start_seconds + fraction * (stage.deadline_seconds - start_seconds)

    stages = []
    if keep_gradient_stages:
        for stage in plan.stages:
            step_count = stage.step_count
            if stage.deadline_seconds is not None:
                step_count = max(round(step_count * gradient_fraction), 1)
            stages.append(
                replace(stage, step_count=step_count, deadline_seconds=scale_deadline(stage, gradient_fraction))
            )
    for name, cumulative_fraction in zip(names, accumulate(fractions), strict=True):
        deadline_seconds = scale_deadline(plan.stages[-1], gradient_fraction + cumulative_fraction)
        stages.append(StagePlan(name=name, step_count=0, deadline_seconds=deadline_seconds))
    return replace(plan, stages=tuple(stages))
