"""Recommendations that follow from an evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np

from boxwright.artifacts.card import ModelCard
from boxwright.data.dataset import Sample
from boxwright.errors import format_parameter, format_truncated_list
from boxwright.geometry import area
from boxwright.geometry.arrays import Indices
from boxwright.metrics.error_analysis import ErrorType
from boxwright.metrics.results import Metrics

MIN_REPORTED_AP_LOSS = 0.03
MAX_REPORTED_ERROR_TYPES = 3
WEAK_CLASS_FRACTION = 0.7  # of the mean AP50
MAX_INTERVAL_WIDTH = 0.12
SMALL_OBJECT_SIZE = 20  # pixels of the network input
MIN_SMALL_OBJECT_FRACTION = 0.25
DEFAULT_INPUT_SIZE = 640


def build_recommendations(
    metrics: Metrics,
    samples: Sequence[Sample],
    card: ModelCard | None,
    ap_losses: Mapping[ErrorType, float],
    confusion_matrix: Indices,
    confusion_names: Sequence[str],
    annotation_error_count: int,
) -> list[str]:
    """Return recommendations, the most important first."""
    lines = _list_caveats(metrics) + _recommend_for_small_objects(samples, card)
    for error_type in sorted(ap_losses, key=lambda error_type: -ap_losses[error_type])[:MAX_REPORTED_ERROR_TYPES]:
        if ap_losses[error_type] >= MIN_REPORTED_AP_LOSS:
            remedy = _describe_remedy(error_type, confusion_matrix, confusion_names)
            lines.append(
                f"{error_type.name.capitalize()} errors cost {100 * ap_losses[error_type]:.0f} AP points. {remedy}"
            )
    weak_classes = _find_weak_classes(metrics)
    if weak_classes:
        lines.append(f"AP50 is far below the mean for {format_truncated_list(weak_classes, 5)}. Label more of these.")
    if annotation_error_count:
        lines.append(f"Check the likely annotation errors in the error gallery ({annotation_error_count}).")
    low, high = metrics.get("AP50_interval", [0, 0])
    if high - low > MAX_INTERVAL_WIDTH:
        lines.append(f"The 95% interval of AP50 is {low:.2f} to {high:.2f}. Evaluate on more images to narrow it.")
    lines += get_training_warnings(card)
    return lines or ["No error type stands out. To tune the score thresholds for your task, run boxwright thresholds."]


def get_training_warnings(card: ModelCard | None) -> list[str]:
    """Return the warnings that training stored in the card."""
    return card.about.get("doubts", []) if card else []


def _list_caveats(metrics: Metrics) -> list[str]:
    """Return the reasons to distrust the metrics."""
    templates = {
        "trained_on_images": "The model was trained on {} of these images, so the metrics are optimistically biased.",
        "unreviewed_images": "{} images have unreviewed model-generated labels. Review those first.",
        "images_without_predictions": "{} images with objects have no predictions. Check that the file is complete.",
        "category_numbering": "The category ids in the predictions were read as {}.",
        "understated": "The predictions seem filtered at a display threshold, so AP is understated.",
    }
    return [template.format(metrics.get(key)) for key, template in templates.items() if metrics.get(key)]


def _describe_remedy(error_type: ErrorType, confusion_matrix: Indices, class_names: Sequence[str]) -> str:
    match error_type:
        case ErrorType.LOCALIZATION:
            return f"Check that the labeled boxes are tight, then train for more {format_parameter('minutes')}."
        case ErrorType.DUPLICATE:
            return f"Lower the NMS threshold, {format_parameter('iou')}, when you predict."
        case ErrorType.BACKGROUND:
            return f"Label those that are real objects, and add images of the rest as {format_parameter('negatives')}."
        case ErrorType.MISSED:
            return "Label more images like the false negatives that are missed at every score."
    class_confusions = confusion_matrix[:-1, :-1].copy()
    np.fill_diagonal(class_confusions, 0)
    if not class_confusions.any():
        return "Label more objects of each class."
    true_label, predicted_label = divmod(int(class_confusions.argmax()), len(class_confusions))
    return (
        f"Most often {class_names[true_label]} is classified as {class_names[predicted_label]}: "
        "label more of both, or merge them."
    )


def _find_weak_classes(metrics: Metrics) -> list[str]:
    """Return the classes whose AP50 is far below the mean, the weakest first."""
    cutoff = WEAK_CLASS_FRACTION * (metrics["AP50"] or 0)
    class_ap50s = {name: values["AP50"] for name, values in metrics["classes"].items() if values["AP50"] is not None}
    return sorted((name for name, ap50 in class_ap50s.items() if ap50 < cutoff), key=class_ap50s.__getitem__)


def _recommend_for_small_objects(samples: Sequence[Sample], card: ModelCard | None) -> list[str]:
    input_size = card.views.size if card else DEFAULT_INPUT_SIZE
    tile_size = card.views.tile if card else 0
    long_sides = [min(max(*sample.size, 1), tile_size or np.inf) for sample in samples]
    object_sizes = np.concatenate(
        [
            np.sqrt(area(sample.boxes)) * input_size / long_side
            for sample, long_side in zip(samples, long_sides, strict=True)
        ]
    )
    small_fraction = np.count_nonzero(object_sizes < SMALL_OBJECT_SIZE) / max(len(object_sizes), 1)
    if small_fraction < MIN_SMALL_OBJECT_FRACTION:
        return []
    if np.median(long_sides) > 1.5 * input_size:
        remedy = f"Use {format_parameter('tile', input_size)} for training and prediction."
    else:
        remedy = f"Train with a larger {format_parameter('size')}."
    return [
        f"{small_fraction:.0%} of the objects are smaller than {SMALL_OBJECT_SIZE} px at an input size of "
        f"{input_size} px. {remedy}"
    ]
