"""The recipe of Fast R-CNN: full images with selective search proposals, then optionally ridge regression."""

from msgspec.structs import replace

from boxwright.models.fast_rcnn import FastRcnnHead, FastRcnnOptions
from boxwright.training.loaders.region_targets import DEFAULT_PROPOSAL_COUNT
from boxwright.training.planning.budget import SELECTIVE_SEARCH_SECONDS, PlanRequest, append_linear_stages
from boxwright.training.planning.plan import RIDGE_STAGE, TrainingPlan
from boxwright.training.recipes.external_proposals import ExternalProposalRecipe
from boxwright.training.recipes.full_image import create_full_image_plan

PREDICTION_PROPOSAL_COUNT = 1000


class FastRcnnRecipe(ExternalProposalRecipe[FastRcnnOptions]):
    def __init__(self, head: FastRcnnHead) -> None:
        self.options = head.options
        self._min_step_count = head.min_step_count

    def create_plan(self, request: PlanRequest) -> TrainingPlan:
        plan = create_full_image_plan(
            request, min_step_count=self._min_step_count, proposal_seconds=SELECTIVE_SEARCH_SECONDS
        )
        # Selective search ranks small boxes last.
        proposal_count = DEFAULT_PROPOSAL_COUNT if request.objects.has_small_objects else PREDICTION_PROPOSAL_COUNT
        plan = replace(plan, proposal_count=self.options.proposals or proposal_count)
        if self.options.joint:
            return plan
        return append_linear_stages(plan, [RIDGE_STAGE], request.timer.elapsed_seconds)
