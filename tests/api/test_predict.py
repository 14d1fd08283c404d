import inspect

import numpy as np
import pytest
import typer.main
from PIL import Image

import boxwright
from boxwright import BoxwrightError
from boxwright.cli import app
from support.output_files import SAVED_RUN_DIRECTORY, write_images
from support.shapes import draw_shapes


@pytest.fixture(scope="module")
def detector():
    return boxwright.load(SAVED_RUN_DIRECTORY, precision="float32", threads=1)


@pytest.mark.parametrize("command", ["predict", "propose"])
def test_function_takes_every_option_of_its_command(command):
    options = {parameter.name for parameter in typer.main.get_command(app).commands[command].params}
    assert options - set(inspect.signature(getattr(boxwright, command)).parameters) == {"as_json"}


def test_predict_passes_runtime_options_to_load(tmp_path):
    with pytest.raises(BoxwrightError, match="precision='float8'"):
        boxwright.predict(tmp_path, SAVED_RUN_DIRECTORY, precision="float8")


def test_predict_applies_levels_to_loaded_detector(detector, tmp_path):
    Image.fromarray(np.full((32, 32), 1000, np.uint16)).save(tmp_path / "a.png")
    [detections] = boxwright.predict(tmp_path, detector, levels=(0, 2000), score=1)
    assert np.asarray(detections.draw()).mean() == pytest.approx(128, abs=1)


@pytest.mark.parametrize("wrap", [np.asarray, lambda image: image, lambda image: [image], lambda image: iter([image])])
def test_predict_accepts_images_in_memory(detector, wrap):
    image = draw_shapes(1002)[0]
    [detections] = boxwright.predict(wrap(image), detector)
    assert len(detections) > 0
    assert detections.to_json() == detector(image).to_json()


def test_predict_refuses_to_save_images_in_memory(detector, tmp_path):
    with pytest.raises(BoxwrightError, match="out needs sources that are paths"):
        boxwright.predict(draw_shapes(1002)[0], detector, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 0}, "stride=0"),
        ({"iou": 2}, "iou=2"),
        ({"size": 1}, "size=1"),
        ({"shard": (3, 2)}, r"shard=\(3, 2\)"),
    ],
)
def test_predict_rejects_invalid_option_before_writing(detector, tmp_path, options, message):
    with pytest.raises(BoxwrightError, match=message):
        boxwright.predict(write_images(tmp_path / "images", ["a.jpg"]), detector, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_predict_counts_skipped_image_files(detector, tmp_path, caplog):
    write_images(tmp_path, ["a.jpg"])
    for name in ("b.cr2", "c.dcm", "notes.txt"):
        (tmp_path / name).write_text("content")
    list(boxwright.predict(tmp_path, detector))
    assert "Skipped 2 image file" in caplog.text
