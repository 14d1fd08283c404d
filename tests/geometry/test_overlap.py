import numpy as np
import pytest
import torch
from torchvision import ops

from boxwright import geometry
from boxwright.geometry.matching import find_best_matches
from support.boxes import generate_boxes


@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (geometry.iou, ops.box_iou),
        (geometry.generalized_iou, ops.generalized_box_iou),
        (geometry.distance_iou, ops.distance_box_iou),
        (geometry.complete_iou, ops.complete_box_iou),
    ],
)
def test_iou_variant_matches_torchvision(function, oracle, to_array):
    first = generate_boxes(1)
    second = generate_boxes(2)
    expected = oracle(torch.tensor(first), torch.tensor(second))
    np.testing.assert_allclose(function(to_array(first)[:, None], to_array(second)), expected, atol=1e-5)


@pytest.mark.parametrize("variant", ["iou", "giou", "diou", "ciou"])
def test_iou_loss_is_zero_for_equal_boxes(variant):
    assert geometry.iou_loss([0, 0, 10, 10], [0, 0, 10, 10], variant) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("variant", ["iou", "giou", "diou", "ciou"])
def test_iou_loss_has_finite_gradients_for_equal_and_empty_boxes(variant):
    predicted = torch.tensor([[0.0, 0, 10, 10], [3, 3, 3, 3]], requires_grad=True)
    geometry.iou_loss(predicted, torch.tensor([0.0, 0, 10, 10]), variant).sum().backward()
    assert predicted.grad.isfinite().all()


@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("overlaps", "expected"), [([[0.25, 0.5, 0.5], [0, 0, 0]], [[0.5, 0], [1, -1]]), ([[], []], [[0, 0], [-1, -1]])]
)
def test_find_best_matches_returns_minus_one_without_overlap(to_array, overlaps, expected):
    assert [values.tolist() for values in find_best_matches(to_array(overlaps))] == expected
