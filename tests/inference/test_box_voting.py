import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxwright.artifacts.card import ModelCard, PreprocessConfig
from boxwright.data.dataset import ObjectClass
from boxwright.geometry import Placement, iou
from boxwright.geometry.box_voting import vote_on_boxes
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.images.transforms import View
from boxwright.inference.postprocessing import PostprocessConfig, select_detections
from boxwright.inference.preprocessing import PreprocessedImage
from boxwright.onnx_graphs.graph_editing import create_model
from boxwright.onnx_graphs.processing_graphs import create_nms_graph
from boxwright.onnx_graphs.standalone import _scope_suppression_graphs
from boxwright.training.config import TrainingConfig
from boxwright.training.recipes.architecture import plan_architecture
from support.shapes import write_shapes
from support.training_runs import build_run, create_sample


def create_scored_boxes(rng, count):
    corners = rng.uniform(0, 20, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 30, (count, 2))], dtype=np.float32)
    return ScoredBoxes(boxes, rng.uniform(0.01, 1, count).astype(np.float32), rng.integers(2, size=count))


@given(seed=st.integers(0, 999), kept_count=st.sampled_from([0, 3, 600]), voter_count=st.integers(0, 30))
def test_vote_on_boxes_equals_a_weighted_mean_for_each_box(seed, kept_count, voter_count):
    rng = np.random.default_rng(seed)
    kept = create_scored_boxes(rng, kept_count)
    voters = create_scored_boxes(rng, voter_count)
    actual = vote_on_boxes(kept, voters, 0.5)
    for index in range(0, kept_count, 1 + kept_count // 10):
        is_voter = (iou(kept.boxes[index], voters.boxes) > 0.5) & (voters.labels == kept.labels[index])
        expected = kept.boxes[index]
        if is_voter.any():
            expected = np.average(voters.boxes[is_voter], 0, voters.scores[is_voter])
        np.testing.assert_allclose(actual[index], expected, rtol=1e-5)


@pytest.mark.parametrize("score", [0.1, 0.5])
@pytest.mark.parametrize(("voting_iou", "expected_left", "expected_version"), [(0.0, 0, 1), (0.5, 1, 2)])
def test_card_selects_voting_at_every_score_threshold(score, voting_iou, expected_left, expected_version):
    views = PreprocessConfig(size=64, multiple=1)
    card = ModelCard(family="rcnn", classes=(ObjectClass("cat", 1),), views=views, voting_iou=voting_iou)
    tensors = {
        "candidate_boxes": np.float32([[0, 0, 20, 20], [2, 0, 22, 20]]),
        "candidate_scores": np.float32([[0.6], [0.2]]),
    }
    image = PreprocessedImage(View(np.zeros((64, 64, 3), np.uint8), Placement((0.5, 0.5))), (128, 128))
    detections = select_detections(tensors, image, PostprocessConfig.from_arguments(card, score=score), ("cat",))
    np.testing.assert_allclose(detections.boxes, [[expected_left, 0, expected_left + 40, 40]], atol=1e-4)
    assert card.format_version == expected_version


@given(seed=st.integers(0, 999))
def test_voted_boxes_stay_within_the_nms_threshold(seed):
    boxes, scores, _ = create_scored_boxes(np.random.default_rng(seed), 100)
    views = PreprocessConfig(size=64, multiple=1)
    card = ModelCard(family="rcnn", classes=(ObjectClass("cat", 1),), views=views, iou=0.4, voting_iou=0.5)
    tensors = {"candidate_boxes": boxes, "candidate_scores": scores[:, None]}
    image = PreprocessedImage(View(np.zeros((64, 64, 3), np.uint8), Placement((1, 1))), (64, 64))
    voted_boxes = select_detections(tensors, image, PostprocessConfig.from_arguments(card), ("cat",)).boxes
    assert np.triu(iou(voted_boxes[:, None], voted_boxes), 1).max() <= 0.4 + 1e-6


@pytest.mark.parametrize("score", [0.0001, 0.5, 1.0])
def test_exported_voting_equals_the_hosts(score):
    boxes, scores, _ = create_scored_boxes(np.random.default_rng(0), 120)
    classes = (ObjectClass("cat", 1), ObjectClass("dog", 2))
    views = PreprocessConfig(size=40, multiple=1)
    card = ModelCard(family="rcnn", classes=classes, views=views, score=score, iou=0.4, voting_iou=0.5)
    tensors = {"candidate_boxes": boxes.reshape(60, 2, 4), "candidate_scores": scores.reshape(60, 2)}
    pixels = np.zeros((40, 40, 3), np.uint8)
    image = PreprocessedImage(View(pixels, Placement((1, 1))), (40, 40))
    expected = select_detections(tensors, image, PostprocessConfig.from_arguments(card), ("cat", "dog"))

    nms_graph = create_nms_graph(card.get_score_thresholds(), card.iou)
    subgraphs = _scope_suppression_graphs(nms_graph, card)
    nodes = [node for subgraph in subgraphs for node in subgraph.node]
    initializers = [tensor for subgraph in subgraphs for tensor in subgraph.initializer]
    graph = onnx.helper.make_graph(nodes, "suppression", nms_graph.input, nms_graph.output, initializers)
    session = onnxruntime.InferenceSession(create_model(graph).SerializeToString())
    actual_boxes, _, actual_labels = session.run(None, {"image": pixels[None], **tensors})
    assert actual_labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(actual_boxes, expected.boxes, atol=1e-3)


def test_explicit_option_disables_voting():
    config = TrainingConfig(family="rcnn", options={"voting": False})
    assert plan_architecture(config, [create_sample([[0, 0, 90, 90]])]).options == {"voting": False}


def test_new_rcnn_run_stores_voting_in_its_card(tmp_path):
    dataset_directory = write_shapes(tmp_path / "data", range(4))
    _, context, _ = build_run(dataset_directory, tmp_path / "run", family="rcnn", size=None)
    assert context.card.voting_iou == 0.5
