"""The interface between the trainer and a family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, NamedTuple

from boxwright.artifacts.card import PreprocessConfig
from boxwright.nn.backbones.base import Backbone
from boxwright.training.context import TrainingContext, TrainingState
from boxwright.training.distributed.process_group import SINGLE_PROCESS, DistributedContext
from boxwright.training.loaders.batch import BatchLoader
from boxwright.training.loaders.device_loader import DeviceImageLoader, can_load_on_device
from boxwright.training.loaders.image_loader import ImageLoader
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.loaders.tiling import split_into_tiles
from boxwright.training.planning.budget import PlanRequest
from boxwright.training.planning.input_size import compute_canvas_size
from boxwright.training.planning.plan import TrainingPlan
from boxwright.training.timer import BudgetTimer

HEAD_LR = 5e-3
TRAINED_HEAD_LR_FACTOR = 0.2  # for a head that an earlier stage has trained

type LinearStage = Callable[[TrainingContext, TrainingState], None]


class LearningRates(NamedTuple):
    """Peak learning rates."""

    head: float
    backbone: float


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """The inputs of `Recipe.prepare_samples`, apart from the samples."""

    tile_size: int  # 0 for no tiling
    timer: BudgetTimer
    budget_seconds: float
    distributed: DistributedContext = SINGLE_PROCESS


@dataclass(frozen=True)
class PreparedSamples:
    samples: list[TrainingSample]
    statistics: Mapping[str, int] = field(default_factory=dict)  # added to the card's `about`


class Recipe(ABC):
    """A family's training procedure. The trainer calls the methods in the order of their definition."""

    supports_feature_distillation = True
    supports_mosaic = True
    has_fixed_grid = False  # The head's grid spans the view, so cropping a view changes the object scale.
    # The closed-form stages that `create_plan` may name. They run on rank 0.
    linear_stages: ClassVar[Mapping[str, LinearStage]] = {}

    def prepare_samples(self, samples: list[TrainingSample], request: SampleRequest) -> PreparedSamples:
        """Convert the training images to the samples that the head trains on."""
        if request.tile_size:
            samples = split_into_tiles(samples, request.tile_size)
        return PreparedSamples(samples)

    @abstractmethod
    def create_plan(self, request: PlanRequest) -> TrainingPlan:
        """Choose the input size and divide the budget between the stages."""

    def create_preprocess_config(self, plan: TrainingPlan, backbone: Backbone) -> PreprocessConfig:
        """Return the preprocessing that gives prediction the same inputs as training."""
        return PreprocessConfig(size=plan.size, multiple=backbone.size_divisor, fixed=backbone.has_fixed_size)

    def get_learning_rates(self, backbone: Backbone, *, is_pretrained: bool, is_head_trained: bool) -> LearningRates:
        """Return the learning rates of the network stage."""
        if backbone.from_scratch_lr is not None:
            return LearningRates(head=backbone.from_scratch_lr, backbone=backbone.from_scratch_lr)
        head_lr = HEAD_LR * TRAINED_HEAD_LR_FACTOR if is_head_trained else HEAD_LR
        return LearningRates(head=head_lr, backbone=backbone.fine_tuning_lr if is_pretrained else head_lr / 2)

    def create_loader(self, context: TrainingContext) -> BatchLoader:
        """Return the loader of a stage that trains on images."""
        plan = context.plan
        create_loader: Callable[..., BatchLoader] = partial(ImageLoader, teacher_features=context.teacher_features)
        if not context.teacher_features and can_load_on_device(context.train_samples, plan.size, context.device):
            create_loader = partial(DeviceImageLoader, device=context.device)
        return create_loader(
            context.train_samples,
            input_size=plan.size,
            canvas_size=plan.canvas,
            final_canvas_size=compute_canvas_size(context.train_samples, plan.size, context.card.views.multiple),
            batch_size=plan.batch_size,
            augmentations=[name for name in context.config.augmentations if name != "mosaic" or self.supports_mosaic],
            seed=context.config.seed,
            distributed=context.distributed,
        )
