import numpy as np
import pytest
import torch

from boxwright.data.dataset import Sample
from boxwright.nn.window_geometry import WindowGeometry
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.loaders.window_loader import CROPS_PER_VIEW, WindowLoader
from boxwright.training.planning.plan import TrainingPlan
from support.white_boxes import GEOMETRIC_AUGMENTATIONS, compute_box_mismatch, mark_unlabeled

PLAN = TrainingPlan(
    size=256,
    canvas=(128, 96),
    batch_size=4,
    bfloat16=False,
    val_count=0,
    stages=(),
    pyramid=(1, 0.5),
    aspects=(0.7, 1.4),
)
TIGHT_WINDOWS = WindowGeometry(window_size=64, stride=16, object_size=64, scale_count=None, aspect_ratios=None)


def create_loader(samples):
    return WindowLoader(samples, plan=PLAN, windows=TIGHT_WINDOWS, augmentations=GEOMETRIC_AUGMENTATIONS, seed=0)


@pytest.mark.parametrize(
    ("step", "progress", "expected_shape"),
    [(1, 0.0, (4 * CROPS_PER_VIEW, 64, 64, 3)), (4, 0.5, (4 * CROPS_PER_VIEW, 64, 64, 3)), (5, 0.5, (4, 96, 128, 3))],
)
def test_window_loader_alternates_crops_and_pyramid_regions(samples, step, progress, expected_shape):
    assert create_loader(samples).load_batch(step, progress).images.shape == expected_shape


@pytest.mark.parametrize("step", range(8))
def test_window_loader_keeps_boxes_on_objects(samples, step):
    batch = create_loader(samples).load_batch(step, 0.5)
    assert len(batch.targets.boxes) > 0
    assert compute_box_mismatch(batch) < 0.01


def test_window_loader_marks_unlabeled_class_in_views_of_its_image(samples):
    batch = create_loader([samples[0], mark_unlabeled(samples[1], (3,))]).load_batch(0, 0)
    expected = [index for index, sample_index in enumerate(batch.sample_indices) if sample_index == 1]
    assert len(expected) == 6
    assert batch.targets.unlabeled_batch_indices.tolist() == expected


def test_window_loader_centers_views_on_a_rare_class(samples):
    boxes = np.array([[0, 0, 20, 20]] * 20 + [[70, 50, 78, 58]], np.float32)
    sample = TrainingSample.from_sample(Sample.from_boxes(samples[0].path, samples[0].size, boxes, [0] * 20 + [1]))
    loader = create_loader([sample])
    labels = torch.cat([loader.load_batch(step, 0).targets.labels for step in range(10)])
    assert (labels == 1).sum() >= 12  # of about 60 views of an object; 3 without oversampling
