from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from boxwright.data.dataset import Sample
from boxwright.training.loaders.sample import TrainingSample

BOXES = [[0, 0, 10, 10], [20, 20, 40, 40], [45, 45, 60, 60]]


def create_sample():
    sample = Sample.from_boxes(Path("a.jpg"), (64, 64), BOXES, [0, 1, 2])
    return TrainingSample(
        sample=replace(sample, crowd=np.array([True, False, False])),
        ignore=np.array([False, False, True]),
        mask_targets=np.arange(3, dtype=np.uint8).reshape(3, 1, 1),
    )


def test_is_ignored_covers_crowds_and_ignored_objects():
    assert create_sample().is_ignored.tolist() == [True, False, True]


def test_filter_objects_filters_training_fields():
    filtered = create_sample().filter_objects(np.array([False, True, True]))
    assert filtered.labels.tolist() == [1, 2]
    assert filtered.ignore.tolist() == [False, True]
    assert filtered.mask_targets.ravel().tolist() == [1, 2]


def test_crop_to_window_translates_visible_boxes_without_clipping():
    assert create_sample().crop_to_window((15, 15, 50, 50)).boxes.tolist() == [[5, 5, 25, 25], [30, 30, 45, 45]]


def test_decode_image_returns_pixels_of_crop(samples):
    window = (8, 16, 136, 112)
    expected = Image.open(samples[0].path).crop(window)
    np.testing.assert_array_equal(samples[0].crop_to_window(window).decode_image(128).pixels, expected)
