"""`boxwright.evaluate`"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from boxwright.artifacts.model_file import METRICS_FILE, MODEL_FILE
from boxwright.data.loading import DatasetSources, read_dataset
from boxwright.data.prediction_files import encode_coco_results
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.evaluation.baseline import compare_with_baseline
from boxwright.evaluation.sources import Evaluation, EvaluationConfig, evaluate_detector, evaluate_predictions_file
from boxwright.filesystem import StrPath, require_existing_path, require_outside_inputs
from boxwright.inference.detector import Detector
from boxwright.inference.loading import resolve_detector
from boxwright.metrics.results import Metrics
from boxwright.output_directory import read_json_lines
from boxwright.output_files import require_replaceable, write_output_file
from boxwright.validation import require_between


@overload
def evaluate(data: DatasetSources, *, proposals: StrPath | Detector, **options: Any) -> dict[str, Any]: ...
@overload
def evaluate(
    data: DatasetSources, model: StrPath | Detector | None = None, *, proposals: None = None, **options: Any
) -> Metrics: ...
def evaluate(  # type: ignore[misc]  # The overloads abbreviate the keywords as **options.
    data: DatasetSources,
    model: StrPath | Detector | None = None,
    *,
    predictions: StrPath | None = None,
    proposals: StrPath | Detector | None = None,
    split: str | None = None,
    iou: float = 0.5,
    size: int | None = None,
    tile: int | None = None,
    masks: bool = False,
    interval: bool | None = None,
    baseline: StrPath | Detector | None = None,
    max_drop: float | None = None,
    report: StrPath | None = None,
    save_results: StrPath | None = None,
    images: StrPath | None = None,
    missing_labels: str = "skip",
    format: str | None = None,
    negatives: StrPath | Iterable[StrPath] = (),
    rename: Mapping[str, str] | None = None,
    drop: Iterable[str] = (),
    reviewed_only: bool = False,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    levels: tuple[float, float] | None = None,
    threads: int | None = None,
    device: str | None = None,
    runtime: str | None = None,
    precision: str | None = None,
    merge: bool = False,
    crop_by_crop: bool = False,
) -> Mapping[str, Any]:
    """Evaluate a model, a `predictions` file or `proposals`, and return the object that the command prints as JSON.

    The arguments are the options of `boxwright evaluate`. Classes whose AP is more than `max_drop` below the
    baseline's are listed in `["baseline"]["regressions"]`.
    """
    _require_one_source(model=model, predictions=predictions, proposals=proposals)
    if proposals is not None:
        _reject_with_proposals(masks=masks, baseline=baseline, report=report, save_results=save_results)
    if max_drop is not None and baseline is None:
        raise BoxwrightError(f"{format_parameter('max_drop', max_drop)} requires {format_parameter('baseline')}.")
    if report and Path(report).suffix.lower() not in (".html", ".htm"):
        raise BoxwrightError(f"{format_parameter('report', report)} must have the suffix .html.")
    require_between("iou", iou, 0.01, 1)
    require_between("max_drop", max_drop, 0, 1)
    dataset = read_dataset(
        data,
        images=images,
        missing_labels=missing_labels,
        format=format,
        negatives=negatives,
        rename=rename,
        drop=drop,
        reviewed_only=reviewed_only,
        page=page,
        channels=channels,
        levels=levels,
    )
    if proposals is not None:
        from boxwright.api.propose import evaluate_proposals

        return evaluate_proposals(dataset, proposals, split=split, iou=iou, threads=threads)

    input_paths = list(dataset.input_paths)
    if predictions is not None:
        input_paths.append(require_existing_path(predictions))
    for parameter, output_path in (("report", report), ("save_results", save_results)):
        if output_path:
            require_outside_inputs(Path(output_path), input_paths)
            require_replaceable(Path(output_path), parameter)
    baseline_detector = None if baseline is None else resolve_detector(baseline)

    config = EvaluationConfig(split=split, iou_threshold=iou, masks=masks, interval=interval)
    detector = None
    if predictions is not None:
        evaluation = evaluate_predictions_file(Path(predictions), dataset, config)
    else:
        detector = resolve_detector(
            model,
            tile=tile,
            threads=threads,
            device=device,
            runtime=runtime,
            precision=precision,
            merge=merge,
            crop_by_crop=crop_by_crop,
        )
        evaluation = evaluate_detector(detector, dataset, config, size)
    metrics, samples, inputs = evaluation
    if baseline_detector is not None:
        metrics["baseline"] = compare_with_baseline(metrics, baseline_detector, dataset, samples, max_drop)
    if save_results:
        classes = dataset.get_split_classes(metrics["split"])
        content = encode_coco_results(samples, inputs.predictions, inputs.masks, classes)
        write_output_file(Path(save_results), content, "save_results")
    if report:
        _write_report(Path(report), evaluation, detector, Path(detector.name if detector else str(predictions)))
    return metrics


def _require_one_source(**sources: object) -> None:
    given_count = sum(value is not None for value in sources.values())
    if given_count != 1:
        raise BoxwrightError(f"Pass exactly one of {', '.join(map(format_parameter, sources))}; got {given_count}.")


def _reject_with_proposals(**options: object) -> None:
    for name, value in options.items():
        if value:
            raise BoxwrightError(f"{format_parameter(name)} cannot be combined with {format_parameter('proposals')}.")


def _write_report(path: Path, evaluation: Evaluation, detector: Detector | None, source_path: Path) -> None:
    from boxwright.report.evaluation_report import render_report  # Jinja is slow to import.

    run_directory = source_path.parent if source_path.name == MODEL_FILE else source_path
    history = list(read_json_lines(run_directory / METRICS_FILE))
    card = detector.card if detector else None
    metrics, samples, inputs = evaluation
    content = render_report(metrics, samples, inputs.predictions, card, history, source_path.name)
    write_output_file(path, content, "report")
