"""Regenerate docs/guide/figures: `guide_figures.py WORK_DIRECTORY [FIGURE_NAME...]`

It needs the `dev` extra and Chromium. The data and the runs that `WORK_DIRECTORY` lacks are created first, which takes
about five minutes. Afterwards, check that each figure still shows what its page says.
"""

import io
import shutil
import subprocess
import sys
from contextlib import chdir
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

import boxwright
from boxwright import geometry
from boxwright.images.drawing import draw_boxes

ROOT = Path(__file__).resolve().parents[1]
FIGURE_DIRECTORY = ROOT / "docs" / "guide" / "figures"
PHOTO_DIRECTORY = distribution("scikit-image").locate_file("skimage/data")
TRAINING_MINUTES = 0.7
TRAINING_OPTIONS = {
    "localizer": {},
    "sliding-window": {},
    "overfeat": {},
    "rcnn": {},
    "faster-rcnn": {"masks": True},
    "yolo-grid": {},
}
VIEWPORT = {"width": 900, "height": 900}
SMALL_SCENE_BOXES = [[40, 64, 104, 128], [150, 90, 162, 102], [200, 92, 208, 100]]
BOX_OFFSET = 3  # pixels


class Screenshot(NamedTuple):
    """An element of the page of `inspect`, or without an image, of the model's evaluation report."""

    model: str
    image_path: str | Path | None
    selector: str


SCREENSHOTS = {
    "localizer": Screenshot("runs/localizer", "scenes/one.png", "#grid"),
    "localizer-failure": Screenshot("runs/localizer", "scenes/three.png", "#detections figure"),
    "precision-recall": Screenshot("runs/localizer", None, "section:has(h2:text('Precision against recall'))"),
    "pyramid": Screenshot("runs/sliding-window", "scenes/three.png", "#pyramid"),
    "nms": Screenshot("runs/sliding-window", "scenes/three.png", "#nms"),
    "nms-failure": Screenshot("runs/sliding-window", "scenes/overlapping.png", "#nms .panels"),
    "score-maps": Screenshot("runs/overfeat", "scenes/three.png", "#score-maps"),
    "overfeat-regression": Screenshot("runs/overfeat", "scenes/three.png", "#box-regression"),
    "overfeat-failure": Screenshot("runs/overfeat", "scenes/small.png", "#detections figure"),
    "selective-search": Screenshot("runs/rcnn", PHOTO_DIRECTORY / "astronaut.png", "#selective-search"),
    "warped-crops": Screenshot("runs/rcnn", "scenes/three.png", "#crops"),
    "rcnn-failure": Screenshot("runs/rcnn", "scenes/touching.png", "#proposals figure"),
    "roi-pooling": Screenshot("runs/faster-rcnn", "scenes/three.png", "#roi-pooling figure"),
    "anchors": Screenshot("runs/faster-rcnn", "scenes/three.png", "#anchors"),
    "masks": Screenshot("runs/faster-rcnn", "scenes/three.png", "#detections figure"),
    "anchors-failure": Screenshot("runs/faster-rcnn", "scenes/elongated.png", "#box-regression .panels"),
    "grid": Screenshot("runs/yolo-grid", "scenes/three.png", "#grid"),
    "grid-failure": Screenshot("runs/yolo-grid", "scenes/concentric.png", "#grid .panels"),
    "yolo-score-maps": Screenshot("voc-fast", PHOTO_DIRECTORY / "motorcycle_left.png", "#score-maps"),
}


def train_missing_runs():
    if not Path("shapes").exists():
        subprocess.run([sys.executable, ROOT / "examples" / "generate_shapes.py"], check=True)
    for family, options in TRAINING_OPTIONS.items():
        run_directory = Path("runs", family)
        if not run_directory.exists():
            boxwright.train("shapes", run_directory, family=family, preset="fast", minutes=TRAINING_MINUTES, **options)


@cache
def write_page(model, image_path):
    """Write the page that a `Screenshot` is taken from, and return its URL."""
    page_path = Path(f"{Path(model).name}-{Path(image_path or 'report').stem}.html")
    if image_path:
        boxwright.inspect(model, image=image_path, out=page_path)
    else:
        boxwright.evaluate("shapes", model, report=page_path)
    return page_path.resolve().as_uri()


def draw_offset_boxes(zoom=3):
    """Draw the circles of one scene with their true boxes, and with boxes that are `BOX_OFFSET` pixels off."""
    with Image.open("scenes/small.png") as scene:
        image = scene.resize((zoom * scene.width, zoom * scene.height))
    gt_boxes = zoom * np.array(SMALL_SCENE_BOXES, np.float32)
    for box in gt_boxes.tolist():
        ImageDraw.Draw(image).rectangle(box, outline="white", width=2)
    boxes = gt_boxes - zoom * BOX_OFFSET
    captions = [f"IoU {iou:.2f}" for iou in geometry.iou(boxes, gt_boxes)]
    drawing = draw_boxes(np.asarray(image), boxes, [0] * len(boxes), captions)
    return drawing.crop((0, image.height // 4, image.width, 3 * image.height // 4))


def save_figure(image, name):
    image.convert("RGB").save(FIGURE_DIRECTORY / f"{name}.webp", quality=85)


def main(work_directory, *figure_names):
    Path(work_directory).mkdir(parents=True, exist_ok=True)
    with chdir(work_directory):
        train_missing_runs()
        save_figure(draw_offset_boxes(), "iou-failure")
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport=VIEWPORT)
            for name in figure_names or SCREENSHOTS:
                model, image_path, selector = SCREENSHOTS[name]
                page.goto(write_page(model, image_path))
                save_figure(Image.open(io.BytesIO(page.locator(selector).screenshot())), name)


if __name__ == "__main__":
    main(*sys.argv[1:])
