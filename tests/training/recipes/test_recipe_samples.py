"""The samples that the recipes train on."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from boxwright.training.recipes.grid import add_localizer_crops, report_cell_collisions
from boxwright.training.recipes.linear_fit import compute_class_ious
from boxwright.training.step import TrainingStep
from support.shapes import write_shapes
from support.training_runs import build_run, create_sample

COLLIDING_SAMPLE = create_sample([[5, 5, 15, 15], [5, 5, 35, 35], [75, 75, 85, 85]], size=(100, 100))


def test_grid_reports_objects_that_share_a_cell(caplog):
    caplog.set_level(logging.INFO, "boxwright")
    assert report_cell_collisions([COLLIDING_SAMPLE] * 2, grid_size=3) == 2
    assert "2 of 6 objects share a cell" in caplog.text


def test_localizer_warns_of_images_with_several_objects(caplog):
    report_cell_collisions([COLLIDING_SAMPLE], grid_size=1)
    assert "1 images have several objects" in caplog.text


def test_localizer_crops_add_one_background_and_one_object_crop_per_four_images():
    samples = add_localizer_crops([create_sample([[10, 10, 60, 60]])] * 8)
    assert [len(sample.boxes) for sample in samples if sample.crop] == [0, 1, 0, 1]


def test_svm_ignores_regions_of_an_unlabeled_class():
    sample = create_sample([[0, 0, 10, 10]])
    sample = replace(sample, sample=replace(sample.sample, unlabeled_classes=(1,)))
    ious = compute_class_ious(sample, np.float32([[0, 0, 10, 10], [50, 50, 60, 60]]))
    np.testing.assert_equal(ious, {0: [1, 0], 1: [np.nan, np.nan]})


def test_svm_ignores_regions_inside_an_ignored_object():
    sample = replace(create_sample([[0, 0, 40, 40]]), ignore=np.array([True]))
    ious = compute_class_ious(sample, np.float32([[0, 0, 10, 10], [50, 50, 60, 60]]))
    np.testing.assert_equal(ious, {0: [np.nan, 0]})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sliding-window", "overfeat"])
def test_window_recipe_trains_on_tiny_thin_and_empty_images(tmp_path, family):
    data = write_shapes(tmp_path / "data/train", range(2))
    write_shapes(tmp_path / "data/val", [2])
    images = {"dot": ((1, 1), ""), "thin": ((3000, 9), "0 .5 .5 .01 1"), "tiny": ((20, 20), "1 .5 .5 1 1")}
    for name, (size, labels) in images.items():
        Image.new("RGB", size, "teal").save(data / f"{name}.png")
        (data / f"{name}.txt").write_text(labels)
    recipe, context, state = build_run(data.parent, tmp_path / "run", family=family, size=96, batch_size=10)
    batch = recipe.create_loader(context).load_batch(1, 0.5)
    assert {context.train_samples[index].path.stem for index in batch.sample_indices} >= images.keys()
    assert TrainingStep(state.network, context.device, 1e-3).run_step(batch, 1, 0.5) is not None
