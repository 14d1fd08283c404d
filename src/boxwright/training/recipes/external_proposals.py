"""The common part of the recipes whose proposals come from selective search."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec.structs import replace

from boxwright.artifacts.card import PreprocessConfig
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.roi_heads import ExternalProposalOptions
from boxwright.training.loaders.region_targets import DEFAULT_PROPOSAL_COUNT, attach_proposals
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.plan import RIDGE_STAGE, SVM_STAGE, TrainingPlan
from boxwright.training.recipes.base import LinearStage, PreparedSamples, Recipe, SampleRequest
from boxwright.training.recipes.linear_fit import fit_box_ridge, fit_svms

MAX_SEARCH_FRACTION = 0.35  # of the budget


class ExternalProposalRecipe[Options: ExternalProposalOptions](Recipe):
    linear_stages: ClassVar[Mapping[str, LinearStage]] = {SVM_STAGE: fit_svms, RIDGE_STAGE: fit_box_ridge}
    options: Options

    def prepare_samples(self, samples: list[TrainingSample], request: SampleRequest) -> PreparedSamples:
        samples = super().prepare_samples(samples, request).samples
        proposal_count = self.options.proposals or DEFAULT_PROPOSAL_COUNT
        is_deadline_exceeded = request.timer.create_deadline(MAX_SEARCH_FRACTION * request.budget_seconds)
        return PreparedSamples(
            attach_proposals(samples, self.options.search, proposal_count, request.distributed, is_deadline_exceeded)
        )

    def create_preprocess_config(self, plan: TrainingPlan, backbone: Backbone) -> PreprocessConfig:
        config = super().create_preprocess_config(plan, backbone)
        return replace(config, search=self.options.search, proposals=plan.proposal_count)
