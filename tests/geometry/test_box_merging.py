import numpy as np

from boxwright.geometry import merge_boxes


def test_merge_boxes_averages_overlapping_boxes_and_accumulates_scores():
    boxes = np.float32([[0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60], [0, 0, 10, 10]])
    merged = merge_boxes(boxes, np.float32([0.6, 0.2, 0.65, 0.3]), np.array([0, 0, 0, 1]))
    np.testing.assert_allclose(merged.boxes, [[0.25, 0, 10.25, 10], boxes[2], boxes[3]])
    np.testing.assert_allclose(merged.scores, [0.8 / 1.2, 0.65, 0.3], rtol=1e-6)
    assert merged.labels.tolist() == [0, 0, 1]


def test_merge_boxes_accepts_empty_input():
    assert len(merge_boxes(np.zeros((0, 4), np.float32), np.zeros(0), np.zeros(0, int)).boxes) == 0
