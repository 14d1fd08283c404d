"""Evaluation of the two sources of predictions: a detector and a predictions file."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from boxwright.artifacts.card import DataProvenance
from boxwright.data.dataset import Dataset, Sample
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.data.prediction_files import is_coco_results, read_predictions
from boxwright.data.review_status import count_unreviewed_samples
from boxwright.errors import format_parameter
from boxwright.evaluation.runner import (
    EVALUATION_SCORE_THRESHOLD,
    EvaluationInputs,
    run_detector,
    select_evaluation_split,
)
from boxwright.inference.detector import Detector
from boxwright.metrics.results import Metrics

log = logging.getLogger(__name__)

MAX_DEFAULT_BOOTSTRAP_IMAGES = 2000  # With more images the interval is narrow, and dominates the running time.
MIN_DISPLAY_THRESHOLD = 0.1


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    split: str | None
    iou_threshold: float
    masks: bool
    interval: bool | None  # None decides by the number of images


class Evaluation(NamedTuple):
    metrics: Metrics
    samples: list[Sample]
    inputs: EvaluationInputs


def evaluate_detector(detector: Detector, dataset: Dataset, config: EvaluationConfig, size: int | None) -> Evaluation:
    """Run `detector` on a split at the input `size`, and compute its metrics."""
    split_name, samples = select_evaluation_split(dataset, config.split, detector.card.exposure)
    run = run_detector(detector, dataset, samples, size, masks=config.masks)
    metrics = _compute_split_metrics(dataset, split_name, run.samples, run.inputs, config)
    metrics["model"] = detector.name
    metrics["trained_on_images"] = run.trained_image_count
    return Evaluation(metrics, run.samples, run.inputs)


def evaluate_predictions_file(path: Path, dataset: Dataset, config: EvaluationConfig) -> Evaluation:
    """Compute the metrics of COCO results or of `predict` output."""
    split_name, samples = select_evaluation_split(dataset, config.split, DataProvenance())
    if not is_coco_results(path):  # The boxes from `predict` refer to the EXIF-oriented image.
        samples = resolve_image_sizes(samples, allow_missing=True)
    file = read_predictions(path, samples, dataset.get_split_classes(split_name), include_masks=config.masks)
    inputs = EvaluationInputs(file.predictions, file.masks)
    metrics = _compute_split_metrics(dataset, split_name, samples, inputs, config)
    metrics["images_without_predictions"] = file.missing_image_count
    if file.category_numbering:
        metrics["category_numbering"] = file.category_numbering

    min_score = min((float(image.scores.min()) for image in file.predictions if len(image.scores)), default=0)
    metrics["understated"] = min_score >= MIN_DISPLAY_THRESHOLD and (metrics["AR_uncapped"] or 0) < 1
    if metrics["understated"]:
        log.warning(
            "The lowest score in %s is %.2f, so it seems filtered at a display threshold, and AP is understated. "
            "Evaluate with %s, or predict with %s.",
            path,
            min_score,
            format_parameter("model"),
            format_parameter("score", EVALUATION_SCORE_THRESHOLD),
        )
    return Evaluation(metrics, samples, inputs)


def _compute_split_metrics(
    dataset: Dataset, split_name: str, samples: list[Sample], inputs: EvaluationInputs, config: EvaluationConfig
) -> Metrics:
    interval = len(samples) <= MAX_DEFAULT_BOOTSTRAP_IMAGES if config.interval is None else config.interval
    metrics = inputs.compute_metrics(samples, dataset.names, config.iou_threshold, interval=interval)
    metrics["split"] = split_name
    unreviewed_count = count_unreviewed_samples(dataset, samples)
    if unreviewed_count:
        metrics["unreviewed_images"] = unreviewed_count
    return metrics
