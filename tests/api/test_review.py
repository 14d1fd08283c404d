import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import boxwright
from boxwright import BoxwrightError
from boxwright.cli.app import app
from boxwright.data.writers import WRITERS
from support.output_files import SAVED_RUN_DIRECTORY
from support.shapes import write_shapes


@pytest.fixture(scope="module")
def pseudo_labeled_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("review")
    boxwright.label(write_shapes(directory / "images", range(3)), SAVED_RUN_DIRECTORY, "yolo", directory / "batch")
    return directory / "batch"


@pytest.fixture
def batch(pseudo_labeled_directory, tmp_path):
    return shutil.copytree(pseudo_labeled_directory, tmp_path / "batch")


def list_reviewed_names(data):
    return sorted(sample.path.name for sample in boxwright.read_dataset(data, reviewed_only=True).samples)


def test_review_lists_unreviewed_images_in_review_order(batch):
    expected = [line.split(",")[0] for line in (batch / "review-order.csv").read_text().splitlines()[1:]]
    assert [Path(path).name for path in boxwright.review(batch)["unreviewed"]] == expected


@pytest.mark.parametrize("name", ["shapes1.jpg", "shapes1", "images/all/shapes1.jpg", "labels/all/shapes1.txt"])
def test_reviewed_only_keeps_accepted_and_edited_images(batch, name):
    (batch / "labels/all/shapes2.txt").write_text("0 .5 .5 .1 .1")
    boxwright.review(batch, name)
    assert list_reviewed_names(batch) == ["shapes1.jpg", "shapes2.jpg"]


def test_review_undo_removes_mark(batch):
    boxwright.review(batch, all_images=True)
    boxwright.review(batch, "shapes1.jpg", undo=True)
    assert list_reviewed_names(batch) == ["shapes0.jpg", "shapes2.jpg"]


def test_review_marks_nothing_if_one_name_is_unknown(batch):
    with pytest.raises(BoxwrightError, match="no pseudo-labeled image typo"):
        boxwright.review(batch, ["shapes1.jpg", "typo.jpg"])
    assert boxwright.review(batch)["reviewed"] == []


def test_review_refuses_directory_without_marker(tmp_path):
    with pytest.raises(BoxwrightError, match="contains no unreviewed"):
        boxwright.review(write_shapes(tmp_path, [0]), all_images=True)


def test_reviewed_only_refuses_dataset_without_reviewed_image(batch):
    with pytest.raises(BoxwrightError, match="leaves no image"):
        list_reviewed_names(batch)


def test_reviewed_only_keeps_other_datasets(batch, tmp_path):
    assert list_reviewed_names([batch, write_shapes(tmp_path / "first", [7])]) == ["shapes7.jpg"]


@pytest.mark.parametrize("format_name", WRITERS)
def test_convert_keeps_review_status(batch, tmp_path, format_name):
    boxwright.review(batch, "shapes1.jpg")
    boxwright.convert(batch, format_name, tmp_path / "converted")
    assert list_reviewed_names(tmp_path / "converted") == ["shapes1.jpg"]


def test_submitted_label_studio_task_counts_as_reviewed(batch, tmp_path):
    boxwright.convert(batch, "label-studio", tmp_path / "project")
    tasks_path = tmp_path / "project/tasks.json"
    tasks = json.loads(tasks_path.read_text())
    tasks[0]["annotations"] = tasks[0]["predictions"]
    tasks_path.write_text(json.dumps(tasks))
    assert list_reviewed_names(tmp_path / "project") == [Path(tasks[0]["data"]["image"]).name]


def test_review_command_marks_images_for_data_commands(batch):
    runner = CliRunner()
    assert runner.invoke(app, ["review", str(batch), "shapes0.jpg"]).stdout.startswith("1 of 3 images are reviewed.")
    arguments = ["evaluate", str(batch), "--model", str(SAVED_RUN_DIRECTORY), "--reviewed-only", "--json"]
    assert json.loads(runner.invoke(app, arguments, catch_exceptions=False).stdout)["images"] == 1
