"""The model format in its most general cases: two stages with masks, and weights on the hub."""

import hashlib
import json
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from msgspec.structs import replace
from pycocotools.mask import decode as decode_rle
from torch import nn
from torchvision import ops

import boxwright
from boxwright.artifacts.card import GraphSpec, HubFile, ModelCard, PreprocessConfig
from boxwright.artifacts.model_file import ModelArchive, get_graph_member_name, write_model
from boxwright.data.dataset import ObjectClass
from boxwright.geometry import BoxCoder
from boxwright.inference.backends.selection import list_installed_runtimes
from boxwright.inference.loading import read_model
from boxwright.models.onnx_export import ExportSubgraph, trace_subgraphs
from boxwright.models.torch_backend import create_torch_detector
from boxwright.nn.anchor_points import PyramidLevel, create_cell_boxes, flatten_levels
from boxwright.nn.layers import InputNormalization
from support.shapes import draw_shapes

SAVED_RUN_DIRECTORY = Path(__file__).parents[1] / "saved" / "format-1"
IMAGE = draw_shapes(500)[0]


def pool_regions(features, boxes):
    rois = torch.cat([boxes[:, :1] * 0, boxes], 1)
    return ops.roi_align(features, rois, output_size=4, spatial_scale=1 / 16, sampling_ratio=2, aligned=True)


class TinyBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(InputNormalization(), nn.Conv2d(3, 8, 16, 16))

    def forward(self, image):
        return (self.layers(image),)


class TinyBoxHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.rpn = nn.Conv2d(8, 5, 3, padding=1)
        self.classifier = nn.Linear(128, 3)
        self.regressor = nn.Linear(128, 8)

    def forward(self, features):
        rpn_outputs = flatten_levels([self.rpn(features)])[0]
        anchors = create_cell_boxes([PyramidLevel(features.shape[2], features.shape[3], 16)], 3, features.device)
        proposals = BoxCoder().decode(rpn_outputs[:, 1:], anchors)
        proposals = proposals[ops.nms(proposals, rpn_outputs[:, 0].sigmoid(), 0.7)[:20]]
        roi_features = pool_regions(features, proposals).flatten(1)
        boxes = BoxCoder(10, 5).decode(self.regressor(roi_features).view(-1, 2, 4), proposals[:, None])
        return boxes, self.classifier(roi_features).softmax(1)[:, 1:]


class TinyMaskHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.predictor = nn.ConvTranspose2d(8, 2, 2, 2)

    def forward(self, features, boxes, labels):
        class_masks = self.predictor(pool_regions(features, boxes)).sigmoid()
        is_label = labels[:, None] == torch.arange(2)
        return ((class_masks * is_label[..., None, None]).sum(1),)


@pytest.fixture(scope="module")
def subgraphs():
    torch.manual_seed(0)
    return [
        ExportSubgraph(GraphSpec("backbone", ("image",), ("features",)), TinyBackbone()),
        ExportSubgraph(GraphSpec("regions", ("features",), ("candidate_boxes", "candidate_scores")), TinyBoxHead()),
        ExportSubgraph(GraphSpec("masks", ("features", "boxes", "labels"), ("masks",), after_nms=True), TinyMaskHead()),
    ]


@pytest.fixture(scope="module")
def two_stage_model(subgraphs):
    example_inputs = {
        "image": torch.tensor(np.array(IMAGE))[None, :64, :96],
        "boxes": torch.tensor([[0.0, 0, 9, 9]] * 3),
        "labels": torch.tensor([0, 1, 0]),
    }
    graphs = trace_subgraphs(subgraphs, example_inputs)
    card = ModelCard(
        family="untrained",
        classes=(ObjectClass("a", 1), ObjectClass("b", 2)),
        views=PreprocessConfig(320, 16),
        score=0.2,
        graphs=tuple(subgraph.graph for subgraph in subgraphs),
    )
    return ModelArchive(card, {get_graph_member_name(name): content for name, content in graphs.items()})


@pytest.fixture(scope="module")
def expected(two_stage_model, subgraphs):
    """The detections of the PyTorch modules."""
    return create_torch_detector(two_stage_model.card, subgraphs)(IMAGE)


@pytest.fixture
def model_path(two_stage_model, tmp_path):
    write_model(tmp_path / "model.boxwright", two_stage_model)
    return tmp_path / "model.boxwright"


def assert_detections_close(actual, expected):
    assert len(actual) == len(expected) > 5
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    assert expected.masks.any()
    assert (actual.masks != expected.masks).mean() < 1e-4


@pytest.mark.parametrize("runtime", list_installed_runtimes())
def test_model_file_with_two_stages_and_masks_matches_pytorch(model_path, expected, runtime):
    assert_detections_close(boxwright.load(model_path, runtime=runtime)(IMAGE), expected)


def test_masks_in_json_decode_with_pycocotools(expected):
    np.testing.assert_array_equal(decode_rle(expected.to_json()["detections"][0]["mask"]), expected.masks[0])


@pytest.mark.parametrize("tile", [0, 128])
def test_masks_without_detections_have_image_size(model_path, tile):
    assert boxwright.load(model_path)(IMAGE, score=1, tile=tile, size=64).masks.shape == (0, 192, 256)


@pytest.fixture
def hub_model_directory(two_stage_model, tmp_path, monkeypatch):
    """A model whose backbone references a safetensors file, which a local directory supplies instead of the hub."""
    member_name = get_graph_member_name("backbone")
    onnx_model = onnx.load_from_string(two_stage_model.graphs[member_name])
    (tensor,) = [tensor for tensor in onnx_model.graph.initializer if tensor.name.endswith("weight")]
    weights = safetensors.numpy.save({"weight": onnx.numpy_helper.to_array(tensor)})
    offset = 8 + struct.unpack("<Q", weights[:8])[0]
    onnx.external_data_helper.set_external_data(tensor, "model.safetensors", offset, len(weights) - offset)
    tensor.ClearField("raw_data")

    hub_file = HubFile("someone/tiny", "0" * 40, "model.safetensors", hashlib.sha256(weights).hexdigest())
    backbone, *other_graphs = two_stage_model.card.graphs
    card = replace(two_stage_model.card, graphs=(replace(backbone, weights=hub_file), *other_graphs))
    graphs = {**two_stage_model.graphs, member_name: onnx_model.SerializeToString()}
    write_model(tmp_path / "model.boxwright", ModelArchive(card, graphs))
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/model.safetensors").write_bytes(weights)
    monkeypatch.setenv("BOXWRIGHT_WEIGHTS", str(tmp_path))
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.mark.parametrize("runtime", list_installed_runtimes())
def test_load_uses_hub_weights(hub_model_directory, expected, runtime):
    assert_detections_close(boxwright.load(hub_model_directory, runtime=runtime)(IMAGE), expected)


def test_load_rejects_hub_weights_with_other_hash(hub_model_directory):
    (hub_model_directory / "tiny/model.safetensors").write_bytes(b"other")
    with pytest.raises(boxwright.BoxwrightError, match="does not have the SHA-256"):
        boxwright.load(hub_model_directory)


@pytest.mark.slow
def test_load_explains_offline_use_if_hub_is_unreachable(hub_model_directory, run_cli, monkeypatch):
    monkeypatch.delenv("BOXWRIGHT_WEIGHTS")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = run_cli("benchmark", "--model", hub_model_directory)
    assert result.returncode == 1
    assert "BOXWRIGHT_WEIGHTS" in result.stderr
    assert "Traceback" not in result.stderr


def test_load_rejects_later_format_version(tmp_path):
    model = read_model(SAVED_RUN_DIRECTORY / "model.boxwright")
    write_model(tmp_path / "model.boxwright", ModelArchive(replace(model.card, format_version=99), model.graphs))
    with pytest.raises(boxwright.BoxwrightError, match=r"version 99.*Upgrade"):
        boxwright.load(tmp_path)


def test_converged_format_1_model_predicts_saved_detections():
    records = json.loads((SAVED_RUN_DIRECTORY / "expected.json").read_text())["detections"]
    detections = boxwright.load(SAVED_RUN_DIRECTORY, precision="float32")(SAVED_RUN_DIRECTORY / "picture.png")
    assert records
    assert detections.names == [record["label"] for record in records]
    np.testing.assert_allclose(detections.boxes, [record["box"] for record in records], atol=0.1)
