import inspect
import json
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import boxwright
from boxwright import BoxwrightError, geometry
from boxwright.cli.commands import evaluate as commands
from boxwright.evaluation import baseline
from boxwright.evaluation.runner import DetectorRun, EvaluationInputs
from boxwright.metrics.summary import compute_metrics
from support.boxes import build_box_grid, build_predictions, run_pycocotools
from support.label_files import build_coco_json, write_files
from support.shapes import CLASS_NAMES, draw_shapes, write_shapes


def build_rows(count, **fields):
    """Return rows that serve as both COCO annotations and COCO results."""
    boxes = geometry.convert(build_box_grid(count), "xyxy", "xywh").tolist()
    return [{"image_id": 1, "category_id": 0, "bbox": box, "score": 0.9, **fields} for box in boxes]


def write_case(directory, annotations, results):
    write_files(directory, {"data/a.json": build_coco_json({0: "cat"}, *annotations), "results.json": results})
    return {"data": directory / "data", "predictions": directory / "results.json"}


@pytest.mark.parametrize(
    ("function", "command"),
    [(boxwright.evaluate, commands.evaluate), (boxwright.choose_thresholds, commands.thresholds)],
)
def test_function_takes_every_option_of_its_command(function, command):
    missing = inspect.signature(command).parameters.keys() - inspect.signature(function).parameters.keys()
    assert missing == {"as_json"}


def test_evaluate_applies_dataset_options(tmp_path):
    metrics = boxwright.evaluate(**write_case(tmp_path, build_rows(2), build_rows(2)), rename={"cat": "animal"})
    assert metrics["classes"]["animal"]["AP"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of model, predictions, proposals; got 0"),
        ({"model": "a", "max_drop": 0.1}, "max_drop=0.1 requires baseline"),
        ({"model": "a", "report": "a.txt"}, "report='a.txt'"),
        ({"model": "a", "iou": 50}, "iou=50"),
        ({"proposals": "fast", "save_results": "a.json"}, "save_results cannot be combined with proposals"),
    ],
)
def test_evaluate_rejects_invalid_options(options, message):
    with pytest.raises(BoxwrightError, match=message):
        boxwright.evaluate("data", **options)


@pytest.mark.parametrize(("low_score", "is_understated"), [(0.01, False), (0.5, True)])
def test_evaluate_detects_display_threshold(tmp_path, caplog, low_score, is_understated):
    results = [*build_rows(1), *build_rows(1, score=low_score)]
    assert boxwright.evaluate(**write_case(tmp_path, build_rows(2), results))["understated"] == is_understated
    assert ("score=0.005" in caplog.text) == is_understated


@pytest.mark.parametrize("parameter", ["report", "save_results"])
def test_evaluate_keeps_user_file_at_output_path(tmp_path, parameter):
    write_files(tmp_path, {"notes.html": "[mine]"})
    with pytest.raises(BoxwrightError, match="would replace"):
        boxwright.evaluate(**write_case(tmp_path, build_rows(1), []), **{parameter: tmp_path / "notes.html"})
    assert (tmp_path / "notes.html").read_text() == "[mine]"


def test_evaluate_replaces_its_own_saved_results(tmp_path):
    for count in (1, 2):
        boxwright.evaluate(**write_case(tmp_path, build_rows(2), build_rows(count)), save_results=tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == build_rows(2)


def test_evaluate_uses_linear_memory_on_crowded_image(tmp_path):
    case = write_case(tmp_path, build_rows(10_000), build_rows(10_000))
    tracemalloc.start()
    metrics = boxwright.evaluate(**case, report=tmp_path / "report.html")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert metrics["AP"] == 1
    assert peak_bytes < 60e6  # The IoU matrix alone would take 800 MB.


def test_max_drop_detects_loss_of_objects_beyond_coco_limit(tmp_path, monkeypatch):
    dataset = boxwright.read_dataset(write_case(tmp_path, build_rows(200), [])["data"])
    samples = dataset.samples[:1]
    complete_run = DetectorRun(samples, EvaluationInputs([build_predictions(samples[0].boxes)]), 0)
    monkeypatch.setattr(baseline, "run_detector", lambda *arguments, **options: complete_run)
    metrics = compute_metrics(samples, [build_predictions(samples[0].boxes[:100])], dataset.names)
    comparison = baseline.compare_with_baseline(metrics, SimpleNamespace(name="old"), dataset, samples, 0.02)
    assert comparison["regressions"] == ["all classes", "cat"]


def test_max_drop_fails_command_on_regression(run_cli, trained_run_directory, shapes_dataset):
    models = ("--model", trained_run_directory, "--size", 32, "--baseline", trained_run_directory)
    result = run_cli("evaluate", shapes_dataset, *models, "--max-drop", 0.05, "--json")
    metrics = json.loads(result.stdout)
    assert result.returncode == 1
    assert "circle" in result.stderr
    assert metrics["baseline"]["difference"]["AP"] == metrics["AP"] - metrics["baseline"]["AP"]


def test_max_drop_passes_identical_model(trained_run_directory, shapes_dataset):
    metrics = boxwright.evaluate(shapes_dataset, trained_run_directory, baseline=trained_run_directory, max_drop=0)
    assert metrics["baseline"]["regressions"] == []


def test_saved_results_use_ids_of_evaluated_split(trained_run_directory, tmp_path):
    boxwright.convert(write_shapes(tmp_path / "yolo/val", range(1000, 1008)).parent, "coco", tmp_path / "coco")
    annotations_path = tmp_path / "coco/annotations/instances_val.json"
    document = json.loads(annotations_path.read_text())
    write_files(annotations_path.parent, {"instances_train.json": {**document, "images": [], "annotations": []}})
    new_ids = {category["id"]: new_id for category, new_id in zip(document["categories"], (90, 7, 1), strict=True)}
    for category in document["categories"]:
        category["id"] = new_ids[category["id"]]
    for annotation in document["annotations"]:
        annotation["category_id"] = new_ids[annotation["category_id"]]
    annotations_path.write_text(json.dumps(document))

    results_path = tmp_path / "results.json"
    model_metrics = boxwright.evaluate(tmp_path / "coco", trained_run_directory, save_results=results_path)
    file_metrics = boxwright.evaluate(tmp_path / "coco", predictions=results_path)
    expected_ap = run_pycocotools(annotations_path, str(results_path)).stats[0]
    assert model_metrics["AP50"] > 0.8
    assert model_metrics["AP"] == pytest.approx(expected_ap, abs=1e-3)
    assert file_metrics["AP"] == pytest.approx(expected_ap, abs=1e-9)


@pytest.fixture(scope="module")
def thresholded_run(trained_run_directory, shapes_dataset, tmp_path_factory):
    """A copy of the trained run with chosen thresholds, and the result for each class."""
    directory = shutil.copytree(trained_run_directory, tmp_path_factory.mktemp("thresholds") / "run")
    return directory, boxwright.choose_thresholds(shapes_dataset, directory, "recall=0.3", split="all")["classes"]


def test_choose_thresholds_updates_card(thresholded_run):
    directory, classes = thresholded_run
    assert boxwright.load(directory).card.thresholds == {name: classes[name]["threshold"] for name in CLASS_NAMES}


def test_predict_uses_chosen_thresholds(thresholded_run, shapes_dataset):
    directory, classes = thresholded_run
    names = [name for detections in boxwright.predict(shapes_dataset, directory) for name in detections.names]
    assert [names.count(name) for name in CLASS_NAMES] == [classes[name]["found"] for name in CLASS_NAMES]


def test_export_uses_chosen_thresholds(thresholded_run, tmp_path):
    directory, _ = thresholded_run
    session = onnxruntime.InferenceSession(boxwright.export(directory, tmp_path / "model.onnx"))
    pixels = np.asarray(draw_shapes(1002)[0].resize((160, 120)))
    (scores,) = session.run(["scores"], {"image": pixels[None]})
    assert len(scores) == len(boxwright.load(directory, precision="float32")(pixels))


def test_choose_thresholds_keeps_existing_output_file(tmp_path):
    write_files(tmp_path, {"other.boxwright": "another model"})
    with pytest.raises(BoxwrightError, match="must be a new file"):
        boxwright.choose_thresholds("data", "voc-fast", out=tmp_path / "other.boxwright")
