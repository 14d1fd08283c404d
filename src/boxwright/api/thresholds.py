"""`boxwright.choose_thresholds`"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec.structs import replace

from boxwright.artifacts.bundled import is_bundled_model, resolve_model_path
from boxwright.artifacts.model_file import ModelArchive, encode_model
from boxwright.data.loading import DatasetSources, read_dataset
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.evaluation.runner import run_detector, select_evaluation_split
from boxwright.evaluation.thresholds import select_class_thresholds
from boxwright.filesystem import StrPath, require_outside_inputs
from boxwright.inference.loading import load, read_model
from boxwright.metrics.matching import match_predictions
from boxwright.metrics.precision_recall import parse_objective
from boxwright.metrics.results import ThresholdResults
from boxwright.output_directory import update_file
from boxwright.validation import require_between


def choose_thresholds(
    data: DatasetSources,
    model: StrPath,
    goal: str = "f1",
    *,
    split: str | None = None,
    iou: float = 0.5,
    out: StrPath | None = None,
    images: StrPath | None = None,
    missing_labels: str = "skip",
    format: str | None = None,
    negatives: StrPath | Iterable[StrPath] = (),
    rename: Mapping[str, str] | None = None,
    drop: Iterable[str] = (),
    reviewed_only: bool = False,
) -> ThresholdResults:
    """Choose each class's score threshold for `f1`, `count`, `recall=R` or `precision=P`, and store it in the card.

    The model file is updated in place, unless `out` names a new one. A class without a true positive gets the model's
    default threshold.
    """
    objective = parse_objective(goal)
    require_between("iou", iou, 0.01, 1)
    model_path = resolve_model_path(model)
    if model_path.suffix.lower() == ".onnx":
        raise BoxwrightError(f"{model_path} has its thresholds built in. Pass the run directory, then export it again.")
    if out is None and is_bundled_model(model):
        raise BoxwrightError(f"The bundled model {model} is read-only. Name a new file with {format_parameter('out')}.")
    _require_new_model_file(out)
    output_path = model_path if out is None else Path(out)
    dataset = read_dataset(
        data,
        images=images,
        missing_labels=missing_labels,
        format=format,
        negatives=negatives,
        rename=rename,
        drop=drop,
        reviewed_only=reviewed_only,
    )
    require_outside_inputs(output_path, dataset.input_paths)

    detector = load(model)
    split_name, samples = select_evaluation_split(dataset, split, detector.card.exposure)
    run = run_detector(detector, dataset, samples)
    if split is None and run.trained_image_count == len(run.samples):
        raise BoxwrightError(
            f"{detector.name} was trained on all {len(run.samples)} images of {dataset.source}, whose scores are "
            "higher than those of new images. Give other labeled images, or train with "
            f"{format_parameter('cross_validate', False)}, which holds some out."
        )
    matches = match_predictions(run.samples, run.inputs.predictions, len(dataset.names), iou)
    classes = select_class_thresholds(matches, dataset.names, objective)

    archive = read_model(model_path)
    provenance = {"goal": goal, "data": dataset.format_sources(), "split": split_name}
    card = replace(
        archive.card,
        thresholds={name: result["threshold"] for name, result in classes.items()},
        about={**archive.card.about, "thresholds": provenance},
    )
    _require_new_model_file(out)  # Another process may have created it during the evaluation.
    update_file(output_path.resolve(), encode_model(ModelArchive(card, archive.graphs)))
    return {"model": str(output_path), "goal": goal, "split": split_name, "classes": classes}


def _require_new_model_file(out: StrPath | None) -> None:
    if out is not None and (Path(out).suffix != ".boxwright" or Path(out).exists()):
        raise BoxwrightError(f"{format_parameter('out', out)} must be a new file with the suffix .boxwright.")
