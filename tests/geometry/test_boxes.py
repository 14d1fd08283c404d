import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import BoxCoder as TorchvisionBoxCoder

from boxwright import BoxwrightError, geometry
from boxwright.geometry.boxes import contains_points
from support.boxes import generate_boxes

seeds = st.integers(0, 2**31)
box_formats = st.builds(
    geometry.BoxFormat,
    st.sampled_from(["xyxy", "xywh", "cxcywh"]),
    st.booleans(),
    st.sampled_from(["top-left", "bottom-left"]),
)


@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor])
def test_convert_measures_bottom_left_origin_from_last_row(to_array):
    target = geometry.BoxFormat("xywh", relative=True, origin="bottom-left")
    converted = geometry.convert(to_array([[20, 10, 60, 30]]), "xyxy", target, (200, 100))
    np.testing.assert_allclose(converted, [[0.1, 0.7, 0.2, 0.2]], atol=1e-6)


def test_convert_requires_size_to_change_units():
    with pytest.raises(BoxwrightError, match="size=None"):
        geometry.convert(generate_boxes(0), "xyxy", geometry.BoxFormat(relative=True))


@given(seeds, box_formats, box_formats)
def test_convert_round_trips_through_any_formats(seed, first, second):
    boxes = generate_boxes(seed)
    size = (640, 480)
    converted = geometry.convert(geometry.convert(boxes, "xyxy", first, size), first, second, size)
    np.testing.assert_allclose(geometry.convert(converted, second, "xyxy", size), boxes, atol=1e-3)


@pytest.mark.parametrize("include_edges", [False, True])
def test_contains_points_includes_edges_on_request(include_edges):
    points = np.array([[5, 5], [10, 5], [11, 5]])
    actual = contains_points(np.array([0, 0, 10, 10]), points, include_edges=include_edges)
    assert actual.tolist() == [True, include_edges, False]


@given(seeds)
def test_box_coder_encode_matches_torchvision(seed):
    boxes = torch.tensor(generate_boxes(seed))
    references = torch.tensor(generate_boxes(seed + 1))
    expected = TorchvisionBoxCoder((10, 10, 5, 5)).encode_single(boxes, references)
    np.testing.assert_allclose(geometry.BoxCoder(10, 5).encode(boxes, references), expected, atol=1e-3)


@given(seeds)
def test_box_coder_decode_inverts_encode(seed):
    boxes = generate_boxes(seed)
    references = generate_boxes(seed + 1)
    coder = geometry.BoxCoder(10, 5)
    np.testing.assert_allclose(coder.decode(coder.encode(boxes, references), references), boxes, atol=1e-3)


@given(seeds, st.sampled_from([-2.0, 0.3]))
def test_placement_to_image_inverts_to_view(seed, scale):
    boxes = generate_boxes(seed)
    placement = geometry.Placement((scale, 0.5), (40, 7))
    np.testing.assert_allclose(placement.to_image(placement.to_view(boxes)), boxes, atol=1e-3)


def test_placement_keeps_corners_ordered_after_flip():
    assert geometry.Placement((-1, 1), (100, 0)).to_view([10, 0, 30, 5]).tolist() == [70, 0, 90, 5]
