"""The page of `inspect`, in Chromium."""

import io
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image
from typer.testing import CliRunner

import boxwright
from boxwright import geometry
from boxwright.cli import app
from boxwright.report.stage_page import CANVAS_SIZE
from support.shapes import WIDTH, draw_shapes
from support.yolo_exports import write_yolo_export

SAVED_RUN_DIRECTORY = Path(__file__).parents[2] / "saved" / "format-1"
FAMILY_STAGES = {
    "localizer": ["grid"],
    "yolo-grid": ["grid"],
    "sliding-window": ["pyramid", "score-maps"],
    "overfeat": ["pyramid", "score-maps", "box-regression"],
    "rcnn": ["selective-search", "proposals", "crops", "box-regression"],
    "fast-rcnn": ["selective-search", "proposals", "roi-pooling", "box-regression"],
    "faster-rcnn": ["anchors", "proposals", "roi-pooling", "box-regression"],
    "yolo": ["score-maps"],
}
IMAGE, OBJECTS = draw_shapes(5)
TOLERANCE = 0.2  # pixels; the page rounds coordinates

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def detector():
    """A model that has converged on shapes."""
    return boxwright.load(SAVED_RUN_DIRECTORY, precision="float32")


@pytest.fixture
def open_page(browser_page, tmp_path):
    def inspect_and_open(model, image=IMAGE):
        boxwright.inspect(model, image=image, out=tmp_path / "stages.html")
        browser_page.goto((tmp_path / "stages.html").as_uri())
        return browser_page

    return inspect_and_open


def read_boxes(page, selector, image_width=WIDTH):
    """Return the visible boxes under `selector`, by descending priority, in pixels of the image."""
    script = "rects => rects.map(rect => rect.getBBox()).map(box => [box.x, box.y, box.width, box.height])"
    xywh_boxes = page.locator(f"{selector} rect:visible").evaluate_all(script)
    return geometry.convert(np.reshape(xywh_boxes, (-1, 4))[::-1], "xywh", "xyxy") * image_width / CANVAS_SIZE


@pytest.mark.parametrize("family", FAMILY_STAGES)
def test_page_shows_stages_of_family(open_page, released_directory, family):
    page = open_page(released_directory / family)
    stage_names = page.locator("section:has(figure svg:visible)").evaluate_all("stages => stages.map(({id}) => id)")
    assert stage_names == ["input", *FAMILY_STAGES[family], "nms", "detections", "receptive-field"]


def test_page_boxes_equal_predictions(open_page, detector):
    page = open_page(detector)
    expected = detector(IMAGE).boxes
    assert len(expected) == len(OBJECTS)
    np.testing.assert_allclose(read_boxes(page, "#detections"), expected, atol=TOLERANCE)
    np.testing.assert_allclose(read_boxes(page, "#nms .bold"), expected, atol=TOLERANCE)
    np.testing.assert_allclose(read_boxes(page, "#nms .thin"), detector(IMAGE, iou=1).boxes, atol=TOLERANCE)


def test_page_slider_shows_boxes_at_its_threshold(open_page, detector):
    page = open_page(detector)
    page.get_by_label("Score threshold").fill("0")
    assert "at a score of 0.01" in page.inner_text("#nms")
    assert len(read_boxes(page, "#nms .thin")) == len(detector(IMAGE, score=0.01, iou=1))


def test_page_proposals_equal_model_proposals(open_page, released_directory):
    model = boxwright.load(released_directory / "faster-rcnn")
    page = open_page(model)
    page.locator("#proposals input").fill("0")
    np.testing.assert_allclose(read_boxes(page, "#proposals"), model.proposals(IMAGE)[:3], atol=TOLERANCE)


def test_page_of_tiled_model_shows_merged_detections(open_page, detector):
    image = Image.fromarray(np.tile(IMAGE, (2, 2, 1)))
    tiled_detector = detector.with_tile_size(WIDTH)
    page = open_page(tiled_detector, image)
    assert page.is_visible("#tiles")
    boxes = read_boxes(page, "#detections", image.width)
    np.testing.assert_allclose(boxes, tiled_detector(image).boxes, atol=2 * TOLERANCE)


def test_page_keeps_names_as_text(open_page, released_directory, tmp_path):
    names = ["<b>x</b>", '"</title></script><b>', "고양이 {{ 1 }}"]
    model = boxwright.load(released_directory / "yolo-grid")
    classes = tuple(replace(category, name=name) for category, name in zip(model.card.classes, names, strict=True))
    IMAGE.save(tmp_path / "a&amp;b.png")
    page = open_page(model.replace_card(classes=classes, score=0.0), tmp_path / "a&amp;b.png")
    assert page.inner_text("h1") == "a&amp;b.png"
    assert page.locator("#grid th").all_text_contents()[-3:] == names
    assert page.locator("b").count() == 0


def test_page_fits_phone_width(open_page, detector):
    page = open_page(detector)
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_inspect_reads_file_object(detector, tmp_path):
    file = io.BytesIO()
    IMAGE.save(file, "PNG")
    file.seek(0)
    boxwright.inspect(detector, image=file, out=tmp_path / "a.html")
    assert detector(IMAGE).summary() in (tmp_path / "a.html").read_text("utf-8")


@pytest.fixture
def imported_model_path(tmp_path):
    write_yolo_export(tmp_path / "yolo.onnx")
    boxwright.import_model(tmp_path / "yolo.onnx", tmp_path / "yolo.boxwright")
    return tmp_path / "yolo.boxwright"


def test_inspect_command_shows_imported_model_without_layers(imported_model_path, tmp_path):
    IMAGE.save(tmp_path / "a.png")
    arguments = ["inspect", imported_model_path, "--image", tmp_path / "a.png", "--out", tmp_path / "a.html"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.stdout.endswith("a.html: input, nms, detections\n")


def test_inspect_refuses_layer_table_of_imported_model(imported_model_path):
    with pytest.raises(boxwright.BoxwrightError, match=r"imported from yolo\.onnx"):
        boxwright.inspect(imported_model_path)
