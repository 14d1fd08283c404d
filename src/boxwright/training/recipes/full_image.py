"""The recipe of YOLO and Faster R-CNN, and the planner of every head that runs once per image."""

import math

from boxwright.nn.network import Head
from boxwright.training.loaders.region_targets import attach_mask_targets
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.budget import (
    CROSS_VALIDATION_STEP_COUNT,
    MIN_VAL_COUNT,
    PlanRequest,
    reserve_validation_time,
)
from boxwright.training.planning.input_size import (
    MIN_INPUT_SIZE,
    compute_canvas_size,
    compute_crop_fraction,
    select_input_size,
)
from boxwright.training.planning.plan import HEAD_STAGE, NETWORK_STAGE, StagePlan, TrainingPlan
from boxwright.training.planning.profiling import LatencyProfile
from boxwright.training.recipes.base import PreparedSamples, Recipe, SampleRequest

CANDIDATE_SIZES = range(MIN_INPUT_SIZE, 2048, 16)
TARGET_EPOCH_COUNT = 40  # of the network stage; the input size is reduced to reach it
TRAINED_HEAD_EPOCH_COUNT = 6  # instead, for a network that already detects: it gains more from pixels than from steps
FIRST_VIEW_FRACTION = 0.35  # of the budget, to extract the features of every image once
EXTRACTION_FRACTION = 0.45  # of the budget, to extract the features of all views
CROSS_VALIDATION_EXTRACTION_FRACTION = 0.25  # instead, since four heads share the remaining time
FIRST_VIEW_OVERRUN_FACTOR = 1.4  # by which extraction may exceed that fraction in order to cover every image
MAX_VIEWS_PER_IMAGE = 12
EPOCHS_PER_VIEW = 10
FULL_MODEL_COST_FACTOR = 1.25  # predicting one image at a time, relative to extracting features concurrently
STREAMING_COST_FACTOR = 2.0  # the backbone's forward pass in PyTorch, relative to extraction in an ONNX runtime
MIN_STREAMING_GAIN = 2.0  # Features are recomputed in each step if that covers this many times what the cache holds.
FINE_TUNING_FRACTION = 0.6  # of the training time, where both stages run
MIN_FINE_TUNING_EPOCH_COUNT = 12  # With fewer, a frozen backbone makes better use of the time.
MIN_EPOCH_IMAGE_COUNT = 100
REGION_BOUND_FRACTION = 0.75  # If regions take this much of a step, a smaller input would add few steps.
MAX_COMPARISON_FRACTION = 0.2  # of the training time, to evaluate the frozen and the fine-tuned model


class FullImageRecipe(Recipe):
    def __init__(self, head: Head) -> None:
        self._has_masks = head.export_spec.has_masks
        self._min_step_count = head.min_step_count

    def prepare_samples(self, samples: list[TrainingSample], request: SampleRequest) -> PreparedSamples:
        if self._has_masks:
            samples = attach_mask_targets(samples)
        return super().prepare_samples(samples, request)

    def create_plan(self, request: PlanRequest) -> TrainingPlan:
        return create_full_image_plan(request, min_step_count=self._min_step_count)


def create_full_image_plan(
    request: PlanRequest, *, min_step_count: int = 0, allow_crops: bool = True, proposal_seconds: float = 0.0
) -> TrainingPlan:
    """Plan a head stage on cached features, a network stage, or both.

    The input size is reduced until `min_step_count` steps fit in the head stage. `proposal_seconds` is the time per
    validation image that is spent outside the network.
    """
    backbone = request.backbone
    crop_fraction = 1.0
    if allow_crops and not (request.caches_features or backbone.has_fixed_size):
        crop_fraction = compute_crop_fraction(request.samples)

    if request.cross_validates:
        min_step_count = max(min_step_count, CROSS_VALIDATION_STEP_COUNT)
    profile = None
    affordable_size = math.inf
    if request.config.minutes:
        profile = request.profiler.measure_image_latency(request.samples)
        affordable_size = _find_affordable_size(request, profile, crop_fraction, min_step_count)
    if backbone.has_fixed_size:
        size = backbone.size_divisor
    else:
        first_stage_name = HEAD_STAGE if request.caches_features else NETWORK_STAGE
        size = request.config.size or select_input_size(request.objects, first_stage_name, affordable_size)
        size = min(size, request.max_input_size)
    canvas = compute_canvas_size(request.samples, crop_fraction * size, backbone.size_divisor)

    if profile is None:
        val_count = request.val_count
        view_count, stages = _plan_epoch_stages(request, canvas)
    else:
        latency = profile.scale_to(size)
        prediction_seconds = latency.prediction * (FULL_MODEL_COST_FACTOR if request.caches_features else 1)
        val_count, training_seconds = reserve_validation_time(
            request.compute_remaining_seconds(),
            max(prediction_seconds, latency.cpu_prediction) + proposal_seconds,
            request.val_count,
            min_count=MIN_VAL_COUNT,
            parity_cost=2,  # float32 is slower than the reduced precision that was profiled
        )
        if request.caches_features:
            view_count, stages = _plan_timed_feature_stages(request, canvas, latency, training_seconds, val_count)
        else:
            view_count = 0
            seconds_per_image = latency.network_step * crop_fraction**2
            stages = [request.create_timed_stage(NETWORK_STAGE, training_seconds, seconds_per_image)]
    return TrainingPlan(
        size=size,
        canvas=canvas,
        batch_size=request.batch_size,
        bfloat16=request.bfloat16,
        cached_view_count=view_count,
        val_count=val_count,
        stages=tuple(stages),
    )


def _find_affordable_size(
    request: PlanRequest, profile: LatencyProfile, crop_fraction: float, min_step_count: int
) -> int:
    remaining_seconds = request.compute_remaining_seconds()
    image_count = len(request.samples)
    epoch_count = TRAINED_HEAD_EPOCH_COUNT if request.has_trained_head else TARGET_EPOCH_COUNT

    def is_affordable(size: int) -> bool:
        latency = profile.scale_to(crop_fraction * size)
        if not request.caches_features:
            return epoch_count * image_count * latency.network_step <= remaining_seconds
        extraction_seconds = image_count * latency.prediction
        head_step = latency.head_step + latency.region_step
        has_enough_steps = (
            min_step_count * request.batch_size * head_step <= (1 - EXTRACTION_FRACTION) * remaining_seconds
        )
        is_region_bound = latency.region_step >= REGION_BOUND_FRACTION * head_step
        return extraction_seconds <= FIRST_VIEW_FRACTION * remaining_seconds and (has_enough_steps or is_region_bound)

    return max(filter(is_affordable, CANDIDATE_SIZES), default=MIN_INPUT_SIZE)


def _count_storable_views(request: PlanRequest, canvas: tuple[int, int]) -> float:
    """Return how many views fit in the cache, which holds RGB pixels and float16 features."""
    levels = zip(request.backbone.channels, request.backbone.strides, strict=True)
    bytes_per_pixel = 3 + 2 * sum(channel_count / stride**2 for channel_count, stride in levels)
    return request.cache_budget_bytes / (bytes_per_pixel * math.prod(canvas))


def _limit_view_count(request: PlanRequest, canvas: tuple[int, int], view_count: float) -> int:
    storable_count = _count_storable_views(request, canvas)
    return max(int(min(view_count, MAX_VIEWS_PER_IMAGE * len(request.samples), storable_count)), 1)


def _plan_epoch_stages(request: PlanRequest, canvas: tuple[int, int]) -> tuple[int, list[StagePlan]]:
    """Return the number of cached views and the stages."""
    if not request.caches_features:
        return 0, [request.create_epoch_stage(NETWORK_STAGE)]
    stages = [request.create_epoch_stage(HEAD_STAGE)]
    if request.has_accelerator and not request.cross_validates:
        stages.append(request.create_epoch_stage(NETWORK_STAGE))
    if _count_storable_views(request, canvas) < len(request.samples):
        return 0, stages
    views_per_image = math.ceil((request.config.epochs or 1) / EPOCHS_PER_VIEW)
    return _limit_view_count(request, canvas, views_per_image * len(request.samples)), stages


def _plan_timed_feature_stages(
    request: PlanRequest, canvas: tuple[int, int], latency: LatencyProfile, training_seconds: float, val_count: int
) -> tuple[int, list[StagePlan]]:
    """Return the number of cached views and the stages: the head, then the network if fine-tuning is worthwhile."""
    image_count = len(request.samples)
    network_step = latency.network_step + latency.region_step
    epoch_seconds = max(image_count, MIN_EPOCH_IMAGE_COUNT) * network_step
    fine_tuning_seconds = FINE_TUNING_FRACTION * training_seconds
    is_too_short = fine_tuning_seconds <= MIN_FINE_TUNING_EPOCH_COUNT * epoch_seconds
    if request.cross_validates or (is_too_short and not request.has_accelerator):
        fine_tuning_seconds = 0.0
    frozen_seconds = training_seconds - fine_tuning_seconds

    head_step = latency.head_step + latency.region_step
    streaming_step = STREAMING_COST_FACTOR * latency.prediction + head_step
    streamable_count = min(frozen_seconds / streaming_step / MIN_STREAMING_GAIN, image_count)
    if _count_storable_views(request, canvas) < streamable_count:
        view_count = 0
        head_step = streaming_step
    else:
        extraction_fraction = CROSS_VALIDATION_EXTRACTION_FRACTION if request.cross_validates else EXTRACTION_FRACTION
        extractable_count = extraction_fraction * frozen_seconds / latency.prediction
        first_view_count = min(image_count, FIRST_VIEW_OVERRUN_FACTOR * extractable_count)
        view_count = _limit_view_count(request, canvas, max(extractable_count, first_view_count))
    extraction_seconds = view_count * latency.prediction
    head_seconds = frozen_seconds - extraction_seconds
    stages = [request.create_timed_stage(HEAD_STAGE, head_seconds, head_step, start_seconds=extraction_seconds)]
    if fine_tuning_seconds:
        # Evaluating both models costs about one training step per image.
        comparison_seconds = min(val_count * network_step, MAX_COMPARISON_FRACTION * training_seconds)
        network_seconds = fine_tuning_seconds - comparison_seconds
        stages.append(
            request.create_timed_stage(NETWORK_STAGE, network_seconds, network_step, start_seconds=frozen_seconds)
        )
    return view_count, stages
