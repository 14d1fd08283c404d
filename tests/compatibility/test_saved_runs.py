"""Models, runs and checkpoints of a released format open, predict the same, resume and serve as `start_from`."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import boxwright
from boxwright.data.dataset import ObjectClass
from boxwright.models import ModelSpec, build_network, parse_options

pytestmark = pytest.mark.usefixtures("float32_training")

FAMILY_NAMES = ("yolo", "yolo-grid", "localizer", "faster-rcnn", "fast-rcnn", "rcnn", "overfeat", "sliding-window")
TRAINING_OPTIONS = {"device": "cpu", "levels": (0, 200)}
REPETITION_PERIOD = 127  # Only a saved matrix's first values are what training computed.
# R-CNN fits these on the features of whole matrices, which were overwritten in the saved run but not in a resumed one.
LINEAR_FIT_WEIGHTS = ("network/head.svms.weight", "network/head.roi.offsets.weight")


def load_matrix_prefixes(run_directory, prefix="network/"):
    tensors = load_file(run_directory / "weights.safetensors")
    names = sorted(name for name, tensor in tensors.items() if name.startswith(prefix) and tensor.ndim > 1)
    names = [name for name in names if not ("network/head.svms.weight" in tensors and name in LINEAR_FIT_WEIGHTS)]
    return torch.cat([tensors[name].flatten()[:REPETITION_PERIOD] for name in names])


def assert_released_detections(released_directory, model, family):
    expected = json.loads((released_directory / "predictions.json").read_text())[family]
    detector = boxwright.load(released_directory / model, precision="float32")
    detections = detector(released_directory / "data/shapes0.jpg", score=0.0)[:3]
    assert detections.labels.tolist() == expected["labels"]
    np.testing.assert_allclose(detections.boxes, expected["boxes"], atol=0.01)
    np.testing.assert_allclose(detections.scores, expected["scores"], rtol=1e-3)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_released_model_predicts_same_detections(released_directory, family):
    assert_released_detections(released_directory, family, family)


def test_released_onnx_export_predicts_same_detections(released_directory):
    assert_released_detections(released_directory, "yolo.onnx", "yolo")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_released_checkpoint_resumes_to_same_weights(released_directory, family):
    run_directory = released_directory / f"{family}-interrupted"
    boxwright.train(released_directory / "data", run_directory, resume=True, **TRAINING_OPTIONS)
    differences = (load_matrix_prefixes(run_directory) - load_matrix_prefixes(released_directory / family)).abs()
    # A step moves a weight by about 1e-3. Processors round differently, which changes a few updates.
    assert differences.quantile(0.95) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_released_run_serves_as_start_from(released_directory, tmp_path, family):
    initial_run = released_directory / family
    size = None if family == "rcnn" else 96
    boxwright.train(released_directory / "data", tmp_path, start_from=initial_run, epochs=1, size=size, device="cpu")
    backbones = [load_matrix_prefixes(directory, "network/backbone.") for directory in (initial_run, tmp_path)]
    assert torch.cosine_similarity(*backbones, dim=0) > 0.99


@pytest.mark.slow
def test_networks_keep_released_state_dict_keys_in_order(released_directory):
    """Optimizer state is stored by parameter index, so the order matters too."""
    for released in json.loads((released_directory / "state_dicts.json").read_text()).values():
        expected_shapes = released.pop("shapes")
        spec = ModelSpec(**released, classes=(ObjectClass("a", 1), ObjectClass("b", 2)))
        with torch.device("meta"):
            state = build_network(spec, pretrained=False).state_dict()
        assert [(name, list(tensor.shape)) for name, tensor in state.items()] == list(expected_shapes.items())


def test_families_accept_released_options(released_directory):
    for released in json.loads((released_directory / "state_dicts.json").read_text()).values():
        options = json.loads(json.dumps(asdict(parse_options(released["family"], released["options"]))))
        assert options.items() >= released["options"].items()
