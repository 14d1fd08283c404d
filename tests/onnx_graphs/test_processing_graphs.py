import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper
from torchvision.ops import batched_nms, clip_boxes_to_image

from boxwright.images.transforms import PADDING_VALUE
from boxwright.onnx_graphs.processing_graphs import create_nms_graph, create_padding_graph

SCORE_THRESHOLDS = [0.2, 0.5, 0.8]
WIDTH, HEIGHT = 60, 40


def run_graph(graph, **inputs):
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)


@pytest.mark.parametrize(
    ("shape", "min_size", "expected_shape"),
    [((32, 64), 0, (32, 64)), ((33, 1), 0, (64, 32)), ((5, 100), 70, (96, 128))],
)
def test_padding_graph_pads_right_and_bottom(shape, min_size, expected_shape):
    (padded,) = run_graph(create_padding_graph(32, min_size), image=np.zeros((1, *shape, 3), np.uint8))
    expected = np.full((1, *expected_shape, 3), PADDING_VALUE)
    expected[:, : shape[0], : shape[1]] = 0
    np.testing.assert_array_equal(padded, expected)


@pytest.mark.parametrize("box_shape", [(50,), (50, 3)], ids=["shared_boxes", "boxes_per_class"])
def test_nms_graph_matches_torchvision(box_shape):
    torch.manual_seed(0)
    corners = 70 * torch.rand(*box_shape, 2) - 10
    candidate_boxes = torch.cat([corners, corners + 5 + 30 * torch.rand(*box_shape, 2)], -1)
    candidate_scores = torch.rand(50, 3)
    boxes, scores, labels = run_graph(
        create_nms_graph(SCORE_THRESHOLDS, 0.4),
        image=np.zeros((1, HEIGHT, WIDTH, 3), np.uint8),
        candidate_boxes=candidate_boxes.numpy(),
        candidate_scores=candidate_scores.numpy(),
    )

    clipped = clip_boxes_to_image(candidate_boxes.reshape(50, -1, 4).expand(50, 3, 4), (HEIGHT, WIDTH))
    is_valid = (candidate_scores >= torch.tensor(SCORE_THRESHOLDS)) & (clipped[..., 2:] > clipped[..., :2]).all(-1)
    valid_labels = is_valid.nonzero()[:, 1]
    keep_indices = batched_nms(clipped[is_valid], candidate_scores[is_valid], valid_labels, 0.4)
    assert 0 < len(keep_indices) < is_valid.sum()
    np.testing.assert_array_equal(boxes, clipped[is_valid][keep_indices])
    np.testing.assert_array_equal(scores, candidate_scores[is_valid][keep_indices])
    np.testing.assert_array_equal(labels, valid_labels[keep_indices])
