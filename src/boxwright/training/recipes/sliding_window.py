"""The recipe of the sliding window and OverFeat: the image pyramid follows the objects' sizes and shapes."""

import logging
import math

from msgspec.structs import replace

from boxwright.artifacts.card import PreprocessConfig
from boxwright.errors import format_parameter
from boxwright.images.transforms import round_up_to_multiple
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.windows import WindowHead
from boxwright.training.context import TrainingContext
from boxwright.training.loaders.batch import BatchLoader
from boxwright.training.loaders.window_loader import WindowLoader
from boxwright.training.planning.budget import (
    EXPORT_SECONDS,
    MIN_SLOW_MODEL_VAL_COUNT,
    PlanRequest,
    reserve_validation_time,
)
from boxwright.training.planning.input_size import compute_canvas_size
from boxwright.training.planning.plan import NETWORK_STAGE, TrainingPlan
from boxwright.training.planning.pyramid import (
    LEVEL_SIZE_LIMIT,
    MOBILE_LEVEL_SIZE_LIMIT,
    compute_required_level_size,
    select_pyramid,
)
from boxwright.training.recipes.base import Recipe

log = logging.getLogger(__name__)

MAX_MOBILE_PARAMETER_COUNT = 5_000_000
EXPORTED_PARAMETERS_PER_SECOND = 2_000_000  # including quantization and compilation


class SlidingWindowRecipe(Recipe):
    supports_feature_distillation = False

    def __init__(self, head: WindowHead) -> None:
        self._geometry = head.windows

    def create_plan(self, request: PlanRequest) -> TrainingPlan:
        geometry = self._geometry
        size_divisor = request.backbone.size_divisor
        parameter_count = sum(parameter.numel() for parameter in request.backbone.parameters())
        aspect_ratios = geometry.aspect_ratios or request.objects.select_aspect_ratios()
        size_limit = MOBILE_LEVEL_SIZE_LIMIT if parameter_count <= MAX_MOBILE_PARAMETER_COUNT else LEVEL_SIZE_LIMIT
        max_size = size_limit.get_max_size(len(aspect_ratios))
        size, pyramid = select_pyramid(request.objects, geometry, max_size, request.config.size)
        required_size = math.floor(compute_required_level_size(request.objects, geometry.object_size))
        if size < required_size:
            log.warning(
                "At %d px, the pyramid misses the small objects. Use %s, or a %s of at least %d.",
                size,
                format_parameter("tile"),
                format_parameter("size"),
                required_size,
            )
        canvas_size = round_up_to_multiple(geometry.window_size + geometry.object_size / 2, size_divisor)

        if request.config.minutes:
            latency = request.profiler.measure_pixel_latency(canvas_size)
            level_sizes = [compute_canvas_size(request.samples, size * scale, size_divisor) for scale in pyramid]
            pixels_per_image = len(aspect_ratios) * sum(map(math.prod, level_sizes))
            val_count, training_seconds = reserve_validation_time(
                request.compute_remaining_seconds(EXPORT_SECONDS + parameter_count / EXPORTED_PARAMETERS_PER_SECOND),
                latency.prediction * pixels_per_image,
                request.val_count,
                min_count=MIN_SLOW_MODEL_VAL_COUNT,
                parity_cost=1,
            )
            stage = request.create_timed_stage(NETWORK_STAGE, training_seconds, latency.network_step * canvas_size**2)
        else:
            val_count = request.val_count
            stage = request.create_epoch_stage(NETWORK_STAGE)
        return TrainingPlan(
            size=size,
            canvas=(canvas_size, canvas_size),
            batch_size=request.batch_size,
            bfloat16=request.bfloat16,
            val_count=val_count,
            stages=(stage,),
            pyramid=pyramid,
            aspects=aspect_ratios,
        )

    def create_preprocess_config(self, plan: TrainingPlan, backbone: Backbone) -> PreprocessConfig:
        return replace(
            super().create_preprocess_config(plan, backbone),
            pyramid=plan.pyramid,
            aspects=plan.aspects,
            window=self._geometry.window_size,
            crop_stride=self._geometry.stride if self._geometry.is_tight else 0,
        )

    def create_loader(self, context: TrainingContext) -> BatchLoader:
        return WindowLoader(
            context.train_samples,
            plan=context.plan,
            windows=self._geometry,
            augmentations=context.config.augmentations,
            seed=context.config.seed,
            distributed=context.distributed,
        )
