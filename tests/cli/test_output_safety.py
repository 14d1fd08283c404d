"""One table over every output option: a command replaces only files that it can prove it wrote."""

import inspect
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import typer.main
from typer.testing import CliRunner

from boxwright import BoxwrightError
from boxwright.cli.app import COMMANDS, app
from support.output_files import LATIN_1_STEM, SAVED_RUN_DIRECTORY, read_visible_files
from support.shapes import write_shapes
from support.yolo_exports import write_yolo_export


class OutputOption(NamedTuple):
    arguments: str  # ends with the option and its value, which is below `outputs/`
    written_files: tuple[str, ...]  # relative to `outputs/`
    is_repeatable: bool = True  # False if the command accepts only a new path
    trains: bool = False

    @property
    def key(self):
        command, *_, flag, _ = self.arguments.split()
        return command, flag


RUN_FILES = ("run.json", "split.json", "metrics.jsonl", "weights.safetensors", "model.boxwright", "report.html")
COMPARISON_FILES = ("comparison.json", "comparison.md", "comparison.png", "pictures.jpg")
PREDICTION_FILES = ("detections.jsonl", "detections.csv", "counts.csv", "shapes0.jpg")
TRACKING_FILES = ("tracks.txt", "tracks.jsonl", "tracks.mp4", "summary.json", "events.csv")
OUTPUT_OPTIONS = [
    OutputOption("check data --sheet outputs/sheet.jpg", ("sheet.jpg",)),
    OutputOption("evaluate data --model run --split all --report outputs/report.html", ("report.html",)),
    OutputOption("evaluate data --model run --split all --save-results outputs/results.json", ("results.json",)),
    OutputOption("export run --out outputs/model.onnx", ("model.onnx",)),
    OutputOption("import yolo.onnx --out outputs/yolo.boxwright", ("yolo.boxwright",)),
    OutputOption("inspect run --image data/shapes0.jpg --out outputs/maps.png", ("maps.png",)),
    OutputOption("inspect run --image data/shapes0.jpg --out outputs/stages.html", ("stages.html",)),
    OutputOption("predict data --model run --csv --crops --overwrite --out outputs", PREDICTION_FILES),
    OutputOption("track data --model run --out outputs", TRACKING_FILES),
    OutputOption("propose data --mode single --overwrite --out outputs", ("proposals.jsonl", "shapes0.jpg")),
    OutputOption(
        "thresholds data --model run --split all --out outputs/a.boxwright", ("a.boxwright",), is_repeatable=False
    ),
    OutputOption("convert data --to yolo --out outputs", ("data.yaml",), is_repeatable=False),
    OutputOption("label data --model run --to coco --out outputs", ("review-order.csv",), is_repeatable=False),
    OutputOption("train data --preset fast --epochs 1 --overwrite --out outputs", RUN_FILES, trains=True),
    OutputOption("compare data --families yolo --minutes 0.1 --out outputs", COMPARISON_FILES, trains=True),
]
INPUT_FLAGS = {"--images", "--negatives", "--predictions", "--calibrate", "--image", "--labelled", "--unlabelled"}


def invoke_command(option):
    result = CliRunner().invoke(app, option.arguments.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def assert_refuses(option):
    expected = read_visible_files(Path())
    with pytest.raises(BoxwrightError, match=r"would replace|not an empty directory|new file|already"):
        invoke_command(option)
    assert read_visible_files(Path()) == expected


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    directory = tmp_path / "workspace"
    data_directory = write_shapes(directory / "data", range(3))
    if sys.platform == "linux":  # Every output must also cope with a file name that is not UTF-8.
        for path in list(data_directory.glob("shapes1.*")):
            path.rename(path.with_stem(LATIN_1_STEM))
    shutil.copytree(SAVED_RUN_DIRECTORY, directory / "run")
    write_yolo_export(directory / "yolo.onnx")
    monkeypatch.chdir(directory)
    return directory


def test_table_lists_every_output_option():
    output_options = set()
    for command_name, command in typer.main.get_command(app).commands.items():
        annotations = inspect.get_annotations(COMMANDS[command_name])
        for parameter in command.params:
            flag = parameter.opts[0]
            names_path = "Path" in repr(annotations[parameter.name]) or re.match("--(out|save)", flag)
            if parameter.param_type_name == "option" and names_path and flag not in INPUT_FLAGS:
                output_options.add((command_name, flag))
    assert output_options == {option.key for option in OUTPUT_OPTIONS}


@pytest.mark.parametrize(
    ("option", "name"),
    [
        pytest.param(option, name, id=f"{option.key[0]}-{name}")
        for option in OUTPUT_OPTIONS
        for name in option.written_files
    ],
)
def test_output_option_refuses_user_file(workspace, option, name):
    (workspace / "outputs").mkdir()
    (workspace / "outputs" / name).write_text("the user's content")
    assert_refuses(option)


@pytest.mark.slow
@pytest.mark.parametrize(
    "option", [option for option in OUTPUT_OPTIONS if not option.trains], ids=lambda option: "".join(option.key)
)
def test_output_option_replaces_only_unmodified_own_output(workspace, monkeypatch, option):
    invoke_command(option)
    monkeypatch.chdir(workspace.parent)
    monkeypatch.chdir(workspace.rename(workspace.with_name("moved")))
    if option.is_repeatable:
        invoke_command(option)
    assert not list(Path().rglob("*.partial"))
    edited_path = Path("outputs", option.written_files[-1])
    edited_path.write_bytes(edited_path.read_bytes() + b"\n")
    assert_refuses(option)
