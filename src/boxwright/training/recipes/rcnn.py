"""The recipe of R-CNN: fine-tuning on warped proposals, then SVMs, then ridge regression.

Girshick et al., "Rich feature hierarchies for accurate object detection and semantic segmentation", 2014.
"""

import math

from msgspec.structs import replace

from boxwright.artifacts.card import PreprocessConfig
from boxwright.models.rcnn import RcnnHead, RcnnOptions
from boxwright.nn.backbones.base import Backbone
from boxwright.proposals.modes import MAX_SEARCH_SIZE
from boxwright.training.context import TrainingContext
from boxwright.training.loaders.batch import BatchLoader
from boxwright.training.loaders.crop_loader import CropLoader
from boxwright.training.loaders.region_targets import DEFAULT_PROPOSAL_COUNT
from boxwright.training.planning.budget import (
    MIN_SLOW_MODEL_VAL_COUNT,
    SELECTIVE_SEARCH_SECONDS,
    PlanRequest,
    append_linear_stages,
    reserve_validation_time,
)
from boxwright.training.planning.input_size import compute_canvas_size
from boxwright.training.planning.plan import NETWORK_STAGE, RIDGE_STAGE, SVM_STAGE, TrainingPlan
from boxwright.training.planning.profiling import PixelLatency
from boxwright.training.recipes.base import LearningRates
from boxwright.training.recipes.external_proposals import ExternalProposalRecipe

BACKBONE_LR_FACTOR = 0.3  # Classifying a crop is close to the backbone's pretraining task.
CROP_SIZES = (96, 128, 160, 224)
EPOCH_BUDGET_PROPOSAL_COUNT = 500
TARGET_CROPS_PER_IMAGE = 15  # over all of fine-tuning; the crop size is reduced to reach it
MIN_TOTAL_CROP_COUNT = 12_000
MAX_PREDICTION_SECONDS = 2.0  # for the crops of one image
MAX_VALIDATION_FRACTION = 0.2  # of the budget, for the minimum number of validation images
MIN_PROPOSAL_COUNT = 200
TARGET_PROPOSAL_COUNT = 1000  # Half as many lose a tenth of the recall, so the crop size is reduced to reach it.


class RcnnRecipe(ExternalProposalRecipe[RcnnOptions]):
    supports_feature_distillation = False
    supports_mosaic = False  # A mosaic would add only seams to the crop of one proposal.

    def __init__(self, head: RcnnHead) -> None:
        self.options = head.options
        self._has_gradient_stage = head.has_gradient_stage

    def create_plan(self, request: PlanRequest) -> TrainingPlan:
        # Selective search ranks small boxes last, so they need more proposals whatever the budget.
        min_proposal_count = TARGET_PROPOSAL_COUNT if request.objects.has_small_objects else MIN_PROPOSAL_COUNT
        if request.config.minutes:
            latency = request.profiler.measure_pixel_latency(CROP_SIZES[0])
            remaining_seconds = request.compute_remaining_seconds()
            crop_size = self.options.crop or _select_crop_size(latency, remaining_seconds, len(request.samples))
            seconds_per_crop = latency.prediction * crop_size**2
            affordable_count = _count_affordable_proposals(seconds_per_crop, remaining_seconds)
            proposal_count = self.options.proposals or max(affordable_count, min_proposal_count)
            val_count, training_seconds = reserve_validation_time(
                remaining_seconds,
                proposal_count * seconds_per_crop + SELECTIVE_SEARCH_SECONDS,
                request.val_count,
                min_count=MIN_SLOW_MODEL_VAL_COUNT,
                parity_cost=1,
            )
            seconds_per_image = latency.network_step * crop_size**2 * self.options.examples
            stage = request.create_timed_stage(NETWORK_STAGE, training_seconds, seconds_per_image)
        else:
            crop_size = self.options.crop or CROP_SIZES[0]
            proposal_count = self.options.proposals or max(EPOCH_BUDGET_PROPOSAL_COUNT, min_proposal_count)
            val_count = request.val_count
            stage = request.create_epoch_stage(NETWORK_STAGE)

        size = request.config.size or MAX_SEARCH_SIZE
        plan = TrainingPlan(
            size=size,
            canvas=compute_canvas_size(request.samples, size, 1),
            batch_size=request.batch_size,
            bfloat16=request.bfloat16,
            val_count=val_count,
            stages=(stage,),
            crop_size=crop_size,
            proposal_count=proposal_count,
        )
        linear_stage_names = []
        if self.options.classifier == "svm":
            linear_stage_names.append(SVM_STAGE)
        if self.options.regression:
            linear_stage_names.append(RIDGE_STAGE)
        return append_linear_stages(
            plan, linear_stage_names, request.timer.elapsed_seconds, keep_gradient_stages=self._has_gradient_stage
        )

    def create_preprocess_config(self, plan: TrainingPlan, backbone: Backbone) -> PreprocessConfig:
        config = super().create_preprocess_config(plan, backbone)
        return replace(config, multiple=1, crop=plan.crop_size, context=self.options.context)

    def get_learning_rates(self, backbone: Backbone, *, is_pretrained: bool, is_head_trained: bool) -> LearningRates:
        rates = super().get_learning_rates(backbone, is_pretrained=is_pretrained, is_head_trained=is_head_trained)
        return rates._replace(backbone=rates.backbone * BACKBONE_LR_FACTOR) if is_pretrained else rates

    def create_loader(self, context: TrainingContext) -> BatchLoader:
        return CropLoader(
            super().create_loader(context),
            preprocess_config=context.card.views,
            sampler_config=self.options.sampler_config,
            seed=context.config.seed,
        )


def _select_crop_size(latency: PixelLatency, remaining_seconds: float, image_count: int) -> int:
    """Return the largest crop size at which both fine-tuning, in half of the time, and prediction are fast enough."""
    crop_count = max(TARGET_CROPS_PER_IMAGE * image_count, MIN_TOTAL_CROP_COUNT)
    max_training_area = remaining_seconds / 2 / crop_count / latency.network_step
    max_prediction_area = MAX_PREDICTION_SECONDS / TARGET_PROPOSAL_COUNT / latency.prediction
    max_size = math.sqrt(min(max_training_area, max_prediction_area))
    return max((size for size in CROP_SIZES if size <= max_size), default=CROP_SIZES[0])


def _count_affordable_proposals(seconds_per_crop: float, remaining_seconds: float) -> int:
    prediction_count = 2 * MIN_SLOW_MODEL_VAL_COUNT  # The precision parity check predicts each image again.
    affordable_seconds = MAX_VALIDATION_FRACTION * remaining_seconds / prediction_count - SELECTIVE_SEARCH_SECONDS
    affordable_count = int(min(affordable_seconds, MAX_PREDICTION_SECONDS) / seconds_per_crop)
    return min(affordable_count, DEFAULT_PROPOSAL_COUNT)
