"""Comparison with a baseline model, and the regression gate."""

from boxwright.data.dataset import Dataset, Sample
from boxwright.evaluation.runner import run_detector
from boxwright.inference.detector import Detector
from boxwright.metrics.results import ApDifference, AveragePrecisions, BaselineComparison, Metrics


def compare_with_baseline(
    metrics: Metrics, baseline: Detector, dataset: Dataset, samples: list[Sample], max_drop: float | None
) -> BaselineComparison:
    """Evaluate `baseline` as `metrics` was evaluated, and list the classes whose AP is over `max_drop` below its AP."""
    run = run_detector(baseline, dataset, samples, masks=metrics.get("measure") == "masks")
    baseline_metrics = run.inputs.compute_metrics(run.samples, dataset.names, metrics["voc_iou"])
    overall_difference = _subtract_aps(metrics, baseline_metrics)
    class_differences = {
        name: _subtract_aps(class_metrics, baseline_metrics["classes"][name])
        for name, class_metrics in metrics["classes"].items()
    }
    regressions = [
        name
        for name, difference in [("all classes", overall_difference), *class_differences.items()]
        if max_drop is not None and difference["AP"] is not None and difference["AP"] < -max_drop
    ]
    return {
        "model": baseline.name,
        "trained_on_images": run.trained_image_count,
        "AP": baseline_metrics["AP"],
        "AP50": baseline_metrics["AP50"],
        "difference": {**overall_difference, "classes": class_differences},
        "regressions": regressions,
    }


def _subtract_aps(actual: AveragePrecisions, baseline: AveragePrecisions) -> ApDifference:
    def subtract(first: float | None, second: float | None) -> float | None:
        return None if first is None or second is None else first - second

    return {"AP": subtract(actual["AP"], baseline["AP"]), "AP50": subtract(actual["AP50"], baseline["AP50"])}
