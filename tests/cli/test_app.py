import json
import subprocess
import sys
from collections import Counter
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import boxwright
from boxwright.cli import app
from support.output_files import SAVED_RUN_DIRECTORY, read_results, write_images
from support.shapes import write_shapes

MODEL_ARGUMENTS = ("--model", SAVED_RUN_DIRECTORY, "--precision", "float32")


def invoke_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("small"), range(1000, 1008))


def test_version_prints_installed_version():
    assert invoke_command("--version").stdout == f"boxwright {version('boxwright')}\n"


def test_cli_imports_no_heavy_library():
    program = "import sys, boxwright.cli; print({'numpy', 'PIL', 'rich', 'msgspec', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_predict_json_has_documented_keys(small_dataset):
    result = json.loads(invoke_command("predict", small_dataset / "shapes1002.jpg", *MODEL_ARGUMENTS, "--json").stdout)
    assert set(result) == {"image", "width", "height", "detections"}
    assert set(result["detections"][0]) == {"label", "score", "box"}


def test_predict_json_evaluates_like_model(small_dataset, tmp_path):
    predictions_path = tmp_path / "predictions.jsonl"
    predictions_path.write_text(
        invoke_command("predict", small_dataset, *MODEL_ARGUMENTS, "--json", "--score", 0.005).stdout
    )
    actual = json.loads(invoke_command("evaluate", small_dataset, "--predictions", predictions_path, "--json").stdout)
    expected = json.loads(
        invoke_command("evaluate", small_dataset, *MODEL_ARGUMENTS, "--split", "all", "--json").stdout
    )
    assert actual["AP"] == pytest.approx(expected["AP"], abs=0.005)


def test_predict_keeps_only_requested_classes(small_dataset, tmp_path):
    invoke_command("predict", small_dataset, *MODEL_ARGUMENTS, "--classes", "circle,square", "--out", tmp_path)
    actual = Counter(detection["label"] for result in read_results(tmp_path) for detection in result["detections"])
    all_results = boxwright.predict(small_dataset, SAVED_RUN_DIRECTORY, precision="float32")
    expected = Counter(name for detections in all_results for name in detections.names)
    assert expected.pop("triangle") > 0
    assert actual == expected


def test_predict_reports_unreadable_image_and_continues(run_cli, tmp_path):
    (write_images(tmp_path, ["b.jpg"]) / "a.jpg").write_text("not an image")
    result = run_cli("predict", tmp_path, *MODEL_ARGUMENTS)
    assert result.returncode == 1
    assert "a.jpg" in result.stderr
    assert "b.jpg" in result.stdout


def test_main_prints_error_without_traceback(run_cli, tmp_path):
    result = run_cli("check", tmp_path / "missing")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == f"Error: {tmp_path / 'missing'} does not exist. Check the path.\n"


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("predict {tmp}/missing.jpg --model {run}", "missing.jpg"),
        ("predict {data} --model {data}/classes.txt", "classes.txt"),
        ("predict {data} --model {tmp}/invalid.onnx", "invalid.onnx"),
        ("predict {data} --model {data}", "model.boxwright"),
        ("predict {data} --stride 0", "--stride 0 is out of range"),
        ("predict {data} --csv", "--csv needs a directory: add --out"),
        ("evaluate {data} --model {run} --split test", "test"),
        ("train {tmp} --out {tmp}/run", "no labels"),
        ("train {data} --out {tmp}/run --batch-size 0", "--batch-size 0"),
    ],
)
def test_invalid_argument_gives_one_line_error(small_dataset, tmp_path, arguments, expected_text):
    (tmp_path / "invalid.onnx").write_text("not a model")
    with pytest.raises(boxwright.BoxwrightError) as raised:
        invoke_command(
            *(word.format(tmp=tmp_path, run=SAVED_RUN_DIRECTORY, data=small_dataset) for word in arguments.split())
        )
    assert expected_text in str(raised.value)
    assert "\n" not in str(raised.value)


def test_benchmark_times_every_step():
    milliseconds = json.loads(invoke_command("benchmark", *MODEL_ARGUMENTS, "--runs", 3, "--json").stdout)[
        "milliseconds"
    ]
    assert set(milliseconds) == {"decode", "resize", "network", "postprocess", "total"}
    assert min(milliseconds.values()) > 0


@pytest.mark.slow
def test_train_with_tiny_budget_warns_and_saves_model(run_cli, shapes_dataset, tmp_path):
    result = run_cli("train", shapes_dataset, "--out", tmp_path, "--preset", "fast", "--minutes", 0.05, "--no-flip")
    assert result.returncode == 0, result.stderr
    assert "Too little time" in result.stderr
    assert "AP50" in result.stdout
    assert "boxwright predict" in result.stdout
