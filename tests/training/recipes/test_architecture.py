"""Planning a family from its objects: nearly every object of every class must have a window, a cell or an anchor."""

from functools import cache

import numpy as np
import pytest
import torch

import boxwright
from boxwright.nn.grid_vectors import grid_target
from boxwright.training.config import TrainingConfig
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.recipes.architecture import find_cell_collisions, plan_architecture
from support.object_coverage import compute_class_coverage, count_input_pixels, plan_detector
from support.training_runs import create_sample

IMAGE_SIZE = (640, 480)
WINDOW_FAMILIES = ["sliding-window", "overfeat"]
PLANNED_FAMILIES = [*WINDOW_FAMILIES, "yolo-grid", "faster-rcnn"]


@cache
def create_samples(object_sizes, object_counts=(6, 1), aspect_ratios=(1, 1), image_size=IMAGE_SIZE):
    """Return 40 images with randomly placed objects. Each argument but the last has one value per class."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(object_sizes)), object_counts)
    shapes = np.array(object_sizes)[:, None] * np.power.outer(aspect_ratios, [-0.5, 0.5])
    samples = []
    for _ in range(40):
        sizes = shapes[labels] * rng.uniform(0.85, 1.15, (len(labels), 1))
        corners = rng.random(sizes.shape) * (image_size - sizes)
        samples.append(create_sample(np.hstack([corners, corners + sizes]), image_size, labels))
    return samples


def plan_config(samples, family, **options):
    return plan_architecture(TrainingConfig(family=family, **options), samples)


@pytest.mark.parametrize("family", PLANNED_FAMILIES)
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([(120, 250)], id="large"),
        pytest.param([(40, 30)], id="small"),
        pytest.param([(14, 18)], id="tiny"),
        pytest.param([(100, 20), (30, 1)], id="rare small class"),
        pytest.param([(20, 350), (100, 1)], id="rare large class"),
        pytest.param([(70, 70), (30, 1), (1, 4)], id="rare narrow class"),
    ],
)
def test_default_plan_represents_every_class(family, arguments):
    samples = create_samples(*arguments)
    coverage = compute_class_coverage(plan_detector(samples, family), samples)
    assert min(coverage.values()) >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize(("name", "min_coverage"), [("bccd", 0.95), ("aquarium", 0.85)])
def test_default_plan_represents_public_dataset(shared_data_directory, name, min_coverage):
    dataset = boxwright.read_dataset(shared_data_directory / name)
    samples = [TrainingSample.from_sample(sample) for sample in dataset.split("train")]
    for family in PLANNED_FAMILIES:
        coverage = compute_class_coverage(plan_detector(samples, family), samples)
        assert np.mean(list(coverage.values())) >= min_coverage, family


@pytest.mark.parametrize("family", WINDOW_FAMILIES)
@pytest.mark.parametrize(("object_size", "expected"), [(150, (None, False)), (35, (None, True)), (14, ("fast", True))])
def test_smaller_objects_get_a_smaller_window_and_then_a_mobile_backbone(family, object_size, expected):
    config = plan_config(create_samples((object_size, 200)), family)
    assert (config.preset, config.options.get("small_window", False)) == expected


@pytest.mark.parametrize("family", WINDOW_FAMILIES)
def test_pyramid_area_is_bounded_for_objects_of_two_pixels(family, caplog):
    detector = plan_detector(create_samples((2, 200)), family)
    assert count_input_pixels(detector.plan, IMAGE_SIZE) < 8e6
    assert "the pyramid misses the small objects" in caplog.text


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("sliding-window", {"small_window": "false"}),
        ("yolo-grid", {"grid": 7, "boxes": 2}),
        ("faster-rcnn", {"anchor_sizes": "128,256,512", "anchor_ratios": "1"}),
    ],
)
def test_explicit_options_override_the_plan(family, options):
    assert plan_config(create_samples((14, 18)), family, options=options).options == options


@pytest.mark.parametrize("options", [{"preset": "accurate"}, {"backbone": "resnet18"}, {"size": 640}])
def test_explicit_cost_settings_keep_the_preset(options):
    assert plan_config(create_samples((14, 18)), "overfeat", **options).preset != "fast"


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("overfeat", {}),
        ("yolo-grid", {"grid": 7}),
        ("faster-rcnn", {"anchor_sizes": (28, 56), "anchor_ratios": (0.5, 1, 2)}),
    ],
)
def test_objects_that_are_large_on_a_tile_keep_the_standard_options(family, expected):
    samples = create_samples((60, 80), image_size=(6000, 4000))
    assert plan_config(samples, family, tile=320).options == expected


@pytest.mark.parametrize("grid_size", [1, 3, 7])
def test_cell_collisions_equal_the_objects_missing_from_the_target(grid_size):
    for sample in create_samples((100, 20), (30, 1))[:5]:
        target = grid_target(torch.from_numpy(sample.boxes), torch.from_numpy(sample.labels), sample.size, grid_size, 2)
        kept_labels = sample.labels[~find_cell_collisions(sample, grid_size)]
        assert np.bincount(kept_labels, minlength=2).tolist() == target[..., 5:].sum((0, 1)).tolist()
