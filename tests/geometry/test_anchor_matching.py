"""Anchors and their matching, against torchvision."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.anchor_utils import AnchorGenerator

from boxwright.geometry import anchor_shapes, anchors_at, match


def test_anchors_match_torchvision():
    actual = anchors_at(np.zeros((1, 2)), anchor_shapes((32, 64), (0.5, 1, 2)))
    np.testing.assert_allclose(actual, AnchorGenerator().generate_anchors((32, 64), (0.5, 1, 2)), atol=0.5)


@given(st.integers(0, 999), st.booleans(), st.sampled_from([np.asarray, torch.as_tensor]))
def test_match_agrees_with_torchvision(seed, keep_best, as_array):
    torch.manual_seed(seed)
    ious = torch.rand(40, 3) ** 3
    expected = Matcher(0.7, 0.3, keep_best)(ious.T.clone()).numpy()
    gt_indices, is_positive, is_negative = map(np.asarray, match(as_array(ious), 0.7, (0, 0.3), keep_best=keep_best))
    np.testing.assert_array_equal(np.select([is_positive, is_negative], [gt_indices, -1], -2), expected)


@pytest.mark.parametrize("shape", [(5, 1), (5, 0), (0, 2)])
def test_match_without_overlaps_gives_only_negatives(shape):
    matches = match(np.zeros(shape), 0.7, (0, 0.3), keep_best=True)
    assert matches.positive.tolist() == [False] * shape[0]
    assert matches.negative.tolist() == [True] * shape[0]
