"""The manual's links resolve, and its `sh` and `python` blocks run.

The blocks are a smoke test: they run on generated images, with every training budget reduced to one epoch.
A block that needs a camera, a stream or a large download is marked `console` or `pycon`, and is not run.
"""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import uvicorn
from msgspec.structs import replace
from typer.testing import CliRunner

import boxwright
from boxwright.cli import app
from boxwright.training import trainer
from support.shapes import draw_shapes, write_shapes
from support.training_launchers import TINY_BACKBONE_OPTIONS
from support.videos import write_video

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
MINIMAL_BUDGET = {"minutes": None, "epochs": 1, "size": 64, "batch_size": None, "warm_start": False}
DATASET_NAMES = ("cells", "more-cells", "first-30", "aerial", "voc07", "batch1", "batch2", "shapes")
IMAGE_NAMES = ("a.jpg", "photo.jpg", "slide.jpg", "survey.tif", "photos/b.jpg", "blanks/c.jpg", "more-images/d.jpg")
RUN_FAMILIES = {
    "cells": "yolo",
    "new": "yolo",
    "localizer": "localizer",
    "overfeat": "overfeat",
    "faster-rcnn": "faster-rcnn",
}


def extract_examples(page):
    """Yield each Python block as a string, and each `boxwright` command as a list of arguments."""
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        if language == "python":
            yield code
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                words = shlex.split(line, comments=True)
                if words and words[0] in ("boxwright", "torchrun"):  # test_distributed.py covers torchrun itself.
                    yield words[words.index("boxwright") + 1 :]


@pytest.fixture(scope="module")
def minimal_training(float32_training, tmp_path_factory):
    """Replace every training run by a minimal one, which equal configurations share."""
    run_training = trainer.run_training
    run_directories = {}

    def run_minimal_training(dataset, output_directory, config, timer, **options):
        family_options = dict(config.options)
        if config.family == "rcnn":
            family_options |= {"crop": 64, "proposals": 20}
        preset = "accurate" if "accurate" in output_directory.name else "fast"  # A teacher must be accurate.
        config = replace(
            config, **MINIMAL_BUDGET, family=config.family or "yolo", options=family_options, preset=preset
        )
        if preset == "fast" and not (config.backbone or config.start_from):
            config = replace(config, **TINY_BACKBONE_OPTIONS)
        key = repr((config, dataset.names))
        if key not in run_directories:
            run_directories[key] = tmp_path_factory.mktemp("run")
            options |= {"device": "cpu", "resume": False, "overwrite": False}
            run_training(dataset, run_directories[key], config, timer, **options)
        shutil.copytree(run_directories[key], output_directory, dirs_exist_ok=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "run_training", run_minimal_training)
        yield


@pytest.fixture(scope="module")
def docs_workspace(minimal_training, tmp_path_factory):
    """A directory with the files that the examples name."""
    directory = tmp_path_factory.mktemp("workspace")
    for name in DATASET_NAMES:
        first_seed = 20 if name in ("more-cells", "batch2") else 0
        class_names = ["RBC", "Wbc" if name == "batch1" else "WBC", "dust"]
        for split, offsets in {"train": range(4), "val": range(4, 6)}.items():
            seeds = [first_seed + offset for offset in offsets]
            split_directory = write_shapes(directory / name / split, seeds, polygons=True)
            (split_directory / "classes.txt").write_text("\n".join(class_names))
    shutil.make_archive(directory / "batch2", "zip", directory / "batch2")
    for seed, name in enumerate(IMAGE_NAMES, 100):
        (directory / name).parent.mkdir(exist_ok=True)
        draw_shapes(seed)[0].save(directory / name)
    runpy.run_path(ROOT / "examples/generate_shapes.py")["write_scenes"](directory / "scenes")
    write_video(directory / "clip.mp4", range(4))
    for name, family in RUN_FAMILIES.items():
        boxwright.train(directory / "cells", directory / "runs" / name, family=family)
    boxwright.convert(directory / "cells", "coco", directory / "coco")
    annotations = json.loads((directory / "coco/annotations/instances_val.json").read_text())["annotations"]
    (directory / "results.json").write_text(json.dumps([{**annotation, "score": 0.05} for annotation in annotations]))
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(extract_examples(page))], ids=lambda page: page.name)
def test_docs_examples_run(page, docs_workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(docs_workspace, tmp_path / "workspace"))
    monkeypatch.setattr(uvicorn.Server, "run", lambda self, sockets: None)  # It would never return.
    namespace = {"boxwright": boxwright}
    for example in extract_examples(page):
        shutil.rmtree("detections", ignore_errors=True)  # Several examples write there.
        if isinstance(example, str):
            exec(example, namespace)
            continue
        arguments = [*example, "--port", "0"] if example[0] == "serve" else example
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, (example, result.output)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, relative_path


def test_python_page_names_every_public_function():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    assert [name for name in dir(boxwright) if not re.search(rf"`(boxwright\.)?{name}\b", page)] == []
