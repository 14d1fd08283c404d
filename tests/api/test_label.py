import shutil

import pytest
from PIL import Image
from typer.testing import CliRunner

import boxwright
from boxwright.artifacts.card import DataProvenance
from boxwright.cli.app import app
from boxwright.data.duplicates import compute_content_hash
from boxwright.data.writers import WRITERS
from support.output_files import SAVED_RUN_DIRECTORY
from support.shapes import HEIGHT, WIDTH, write_shapes


@pytest.fixture(scope="module")
def detector():
    return boxwright.load(SAVED_RUN_DIRECTORY)


@pytest.fixture
def image_directory(tmp_path):
    return write_shapes(tmp_path / "images", range(1000, 1005))


@pytest.mark.parametrize("format_name", WRITERS)
def test_label_output_reads_back_as_unreviewed_predictions(detector, image_directory, tmp_path, format_name):
    boxwright.label(image_directory, detector, format_name, tmp_path / "output")
    metrics = boxwright.evaluate(tmp_path / "output", detector)
    assert metrics["AP50"] == pytest.approx(1)
    assert metrics["unreviewed_images"] == 5


def test_label_does_not_rank_image_without_detections_last(detector, image_directory, tmp_path):
    Image.new("RGB", (WIDTH, HEIGHT), "gray").save(image_directory / "blank.jpg")
    labeled_directory = write_shapes(tmp_path / "labeled", range(5))
    rows = boxwright.label(image_directory, detector, "coco", tmp_path / "output", labelled=labeled_directory)
    assert ("blank.jpg", 0) in [(row["image"], row["boxes"]) for row in rows[:3]]


def test_label_ranks_near_duplicate_of_labeled_image_last(detector, image_directory, tmp_path):
    first_name = boxwright.label(image_directory, detector, "coco", tmp_path / "first")[0]["image"]
    labeled = boxwright.dataset_from_arrays([Image.open(image_directory / first_name)], [[[0, 0, 9, 9]]], [["circle"]])
    rows = boxwright.label(image_directory, detector, "coco", tmp_path / "second", labelled=labeled)
    assert rows[-1]["image"] == first_name


def test_label_writes_tiled_detections(detector, image_directory, tmp_path):
    tiled_detector = detector.with_tile_size(160)
    image_path = image_directory / "shapes1000.jpg"
    (row,) = boxwright.label(image_path, tiled_detector, "coco", tmp_path / "output")
    assert row["boxes"] == len(tiled_detector(image_path))


def test_label_reports_unreadable_image_and_continues(detector, image_directory, tmp_path):
    (image_directory / "broken.jpg").write_text("text")
    errors = []
    rows = boxwright.label(image_directory, detector, "coco", tmp_path / "output", on_error=errors.append)
    assert len(rows) == 5
    assert len(errors) == 1


def test_label_refuses_nonempty_directory(detector, image_directory, tmp_path):
    boxwright.label(image_directory, detector, "coco", tmp_path / "output")
    with pytest.raises(boxwright.BoxwrightError, match="not an empty directory"):
        boxwright.label(image_directory, detector, "coco", tmp_path / "output")


def test_label_limit_skips_labeled_trained_and_duplicate_images(detector, image_directory, tmp_path):
    write_shapes(image_directory, [1])
    provenance = DataProvenance(trained_on=(compute_content_hash(image_directory / "shapes1.jpg"),))
    for seed in (1, 1001, 1002, 1003):
        (image_directory / f"shapes{seed}.txt").unlink()
    for copy_index in range(3):
        shutil.copy(image_directory / "shapes1001.jpg", image_directory / f"shapes1001-{copy_index}.jpg")
    rows = boxwright.label(
        image_directory, detector.replace_card(exposure=provenance), "yolo", tmp_path / "output", limit=3
    )
    assert sorted(row["image"][:10] for row in rows) == ["shapes1001", "shapes1002", "shapes1003"]


def test_label_command_prints_summary_and_next_step(image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["label", "images", "--model", str(SAVED_RUN_DIRECTORY), "--to", "yolo", "--out", "to correct"]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert output.startswith("Wrote 5 images")
    assert "boxwright train 'to correct' --reviewed-only" in output
