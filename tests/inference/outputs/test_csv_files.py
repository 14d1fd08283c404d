import pytest
from PIL import Image

import boxwright
from boxwright.data.dataset import ObjectClass
from support.output_files import read_table, write_images

UNSAFE_CLASS_NAMES = ["<b>x</b>", "=1+1", "고양이"]


@pytest.fixture
def detections(detector, tmp_path, monkeypatch):
    """Write the tables of an image with objects, an empty one and a broken one, and return the first's detections."""
    monkeypatch.chdir(write_images(tmp_path / "images", ["=cmd.png"]))
    Image.new("RGB", (99, 99), (60, 70, 50)).save("empty.png")
    (tmp_path / "images/broken.png").write_text("not an image")
    renamed = detector.replace_card(classes=tuple(ObjectClass(name, 0) for name in UNSAFE_CLASS_NAMES))
    detections, _ = boxwright.predict(".", renamed, out="../out", csv=True, crops=True, on_error=lambda error: None)
    return detections


@pytest.fixture
def counts(detections, tmp_path):
    return {row["image"]: row for row in read_table(tmp_path / "out/counts.csv")}


def test_counts_of_empty_image_are_zero(counts):
    assert list(counts["empty.png"].items())[3:7] == [
        ("<b>x</b>", "0"),
        ("'=1+1", "0"),
        ("고양이", "0"),
        ("total", "0"),
    ]


def test_counts_escape_formula_in_file_name(detections, counts):
    assert len(detections) > 0
    assert counts["'=cmd.png"]["total"] == str(len(detections))


def test_counts_of_unreadable_image_are_empty(counts):
    assert counts["broken.png"]["total"] == ""
    assert "broken.png" in counts["broken.png"]["error"]


def test_detection_table_has_row_per_detection(detections, tmp_path):
    assert [row["label"].lstrip("'") for row in read_table(tmp_path / "out/detections.csv")] == detections.names
