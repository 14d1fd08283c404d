import numpy as np
import pytest

from boxwright import BoxwrightError, dataset_from_arrays
from support.label_files import get_objects_by_image

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 20, 30, 3), np.uint8)


@pytest.fixture
def dataset():
    return dataset_from_arrays(IMAGES, [[[1, 2, 3, 4]], []], [[1], []], ["cat", "dog"], ["train", "valid"])


def test_dataset_from_arrays_keeps_objects(dataset):
    assert list(get_objects_by_image(dataset).values()) == [[("dog", [1, 2, 3, 4])], []]


def test_dataset_from_arrays_stores_pixels_losslessly(dataset):
    np.testing.assert_array_equal(dataset.split("val")[0].decode_image(30).pixels, IMAGES[1])


@pytest.mark.parametrize(
    ("boxes", "labels", "message"),
    [
        ([[[5, 5, 3, 4]]], [["cat"]], r"boxes\[0\] must be finite, with x1 < x2"),
        ([[]], [["cat"]], r"boxes\[0\] must have shape \(1, 4\)"),
        ([[[1, 2, 3, 4]]], [["cow"]], r"labels\[0\] contains 'cow'"),
        ([], [["cat"]], "not 1, 0, 1 and 1"),
    ],
)
def test_dataset_from_arrays_error_names_argument(boxes, labels, message):
    with pytest.raises(BoxwrightError, match=message):
        dataset_from_arrays(IMAGES[:1], boxes, labels, ["cat"])
