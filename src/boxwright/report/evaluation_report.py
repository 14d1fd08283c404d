"""The evaluation report, a single HTML file."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.artifacts.card import ModelCard
from boxwright.data.dataset import Sample
from boxwright.filesystem import escape_surrogates
from boxwright.geometry.arrays import Indices
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.metrics.annotation_errors import find_annotation_errors
from boxwright.metrics.error_analysis import (
    ErrorAssignments,
    classify_errors,
    compute_ap_loss_by_error_type,
    compute_confusion_matrices,
)
from boxwright.metrics.matching import MatchResults, match_predictions
from boxwright.metrics.precision_recall import compute_precision_recall_curve, count_thresholds_reached
from boxwright.metrics.results import Metrics
from boxwright.report.error_gallery import build_error_gallery
from boxwright.report.error_lists import THRESHOLD_COUNT, ErrorEntry, ErrorLister
from boxwright.report.recommendations import build_recommendations, get_training_warnings
from boxwright.report.rendering import render_template

MAX_CONFUSION_CLASSES = 25


def render_report(
    metrics: Metrics | None,
    samples: Sequence[Sample],
    predictions: Sequence[ScoredBoxes],
    card: ModelCard | None,
    history: Sequence[Mapping[str, Any]],
    title: str,
) -> bytes:
    """Return the report's HTML. `history` holds the rows of `metrics.jsonl`.

    Without `metrics`, as when training held out no image, the report has only the training curves.
    """
    if metrics is None:
        values: dict[str, Any] = {"recommendations": get_training_warnings(card), "analysis": None}
    else:
        values = _analyze_predictions(metrics, samples, predictions, card)
    return render_template(
        "report.html",
        title=title,
        metrics=metrics,
        card=card,
        training_steps=[row for row in history if "step" in row and row.get("stage") != "fold"],
        validation_steps=[row for row in history if row.get("stage") == "validation-curve"],
        selected_weights=card.about.get("selected_weights") if card else None,
        **values,
    )


def _analyze_predictions(
    metrics: Metrics, samples: Sequence[Sample], predictions: Sequence[ScoredBoxes], card: ModelCard | None
) -> dict[str, Any]:
    """Return the template's values. The analysis matches boxes, even if `metrics` are those of masks.

    A list by threshold has one value for each of `SCORE_THRESHOLDS`, then one for the default thresholds.
    """
    class_names = list(metrics["classes"])
    matches = match_predictions(samples, predictions, len(class_names), metrics["voc_iou"])
    errors = classify_errors(matches)
    thresholds = np.array([class_metrics["threshold"] for class_metrics in metrics["classes"].values()])
    is_selected = matches.scores >= thresholds[matches.labels]
    ap_losses = compute_ap_loss_by_error_type(matches, errors)
    confusion_labels, confusion_matrices = _compute_confusion_matrices(matches, errors, is_selected)
    confusion_names = [class_names[label] for label in confusion_labels]

    annotation_errors = find_annotation_errors(matches, errors)
    annotation_error_labels = np.append(
        matches.labels[annotation_errors.contradicting_indices],
        matches.ground_truth.labels[annotation_errors.spurious_gt_indices],
    )
    lister = ErrorLister(class_names, matches, errors, thresholds)
    sections = {
        "false-positives": lister.list_false_positives(),
        "false-negatives": lister.list_false_negatives(),
        "annotation-errors": lister.list_annotation_errors(annotation_errors),
    }
    base_directory, image_paths = _get_relative_image_paths(samples, sections)
    return {
        "analysis": {
            "classNames": class_names,
            "thresholds": thresholds.tolist(),
            "overallCurve": _compute_curve(matches, slice(None), int(matches.object_counts.sum()), is_selected),
            "classCurves": [
                _compute_curve(matches, indices, object_count, is_selected)
                for indices, object_count in zip(matches.indices_by_class, matches.object_counts.tolist(), strict=True)
            ],
            "annotationErrorCounts": np.bincount(annotation_error_labels, minlength=len(class_names)).tolist(),
            "confusionMatrices": confusion_matrices.tolist(),
            "imagePaths": image_paths,
            **_encode_error_rows(sections),
        },
        "base_directory": base_directory,
        "ap_losses": {error_type.name.capitalize(): loss for error_type, loss in ap_losses.items()},
        "confusion_names": confusion_names,
        "gallery": build_error_gallery(samples, sections),
        "recommendations": build_recommendations(
            metrics, samples, card, ap_losses, confusion_matrices[-1], confusion_names, len(annotation_error_labels)
        ),
    }


def _compute_confusion_matrices(
    matches: MatchResults, errors: ErrorAssignments, is_selected: NDArray[np.bool_]
) -> tuple[Indices, Indices]:
    """Return the most frequent classes, and their matrices by threshold."""
    frequent_labels = np.sort(np.argsort(-matches.object_counts, kind="stable")[:MAX_CONFUSION_CLASSES])
    prediction_counts = np.bincount(matches.labels, minlength=matches.class_count)
    labels = frequent_labels[(matches.object_counts + prediction_counts)[frequent_labels] > 0]
    reached_counts = count_thresholds_reached(matches.scores)
    swept_matrices = compute_confusion_matrices(matches, errors, labels, reached_counts, THRESHOLD_COUNT)
    default_matrices = compute_confusion_matrices(matches, errors, labels, is_selected.astype(np.int64), 1)
    return labels, np.concatenate([swept_matrices, default_matrices])


def _compute_curve(
    matches: MatchResults, indices: Indices | slice, object_count: int, is_selected: NDArray[np.bool_]
) -> Mapping[str, Any]:
    """Return the precision-recall curve of the entries at `indices`, with the counts at the default thresholds."""
    is_true_positive = matches.is_true_positive[indices]
    curve = compute_precision_recall_curve(matches.scores[indices], is_true_positive, object_count)
    curve["prediction_counts"].append(int(is_selected[indices].sum()))
    curve["true_positive_counts"].append(int((is_selected[indices] & is_true_positive).sum()))
    return curve


def _encode_error_rows(sections: Mapping[str, Sequence[ErrorEntry]]) -> dict[str, Any]:
    """Return each section's rows, with each description replaced by its index in a shared list."""
    description_indices: dict[str, int] = {}
    rows_by_section: dict[str, list[tuple[Any, ...]]] = {section: [] for section in sections}
    for section, entries in sections.items():
        for (image_index, label, description, *fields), _ in entries:
            description_index = description_indices.setdefault(description, len(description_indices))
            rows_by_section[section].append((image_index, label, description_index, *fields))
    return {"errorRows": rows_by_section, "descriptions": list(description_indices)}


def _get_relative_image_paths(
    samples: Sequence[Sample], sections: Mapping[str, Sequence[ErrorEntry]]
) -> tuple[Path, dict[int, str]]:
    """Return a base directory, and the paths under it of the images with errors. Each path includes a directory."""
    directories = [directory.absolute().parts for directory in {sample.path.parent for sample in samples}]
    common_parts = [
        parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*directories, strict=False))
    ]
    base_parts = common_parts[:-1]
    image_indices = sorted({entry.row.image_index for entries in sections.values() for entry in entries})
    image_paths = {
        index: escape_surrogates(str(Path(*samples[index].path.absolute().parts[len(base_parts) :])))
        for index in image_indices
    }
    return Path(*base_parts), image_paths
