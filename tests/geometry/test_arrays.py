"""Every public geometry function gives its float64 result for every dtype and for lists."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from boxwright import geometry

NUMPY_DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32"]
TORCH_DTYPES = [*NUMPY_DTYPES, "bfloat16"]
RELATIVE_FORMAT = geometry.BoxFormat("cxcywh", relative=True, origin="bottom-left")
PLACEMENT = geometry.Placement((-2.5, 300), (7, -3))

# Each takes two sets of boxes. Columns of them also serve as scores, labels, points and overlaps.
CALLS = {
    "anchors_at": lambda a, b, column: geometry.anchors_at(column(a, np.s_[:2]), column(b, np.s_[2:])),
    "area": lambda a, b, column: geometry.area(a),
    "centres": lambda a, b, column: geometry.centres(a),
    "clip": lambda a, b, column: geometry.clip(a, (100.5, 70_000)),
    "complete_iou": lambda a, b, column: geometry.complete_iou(a, b),
    "convert": lambda a, b, column: geometry.convert(a, "xywh", RELATIVE_FORMAT, (640, 480)),
    "covered_share": lambda a, b, column: geometry.covered_share(a, b),
    "distance_iou": lambda a, b, column: geometry.distance_iou(a, b),
    "generalized_iou": lambda a, b, column: geometry.generalized_iou(a, b),
    "iou": lambda a, b, column: geometry.iou(a, b),
    "iou_loss": lambda a, b, column: geometry.iou_loss(a, b),
    "match": lambda a, b, column: geometry.match(a, 100, (0, 70.5), keep_best=True),
    "nms": lambda a, b, column: geometry.nms(a, column(b, 0), 0.1234, column(b, 1)),
    "sides": lambda a, b, column: geometry.sides(a),
    "threshold": lambda a, b, column: geometry.threshold(a, b, -0.5, limit=20),
    "BoxCoder": lambda a, b, column: (geometry.BoxCoder().encode(a, b), geometry.BoxCoder(1e9, 1e9).decode(a, b)),
    "Placement": lambda a, b, column: (PLACEMENT.to_view(a), PLACEMENT.to_image(a)),
}


def select_column(boxes, index):
    return [box[index] for box in boxes] if isinstance(boxes, list) else boxes[:, index]


def generate_box_pair(seed, dtype_name):
    """Return two sets of float64 boxes that `dtype_name` represents exactly, and whose areas overflow it."""
    step = 1 if dtype_name.endswith("8") else 256 if "float" in dtype_name or "16" in dtype_name else 2**24
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 64, (2, 12, 2))
    return step * np.concatenate([corners, corners + rng.integers(1, 64, (2, 12, 2))], -1).astype(float)


def assert_calls_match_float64(first, second, convert_boxes):
    for name, call in CALLS.items():
        expected = call(first, second, select_column)
        actual = call(convert_boxes(first), convert_boxes(second), select_column)
        pairs = zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]
        for actual_array, expected_array in pairs:
            tolerance = 1e-5 * max(np.abs(expected_array).max(initial=0), 1)
            np.testing.assert_allclose(actual_array, expected_array, atol=tolerance, err_msg=name)


def test_dtype_tests_cover_every_public_function():
    tested_separately = {"anchor_shapes", "merge_boxes"}
    assert set(geometry.__all__) - {"BoxFormat", "Matches"} == set(CALLS) | tested_separately


@pytest.mark.parametrize("dtype_name", NUMPY_DTYPES)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**31))
def test_geometry_matches_float64_for_numpy_dtype(dtype_name, seed):
    assert_calls_match_float64(*generate_box_pair(seed, dtype_name), lambda boxes: boxes.astype(dtype_name))


@pytest.mark.parametrize("dtype_name", TORCH_DTYPES)
@settings(max_examples=5)
@given(seed=st.integers(0, 2**31))
def test_geometry_matches_float64_for_torch_dtype(dtype_name, seed):
    dtype = getattr(torch, dtype_name)
    assert_calls_match_float64(*generate_box_pair(seed, dtype_name), lambda boxes: torch.tensor(boxes).to(dtype))


@settings(max_examples=5)
@given(seed=st.integers(0, 2**31))
def test_geometry_matches_float64_for_lists(seed):
    assert_calls_match_float64(*generate_box_pair(seed, "int64"), lambda boxes: boxes.astype(int).tolist())


@pytest.mark.parametrize("name", CALLS)
def test_geometry_accepts_empty_lists(name):
    result = CALLS[name]([], [], select_column)
    arrays = result if isinstance(result, tuple) else (result,)
    assert [len(array) for array in arrays] == [0] * len(arrays)


@pytest.mark.parametrize("dtype_name", NUMPY_DTYPES)
def test_merge_boxes_averages_every_dtype(dtype_name):
    boxes = np.array([[0, 0, 100, 100], [1, 1, 101, 101]], dtype_name)
    assert geometry.merge_boxes(boxes, [0.5, 0.5], [3, 3]).boxes.tolist() == [[0.5, 0.5, 100.5, 100.5]]


@pytest.mark.parametrize("dtype_name", NUMPY_DTYPES)
def test_anchor_shapes_accepts_every_dtype(dtype_name):
    assert geometry.anchor_shapes(np.array([101], dtype_name), np.array([4], dtype_name)).tolist() == [[50.5, 202]]


def test_iou_of_disjoint_uint16_boxes_is_zero():
    assert geometry.iou(np.uint16([0, 0, 10, 10]), np.uint16([20, 20, 30, 30])) == 0


def test_iou_accepts_a_list_with_a_tensor():
    assert geometry.iou([0, 0, 10, 10], torch.tensor([[5.0, 0, 15, 10]])).tolist() == pytest.approx([1 / 3])
