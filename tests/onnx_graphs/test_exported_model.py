"""Exports of a trained model, run with ONNX Runtime alone and loaded as a model."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import boxwright
from boxwright.artifacts.model_file import get_graph_member_name
from boxwright.inference.backends.selection import Backend, create_session, list_installed_runtimes
from boxwright.inference.loading import read_model
from boxwright.onnx_graphs.quantization import load_calibration_inputs, quantize_graph
from support.shapes import draw_shapes

DEPLOYING_PAGE = Path(__file__).parents[2] / "docs" / "deploying.md"
PIXELS = np.array(draw_shapes(1002)[0].resize((160, 120)))


@pytest.fixture(scope="module")
def detector(trained_run_directory):
    return boxwright.load(trained_run_directory, precision="float32")


@pytest.fixture(scope="module")
def export_path(trained_run_directory, tmp_path_factory):
    return boxwright.export(trained_run_directory, tmp_path_factory.mktemp("export") / "cells.onnx")


def assert_matches_detections(boxes, scores, labels, expected):
    assert len(expected)
    assert labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(boxes, expected.boxes, atol=0.1)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-3)


def test_export_uses_only_standard_operators(export_path):
    onnx.checker.check_model(export_path)
    assert {node.domain for node in onnx.load(export_path).graph.node} == {""}


def test_export_runs_on_onnxruntime_alone(export_path, detector):
    outputs = onnxruntime.InferenceSession(export_path).run(["boxes", "scores", "labels"], {"image": PIXELS[None]})
    assert_matches_detections(*outputs, detector(PIXELS))


@pytest.mark.parametrize("runtime", list_installed_runtimes())
def test_export_loads_as_a_model(export_path, detector, runtime):
    detections = boxwright.load(export_path, runtime=runtime)(PIXELS)
    assert_matches_detections(detections.boxes, detections.scores, detections.labels, detector(PIXELS))


@pytest.mark.parametrize("image_size", [(250, 171), (601, 777)])
def test_documented_onnx_example_matches_detector(export_path, detector, monkeypatch, image_size):
    monkeypatch.chdir(export_path.parent)
    draw_shapes(1002)[0].resize(image_size).save("a.jpg", "PNG")  # lossless, so that every decoder agrees
    (example,) = re.findall(r"^```python\n(import json.*?)^```", DEPLOYING_PAGE.read_text("utf-8"), re.M | re.S)
    variables = {}
    exec(example, variables)
    expected = detector("a.jpg")
    assert_matches_detections(variables["boxes"], variables["scores"], variables["labels"], expected)
    assert variables["names"] == expected.names


def test_export_builds_in_score_threshold(trained_run_directory, tmp_path):
    session = onnxruntime.InferenceSession(boxwright.export(trained_run_directory, tmp_path / "a.onnx", score=1))
    assert session.run(["boxes"], {"image": PIXELS[None]})[0].shape == (0, 4)


def test_int8_export_is_small_and_keeps_accuracy(trained_run_directory, shapes_dataset, tmp_path):
    path = boxwright.export(trained_run_directory, tmp_path / "int8.onnx", int8=True, calibrate=shapes_dataset)
    baseline_ap50 = boxwright.evaluate(shapes_dataset, trained_run_directory)["AP50"]
    assert path.stat().st_size < 2_500_000
    assert boxwright.evaluate(shapes_dataset, path)["AP50"] > baseline_ap50 - 0.05


def test_int8_graph_approximates_float32_graph(trained_run_directory, shapes_dataset):
    model = read_model(trained_run_directory / "model.boxwright")
    graph = model.card.graphs[0]
    paths = sorted(shapes_dataset.glob("*.jpg"))
    float32_graph = model.graphs[get_graph_member_name(graph.name)]
    int8_graph = quantize_graph(graph, float32_graph, load_calibration_inputs(model.card, paths[1:]))
    inputs = next(load_calibration_inputs(model.card, paths[:1]))
    for runtime in list_installed_runtimes():
        expected = create_session(graph, float32_graph, Backend(runtime, "float32"))(inputs)["raw0"]
        actual = create_session(graph, int8_graph, Backend(runtime, "float32"))(inputs)["raw0"]
        assert 0 < np.abs(actual - expected).mean() < 0.1 * expected.std(), runtime
