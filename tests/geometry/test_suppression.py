import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import ops

from boxwright import geometry
from support.boxes import generate_boxes

seeds = st.integers(0, 2**31)
extreme_iou_thresholds = st.sampled_from([0, 0.1, 0.5, 0.9, 1])
spreads = st.sampled_from([1, 30, 3000])


def generate_multiscale_boxes(rng, spread):
    corners = rng.normal(0, spread, (3000, 2))
    return np.hstack([corners, corners + rng.lognormal(3, 1, (3000, 2))])


@given(seeds, st.integers(0, 200), st.floats(0.05, 0.95))
def test_nms_matches_torchvision(seed, count, iou_threshold):
    rng = np.random.default_rng(seed)
    boxes = torch.tensor(generate_boxes(seed, count))
    scores = torch.tensor(rng.normal(size=count), dtype=torch.float32)
    labels = torch.tensor(rng.integers(3, size=count))
    expected = ops.batched_nms(boxes, scores, labels, iou_threshold)
    assert geometry.nms(boxes, scores, iou_threshold, labels).tolist() == expected.tolist()


@settings(max_examples=20)
@given(seeds, extreme_iou_thresholds, spreads)
def test_nms_orders_tied_scores_as_torchvision(seed, iou_threshold, spread):
    rng = np.random.default_rng(seed)
    boxes = generate_multiscale_boxes(rng, spread)
    scores = rng.random(len(boxes)).round(2)
    expected = ops.nms(torch.tensor(boxes), torch.tensor(scores), iou_threshold)
    assert geometry.nms(boxes, scores, iou_threshold).tolist() == expected.tolist()


@settings(max_examples=20)
@given(seeds, extreme_iou_thresholds, spreads)
def test_nms_by_class_matches_torchvision_on_multiscale_boxes(seed, iou_threshold, spread):
    rng = np.random.default_rng(seed)
    boxes = generate_multiscale_boxes(rng, spread)
    scores = rng.random(len(boxes))
    labels = 1000 * rng.integers(7, size=len(boxes))
    expected = ops.batched_nms(*map(torch.tensor, (boxes, scores, labels)), iou_threshold)
    assert geometry.nms(boxes, scores, iou_threshold, labels).tolist() == expected.tolist()


@pytest.mark.slow
def test_nms_resolves_long_chain_in_linear_memory():
    boxes = np.float32([0, 0, 4, 4]) + np.arange(100_000, dtype=np.float32)[:, None] * [1, 0, 1, 0]
    tracemalloc.start()
    keep_indices = geometry.nms(boxes, -boxes[:, 0], 0.5)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert keep_indices.tolist() == list(range(0, 100_000, 2))
    assert peak_bytes < 100e6


@pytest.mark.parametrize("to_array", [np.asarray, torch.tensor])
def test_threshold_selects_class_specific_boxes(to_array):
    boxes = to_array(np.arange(16.0).reshape(2, 2, 4))
    selected = geometry.threshold(boxes, to_array([[0.1, 0.6], [0.9, 0.2]]), 0.5)
    assert selected.labels.tolist() == [0, 1]
    assert selected.boxes[:, 0].tolist() == [8, 4]


def test_threshold_keeps_highest_scores_up_to_limit():
    scores = np.random.default_rng(0).random((30, 5))
    expected = sorted(scores.ravel(), reverse=True)[:7]
    assert geometry.threshold(generate_boxes(0), scores, 0, limit=7).scores.tolist() == expected
