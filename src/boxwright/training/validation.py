"""Validation during training: the validation curve, and the selection of a stage's best weights."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from boxwright.artifacts.tensor_names import IMAGE
from boxwright.data.dataset import Sample
from boxwright.evaluation.runner import EvaluationInputs, detect_for_evaluation
from boxwright.inference.backends.base import Tensors
from boxwright.inference.backends.session_pool import SessionPool
from boxwright.inference.detections import Detections
from boxwright.inference.detector import Detector
from boxwright.metrics.results import Metrics
from boxwright.models.onnx_export import partition_network
from boxwright.models.torch_backend import create_torch_detector, create_torch_session
from boxwright.nn.network import Network
from boxwright.training.context import TrainingContext, TrainingState
from boxwright.training.diagnostics import is_reliable
from boxwright.training.distributed.detection import detect_distributed
from boxwright.training.ema import ModelEma
from boxwright.training.events import ValidationEvent

log = logging.getLogger(__name__)

CURVE_STAGE = "validation-curve"  # the "stage" of a curve's rows in `metrics.jsonl`
CURVE_POINT_COUNT = 5  # per stage
MIN_STEPS_BETWEEN_POINTS = 10
MIN_CURVE_IMAGE_COUNT = 4
MAX_CURVE_IMAGE_COUNT = 64
CURVE_TIME_FRACTION = 0.06  # of a stage, for all of its points
CACHED_FIRST_POINT_FRACTION = 0.7  # of that time: the first point extracts the features that the others reuse
TRAINING_IMAGES_PER_CURVE_IMAGE = 4  # limits the cost of the curve for a budget in epochs
# The largest of several noisy APs is biased upward, so earlier weights must beat the last ones by this much.
MIN_AP_GAIN = 0.02
BEST_WEIGHTS_GROUP = "best"


def detect_with_network(
    context: TrainingContext,
    network: Network,
    samples: Sequence[Sample],
    *,
    uses_feature_cache: bool = False,
    should_stop: Callable[[int], bool] = lambda _: False,
) -> list[Detections]:
    """Run `network` in PyTorch on a prefix of `samples`, on all ranks. It is left in evaluation mode."""
    if uses_feature_cache:
        detector = _create_cached_feature_detector(context, network)
    else:
        detector = create_torch_detector(context.card, partition_network(network, separate_backbone=False))
    detect = partial(detect_for_evaluation, detector)
    return detect_distributed(context.distributed, samples, detect, "Validating", should_stop)


def _create_cached_feature_detector(context: TrainingContext, network: Network) -> Detector:
    backbone, *head_subgraphs = subgraphs = partition_network(network, separate_backbone=True)
    feature_cache = context.feature_cache

    def load_features(tensors: Tensors) -> Tensors:
        _, entry = feature_cache.load_or_extract(tensors[IMAGE][0])
        levels = (level.transpose(2, 0, 1)[None].astype(np.float32) for level in entry.features)
        return dict(zip(backbone.graph.outputs, levels, strict=True))

    sessions = {subgraph.graph.name: create_torch_session(subgraph) for subgraph in head_subgraphs}
    card = replace(context.card, graphs=tuple(subgraph.graph for subgraph in subgraphs))
    return Detector(card, SessionPool({backbone.graph.name: load_features, **sessions}))


def evaluate_detections(
    context: TrainingContext, samples: Sequence[Sample], detections: Sequence[Detections]
) -> Metrics:
    """Return the metrics of the detections of a prefix of `samples`."""
    class_names = context.card.names
    inputs = EvaluationInputs.from_detections(detections, class_names)
    return inputs.compute_metrics(samples[: len(detections)], class_names)


def report_validation(context: TrainingContext, state: TrainingState, stage_name: str, metrics: Metrics) -> None:
    """Send a `ValidationEvent`."""
    values = {name: value for name, value in (("AP", metrics["AP"]), ("AP50", metrics["AP50"])) if value is not None}
    state.send_event(context, ValidationEvent, stage=stage_name, metrics=values, image_count=metrics["images"])


class ValidationCurve:
    """Evaluates the EMA weights at evenly spaced points of one gradient stage. Every rank must make the same calls.

    The first point fixes how many of `samples` all points use, so that they are comparable and fit in the budget.
    """

    def __init__(
        self,
        context: TrainingContext,
        state: TrainingState,
        samples: Sequence[Sample],
        *,
        uses_feature_cache: bool = False,
        point_count: int = CURVE_POINT_COUNT,
    ) -> None:
        self.point_seconds = 0.0  # that the latest point took, which the loop reserves for the last one
        self._context = context
        self._state = state
        self._samples = samples
        self._uses_feature_cache = uses_feature_cache
        self._point_count = point_count
        self._stage = context.plan.stages[state.progress.stage_index]

    def add_point_if_due(self, ema: ModelEma, previous_fraction: float) -> None:
        """Add a point if the step that began at `previous_fraction` has passed one, other than the stage's last."""
        progress = self._state.progress
        curve = progress.curve
        point_index = int(progress.stage_fraction * self._point_count)
        is_due = int(previous_fraction * self._point_count) < point_index < self._point_count
        if not is_due or progress.step - curve.last_step < MIN_STEPS_BETWEEN_POINTS:
            return
        if not self._samples or curve.image_count == 0 or progress.is_stopped:
            return
        start_seconds = self._context.timer.elapsed_seconds
        is_extracting = self._uses_feature_cache and curve.image_count is None
        with ema.use_average():
            detections = self._detect_in_curve_images()
        self._state.network.train()
        if not detections:
            return
        metrics = self.record_point(detections)
        if not is_extracting:
            self.point_seconds = self._context.timer.elapsed_seconds - start_seconds
        if is_reliable(metrics) and (metrics["AP"] or 0) > curve.best_ap:
            curve.best_ap = metrics["AP"] or 0
            curve.best_weights = self._state.describe_weights(self._context)
            self._state.retain_tensors(BEST_WEIGHTS_GROUP, ema.get_average())

    def record_point(self, detections: Sequence[Detections]) -> Metrics:
        """Evaluate the detections of the first samples, append a row to the history, and send an event."""
        context = self._context
        progress = self._state.progress
        metrics = evaluate_detections(context, self._samples, detections)
        progress.curve.last_step = progress.step
        progress.history.append(
            {
                "stage": CURVE_STAGE,
                "training_stage": self._stage.name,
                "training_step": progress.step,
                **self._state.get_row_fields(context),
                "images": metrics["images"],
                "AP": metrics["AP"],
                "AP50": metrics["AP50"],
            }
        )
        report_validation(context, self._state, self._stage.name, metrics)
        return metrics

    def keep_best_weights(self, ema: ModelEma) -> None:
        """Add the stage's last point, and restore the weights of an earlier one if its AP is clearly higher."""
        progress = self._state.progress
        curve = progress.curve
        if not curve.image_count:
            return
        last_ap = self.record_point(self._detect_in_curve_images())["AP"] or 0
        if curve.best_weights and curve.best_ap >= last_ap + MIN_AP_GAIN:
            log.info(
                "Keeping the weights of step %d, whose validation AP is %.3f; that of the last step is %.3f.",
                curve.best_weights.step,
                curve.best_ap,
                last_ap,
            )
            ema.copy_to_model(self._state.get_retained_tensors(BEST_WEIGHTS_GROUP))
            progress.selected_weights = curve.best_weights

    def _detect_in_curve_images(self) -> list[Detections]:
        """Return nothing, and end the curve, if too few images fit in the time for the first point."""
        context = self._context
        curve = self._state.progress.curve
        detect = partial(detect_with_network, context, self._state.network, uses_feature_cache=self._uses_feature_cache)
        if curve.image_count is not None:
            return detect(self._samples[: curve.image_count])

        if self._stage.deadline_seconds:
            point_fraction = CACHED_FIRST_POINT_FRACTION if self._uses_feature_cache else 1 / self._point_count
            curve_seconds = CURVE_TIME_FRACTION * (self._stage.deadline_seconds - context.timer.elapsed_seconds)
            stage_fraction_left = 1 - self._state.progress.stage_fraction
            is_deadline_exceeded = context.timer.create_deadline(point_fraction * curve_seconds / stage_fraction_left)
            detections = detect(self._samples[:MAX_CURVE_IMAGE_COUNT], should_stop=is_deadline_exceeded)
        else:
            images_per_point = self._stage.step_count * context.plan.batch_size // self._point_count
            affordable_count = max(images_per_point // TRAINING_IMAGES_PER_CURVE_IMAGE, MIN_CURVE_IMAGE_COUNT)
            detections = detect(self._samples[: min(affordable_count, MAX_CURVE_IMAGE_COUNT)])
        if len(detections) < min(MIN_CURVE_IMAGE_COUNT, len(self._samples)):
            detections = []
        curve.image_count = len(detections)
        return detections
