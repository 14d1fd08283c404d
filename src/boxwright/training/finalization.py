"""The end of a run: export, precision parity check, validation, score threshold, and the final files."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from boxwright.artifacts.card import ModelCard, Precision
from boxwright.artifacts.model_file import ModelArchive
from boxwright.concurrency import get_cpu_count
from boxwright.data.dataset import Sample
from boxwright.errors import BoxwrightError
from boxwright.evaluation.precision_parity import measure_precision_parity
from boxwright.evaluation.runner import EvaluationInputs, detect_for_evaluation
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.inference.backends.selection import list_backends, select_backend
from boxwright.inference.detections import Detections
from boxwright.inference.loading import create_detector
from boxwright.metrics.results import Metrics
from boxwright.models.onnx_export import export_network, link_backbone_weights
from boxwright.nn.backbones.base import Backbone
from boxwright.onnx_graphs.precisions import add_int8_graph, set_precisions
from boxwright.report.evaluation_report import render_report
from boxwright.training.context import TrainingContext, TrainingProgress, TrainingState
from boxwright.training.cross_validation import get_out_of_fold_detections
from boxwright.training.diagnostics import collect_training_warnings, log_skipped_validation_images
from boxwright.training.distributed.detection import detect_distributed
from boxwright.training.latency_target import enforce_latency
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.loaders.tiling import split_into_tiles
from boxwright.training.planning.budget import (
    CROSS_VALIDATION_PARITY_IMAGE_COUNT,
    PARITY_IMAGE_COUNT,
    estimate_linking_seconds,
)
from boxwright.training.planning.plan import FOLD_STAGE, HEAD_STAGE
from boxwright.training.validation import report_validation

log = logging.getLogger(__name__)

# On a small validation set, the threshold with the best F1 can lie anywhere.
MIN_SCORE_THRESHOLD = 0.05
MAX_SCORE_THRESHOLD = 0.7
TILED_PARITY_IMAGE_COUNT = 2
VALIDATION_STAGE = "validation"  # the "stage" of the final metrics
SAVING_SECONDS = 4.0  # for the metrics, the report, the files and the exit of the process


def finalize_run(context: TrainingContext, state: TrainingState, *, report_title: str) -> None:
    """Export the network on rank 0, validate it on all ranks, and write the final files on rank 0."""
    distributed = context.distributed
    backbone = state.network.backbone
    detections: list[Detections] = []

    def export_model() -> tuple[ModelArchive, int]:
        model = _export_float32_model(context, state)
        if context.val_samples:
            model, parity_detections = _enable_reduced_precisions(model, context, backbone, context.val_samples)
            detections.extend(parity_detections)
        elif context.fold_samples:
            fold_samples = [sample for samples in context.fold_samples for sample in samples]
            parity_samples = fold_samples[:CROSS_VALIDATION_PARITY_IMAGE_COUNT]
            model, _ = _enable_reduced_precisions(model, context, backbone, parity_samples)
        else:
            model = set_precisions(model, ["float32"])
        if context.config.latency:
            image_paths = [sample.untiled_path or sample.path for sample in context.train_samples]
            model = enforce_latency(model, image_paths, context.config)
            if model.card.views.size != context.plan.size:
                detections.clear()
        return model, len(detections)

    model, detected_count = distributed.run_on_main_and_broadcast(export_model, tuple[ModelArchive, int])
    remaining_samples = context.val_samples[detected_count:]
    if remaining_samples:
        saving_seconds = SAVING_SECONDS + estimate_linking_seconds(backbone)
        remaining_seconds = context.config.budget_seconds - saving_seconds - context.timer.elapsed_seconds
        is_deadline_exceeded = context.timer.create_deadline(remaining_seconds)
        detector = create_detector(model, threads=get_cpu_count() if distributed.is_distributed else None)
        detect = partial(detect_for_evaluation, detector)
        detections += detect_distributed(distributed, remaining_samples, detect, "Validating", is_deadline_exceeded)
    samples = context.val_samples[: len(detections)]
    if context.fold_samples:
        samples, detections = get_out_of_fold_detections(context, state)
    metrics = distributed.run_on_main_and_broadcast(
        lambda: _evaluate_and_save(context, state, model, samples, detections, report_title)
    )
    if metrics:
        report_validation(context, state, VALIDATION_STAGE, metrics)


def _export_float32_model(context: TrainingContext, state: TrainingState) -> ModelArchive:
    frozen_backbone = context.frozen_backbone if state.backbone_is_unchanged else None
    return export_network(
        state.network,
        context.card,
        separate_backbone=context.plan.stages[0].name in (FOLD_STAGE, HEAD_STAGE)
        or state.network.backbone.is_transformer,
        backbone_graphs=frozen_backbone.graphs if frozen_backbone else None,
    )


def _enable_reduced_precisions(
    model: ModelArchive, context: TrainingContext, backbone: Backbone, samples: Sequence[Sample]
) -> tuple[ModelArchive, list[Detections]]:
    """Allow each precision whose detections match float32's on the first of `samples`.

    Also returns the default backend's detections on those images, unless they were tiles.
    """
    model = add_int8_graph(model, [sample.path for sample in context.train_samples])
    tile_size = model.card.views.tile
    if tile_size:
        tiled_images = [TrainingSample.from_sample(sample) for sample in samples[:TILED_PARITY_IMAGE_COUNT]]
        samples = [tile.sample for tile in split_into_tiles(tiled_images, tile_size)]
    samples = samples[:PARITY_IMAGE_COUNT]
    detections: dict[Precision, list[Detections]] = {}
    for precision in dict.fromkeys(backend.precision for backend in list_backends(model.card.graphs[0])):
        detector = create_detector(set_precisions(model, [precision])).with_tile_size(0)
        detections[precision] = list(detect_for_evaluation(detector, samples))

    reference = detections["float32"]
    reference_inputs = EvaluationInputs.from_detections(reference, model.card.names)
    score_threshold = _select_score_threshold(reference_inputs, samples, model.card)
    allowed_precisions: list[Precision] = ["float32"]
    parity_records = {}
    for precision, candidate in detections.items():
        if precision == "float32":
            continue
        parity = measure_precision_parity(reference, candidate, score_threshold)
        parity_records[precision] = parity._asdict()
        if parity.is_within_tolerance(backbone.inherent_score_shift):
            allowed_precisions.append(precision)
    card = replace(model.card, about={**model.card.about, "agreement_with_float32": parity_records})
    model = set_precisions(ModelArchive(card, model.graphs), allowed_precisions)
    if tile_size:
        return model, []
    return model, detections[select_backend(model.card.graphs[0]).precision]


def _select_score_threshold(inputs: EvaluationInputs, samples: Sequence[Sample], card: ModelCard) -> float:
    best_f1 = inputs.compute_metrics(samples, card.names)["best_f1"]
    if not best_f1:
        return card.score
    return round(min(max(best_f1["threshold"], MIN_SCORE_THRESHOLD), MAX_SCORE_THRESHOLD), 3)


def _evaluate_and_save(
    context: TrainingContext,
    state: TrainingState,
    model: ModelArchive,
    samples: Sequence[Sample],
    detections: Sequence[Detections],
    report_title: str,
) -> Metrics | None:
    card = model.card
    progress = state.progress
    log_skipped_validation_images(len(samples), len(card.exposure.held_out))
    metrics: Metrics | None = None
    predictions: Sequence[ScoredBoxes] = ()
    if detections:
        inputs = EvaluationInputs.from_detections(detections, card.names)
        predictions = inputs.predictions
        card = replace(card, score=_select_score_threshold(inputs, samples, card))
        inputs = inputs._replace(thresholds=[card.score] * len(card.names))
        metrics = {"split": card.exposure.held_out_name, **inputs.compute_metrics(samples, card.names, interval=True)}
        if state.network.head.export_spec.has_masks:
            with suppress(BoxwrightError):  # The validation images may have no masks, which must not fail the run.
                mask_inputs = EvaluationInputs.from_detections(detections, card.names, masks=True)
                metrics["masks"] = mask_inputs.compute_metrics(samples, card.names)
        progress.history.append(
            {"stage": VALIDATION_STAGE, "seconds": round(context.timer.elapsed_seconds, 1), **metrics}
        )

    warnings = collect_training_warnings(context.train_samples, card.names, context.plan, progress, metrics)
    about: dict[str, Any] = {
        **card.about,
        "pictures": _count_used_images(context, progress),
        "epochs": round(state.compute_epoch(context), 1),
        "seconds": round(context.timer.elapsed_seconds),
        "scores": metrics,
        "doubts": warnings,
    }
    if progress.selected_weights:
        about["selected_weights"] = asdict(progress.selected_weights)
    card = replace(card, about=about)
    model = ModelArchive(card, model.graphs)
    if not context.config.self_contained:
        model = link_backbone_weights(model, state.network.backbone)

    report = render_report(metrics, samples, predictions, card, progress.history, report_title)
    context.run_directory.write_metrics(progress.history)
    context.run_directory.complete_run(model, state.network, report)
    for warning in warnings:
        log.warning(warning)
    return metrics


def _count_used_images(context: TrainingContext, progress: TrainingProgress) -> int:
    """Return the number of image files that a batch or a linear stage has contained."""
    samples = context.train_samples
    if progress.used_sample_indices is not None:
        linear_sample_count = max((row.get("pictures", 0) for row in progress.history), default=0)
        used_indices = progress.used_sample_indices.union(range(linear_sample_count))
        samples = [sample for index, sample in enumerate(samples) if index in used_indices]
    return len({sample.untiled_path or sample.path for sample in samples})
