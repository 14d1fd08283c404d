"""The stage runner and the gradient stages. Linear stages belong to the recipes."""

import logging
import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from boxwright.models.checkpoint import load_checkpoint, restore_network
from boxwright.nn.network import Network
from boxwright.training.context import TrainingContext, TrainingState
from boxwright.training.cross_validation import average_fold_heads, train_fold
from boxwright.training.devices.selection import get_resident_budget_bytes
from boxwright.training.ema import ModelEma
from boxwright.training.few_shot import fit_discriminant
from boxwright.training.loaders.batch import BatchLoader
from boxwright.training.loaders.cached_views import CachedViews, extract_views
from boxwright.training.loaders.feature_loader import CPU, FeatureLoader
from boxwright.training.loop import run_training_loop
from boxwright.training.planning.plan import FOLD_STAGE, HEAD_STAGE
from boxwright.training.recipes.base import HEAD_LR, Recipe
from boxwright.training.step import TrainingStep
from boxwright.training.validation import ValidationCurve, detect_with_network, evaluate_detections

log = logging.getLogger(__name__)

MAX_EXTRACTION_FRACTION = 0.75  # of the head stage, in case the machine is slower than it was when profiled


def run_stages(recipe: Recipe, context: TrainingContext, state: TrainingState) -> None:
    """Run the plan's remaining stages, and save the weights and a checkpoint after each."""

    def save_weights() -> None:
        context.run_directory.write_weights(context.card, state.network)

    while state.progress.stage_index < len(context.plan.stages):
        stage = context.plan.stages[state.progress.stage_index]
        if stage.name in recipe.linear_stages:  # Even after a stop: the model cannot predict without them.
            if context.distributed.is_main_process:
                stage_context = _advance_deadline(context, state) if state.progress.is_stopped else context
                recipe.linear_stages[stage.name](stage_context, state)
        elif state.progress.is_stopped:
            log.debug("Skipping the stage '%s'.", stage.name)
        elif stage.name == FOLD_STAGE:
            train_fold(context, state, partial(_fit_head, recipe, context, state))
        elif stage.name == HEAD_STAGE:
            train_head(recipe, context, state)
        else:
            train_network(recipe, context, state)
        context.distributed.run_on_main_and_broadcast(save_weights)
        state.progress.previous_stage_end = state.describe_weights(context)
        state.progress.advance_stage()
        state.save_checkpoint(context)


def _advance_deadline(context: TrainingContext, state: TrainingState) -> TrainingContext:
    """Give the current stage its planned duration from now, instead of all the time that a stop has left unused."""
    stages = list(context.plan.stages)
    index = state.progress.stage_index
    previous_deadline = stages[index - 1].deadline_seconds
    deadline = stages[index].deadline_seconds
    if previous_deadline and deadline:
        new_deadline = context.timer.elapsed_seconds + deadline - previous_deadline
        stages[index] = structs.replace(stages[index], deadline_seconds=min(new_deadline, deadline))
    return replace(context, plan=structs.replace(context.plan, stages=tuple(stages)))


def train_head(recipe: Recipe, context: TrainingContext, state: TrainingState) -> None:
    """Train the head on every training image, starting from the average of the folds' heads if there are any."""
    if context.fold_samples and state.progress.step == 0:
        average_fold_heads(context, state)
    curve = _create_curve(context, state, uses_feature_cache=context.plan.cached_view_count > 0)
    curve.keep_best_weights(_fit_head(recipe, context, state, (), curve))


def _create_curve(context: TrainingContext, state: TrainingState, *, uses_feature_cache: bool) -> ValidationCurve:
    samples = context.val_samples if context.plan.has_validation_curve else ()
    return ValidationCurve(context, state, samples, uses_feature_cache=uses_feature_cache)


def _fit_head(
    recipe: Recipe,
    context: TrainingContext,
    state: TrainingState,
    excluded_paths: Collection[Path],
    curve: ValidationCurve,
) -> ModelEma:
    """Train the head on the features of the frozen backbone: cached, or else computed in each step."""
    loader: BatchLoader
    if context.plan.cached_view_count:
        state.cached_views = state.cached_views or _extract_training_views(context, state)
        views = state.cached_views.exclude_images(excluded_paths)
        fit_discriminant(state.network, views)
        loader = FeatureLoader(
            views,
            context.train_samples,
            size_divisor=state.network.backbone.size_divisor,
            batch_size=context.plan.batch_size,
            seed=context.config.seed,
            has_fixed_grid=recipe.has_fixed_grid,
            device=context.device if context.device.type == "cuda" else CPU,
            max_resident_bytes=get_resident_budget_bytes(context.device),
            distributed=context.distributed,
        )
    else:
        fit_discriminant(state.network, None)
        loader = recipe.create_loader(context)
    training_step = TrainingStep(
        state.network,
        context.device,
        context.config.learning_rate or HEAD_LR,
        bfloat16=context.plan.bfloat16,
        distributed=context.distributed,
    )
    run_training_loop(context, state, training_step, loader, curve)
    return training_step.ema


def _extract_training_views(context: TrainingContext, state: TrainingState) -> CachedViews:
    plan = context.plan
    deadline_seconds = plan.stages[state.progress.stage_index].deadline_seconds or math.inf
    extraction_seconds = MAX_EXTRACTION_FRACTION * (deadline_seconds - context.timer.elapsed_seconds)
    return extract_views(
        context.feature_cache,
        context.train_samples,
        view_count=plan.cached_view_count,
        input_size=plan.size,
        size_divisor=state.network.backbone.size_divisor,
        augmentations=context.config.augmentations,
        min_view_count=len(context.train_samples) if context.fold_samples else 1,
        distributed=context.distributed,
        is_deadline_exceeded=context.timer.create_deadline(extraction_seconds),
    )


def train_network(recipe: Recipe, context: TrainingContext, state: TrainingState) -> None:
    """Train the backbone and the head on images. After a head stage, keep whichever model has the higher AP."""
    backbone = state.network.backbone
    is_head_trained = state.progress.stage_index > 0
    backbone.has_unmodified_weights &= backbone.has_adapters
    fit_discriminant(state.network, None)
    if not context.config.pretrained:
        backbone.requires_grad_(True)
    elif state.network.head.fine_tunes_backbone:
        backbone.unfreeze_layers()
    rates = recipe.get_learning_rates(
        backbone, is_pretrained=context.config.pretrained, is_head_trained=is_head_trained
    )
    rate_factor = 1.0
    if context.config.learning_rate:
        first_rates = recipe.get_learning_rates(
            backbone, is_pretrained=context.config.pretrained, is_head_trained=False
        )
        rate_factor = context.config.learning_rate / first_rates.head
    training_step = TrainingStep(
        state.network,
        context.device,
        rate_factor * rates.head,
        rate_factor * rates.backbone,
        bfloat16=context.plan.bfloat16,
        distills=bool(context.teacher_features),
        distributed=context.distributed,
    )
    curve = _create_curve(context, state, uses_feature_cache=False)
    run_training_loop(context, state, training_step, recipe.create_loader(context), curve)
    frozen_weights = state.progress.selected_weights or state.progress.previous_stage_end
    state.progress.selected_weights = None
    curve.keep_best_weights(training_step.ema)

    if is_head_trained and context.val_samples:
        frozen_network = restore_network(load_checkpoint(context.run_directory.weights_path)).to(context.device)
        frozen_ap = _compute_validation_ap(context, frozen_network)
        fine_tuned_ap = _compute_validation_ap(context, state.network)
        log.info(
            "AP is %.3f with the backbone frozen and %.3f with it fine-tuned; keeping the better model.",
            frozen_ap,
            fine_tuned_ap,
        )
        if frozen_ap >= fine_tuned_ap:
            state.network = frozen_network
            state.progress.selected_weights = frozen_weights
            return
    state.backbone_is_unchanged = False


def _compute_validation_ap(context: TrainingContext, network: Network) -> float:
    detections = detect_with_network(context, network, context.val_samples)
    return evaluate_detections(context, context.val_samples, detections)["AP"] or 0.0
