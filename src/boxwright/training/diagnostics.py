"""Warnings about a run's data, budget and metrics."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.errors import format_parameter, format_truncated_list
from boxwright.metrics.results import Metrics
from boxwright.training.context import TrainingProgress
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.plan import TrainingPlan

log = logging.getLogger(__name__)

MIN_OBJECTS_PER_CLASS = 20
MIN_VAL_IMAGE_COUNT = 15
MIN_VAL_OBJECT_COUNT = 30
MIN_EPOCH_COUNT = 5
MIN_STEP_COUNT = 150
MIN_AP50 = 0.3


def _count_objects_per_class(samples: Sequence[TrainingSample], class_count: int) -> NDArray[np.intp]:
    return np.bincount(np.concatenate([sample.labels for sample in samples]), minlength=class_count)


def warn_of_absent_classes(
    inherited_names: Sequence[str], class_names: Sequence[str], samples: Sequence[TrainingSample]
) -> None:
    """Warn of catastrophic forgetting: classes of the initial model that have no object in `samples`."""
    object_counts = dict(zip(class_names, _count_objects_per_class(samples, len(class_names)), strict=True))
    absent_names = [name for name in inherited_names if not object_counts[name]]
    if absent_names:
        log.warning(
            "The new data has no %s. The model keeps these classes, but its accuracy on them will degrade.",
            format_truncated_list(absent_names, 8),
        )


def log_skipped_validation_images(evaluated_count: int, total_count: int) -> None:
    """Log how many validation images the time budget excluded from the final metrics, if any."""
    if evaluated_count < total_count:
        log.info(
            "%d of the %d validation images are not used, because they do not fit in the time budget. "
            "`evaluate` uses all of them.",
            total_count - evaluated_count,
            total_count,
        )


def is_reliable(metrics: Metrics) -> bool:
    """Return whether `metrics` come from enough images and objects to base a decision on."""
    return metrics["images"] >= MIN_VAL_IMAGE_COUNT and metrics["objects"] >= MIN_VAL_OBJECT_COUNT


def collect_training_warnings(
    samples: Sequence[TrainingSample],
    class_names: Sequence[str],
    plan: TrainingPlan,
    progress: TrainingProgress,
    metrics: Metrics | None,
) -> list[str]:
    """Return the reasons to distrust a finished run. `metrics` is None if there was no validation image."""
    warnings = []
    object_counts = _count_objects_per_class(samples, len(class_names))
    rare_classes = [
        f"{name} ({count})"
        for name, count in zip(class_names, object_counts, strict=True)
        if 0 < count < MIN_OBJECTS_PER_CLASS
    ]
    if rare_classes:
        warnings.append(
            f"Too little data: few training examples of {format_truncated_list(rare_classes, 6)}. "
            f"Label at least {MIN_OBJECTS_PER_CLASS} of each."
        )
    if metrics is None:
        warnings.append("Too little data: no image could be held out, so the model was not evaluated.")
    elif not is_reliable(metrics):
        warnings.append(
            f"Too little data for reliable metrics: {metrics['objects']} objects in {metrics['images']} "
            "validation images."
        )

    if progress.selected_weights:
        selected = progress.selected_weights
        warnings.append(
            f"The model has the weights of step {selected.step} of the {selected.stage} stage (epoch "
            f"{selected.epoch:.1f}), which had a higher validation AP than the last ones. The metrics come from the "
            "images that selected them, so they are optimistically biased."
        )

    epoch_count = progress.trained_image_count / len(samples)
    step_count = progress.trained_image_count // plan.batch_size
    budget_parameter = format_parameter("minutes" if plan.stages[-1].deadline_seconds else "epochs")
    if progress.is_stopped:
        warnings.append(f"{format_parameter('on_progress')} stopped training after {step_count} steps.")
    elif plan.has_gradient_stage and (epoch_count < MIN_EPOCH_COUNT or step_count < MIN_STEP_COUNT):
        warnings.append(
            f"Too little time: only {step_count} steps, or {epoch_count:.1f} epochs. Increase {budget_parameter}."
        )
    elif metrics and metrics["AP50"] is not None and metrics["AP50"] < MIN_AP50:
        warnings.append(
            f"AP50 is only {metrics['AP50']:.2f}. Increase {budget_parameter} or add images, and check the labels."
        )
    return warnings
