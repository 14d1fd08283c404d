import numpy as np
import pytest
import torch
from msgspec.structs import replace

from boxwright.artifacts.card import ModelCard, PreprocessConfig
from boxwright.artifacts.model_file import ModelArchive, get_graph_member_name
from boxwright.data.dataset import ObjectClass
from boxwright.inference.loading import create_detector
from boxwright.models import ModelSpec, build_network
from boxwright.models.onnx_export import export_network, link_backbone_weights
from boxwright.nn.backbones import dinov2_lora
from boxwright.onnx_graphs.quantization import quantize_graph
from support.shapes import draw_shapes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models():
    """A self-contained model and its linked copy. Only the last block's adapters are nonzero."""
    torch.manual_seed(0)
    card = ModelCard(
        family="yolo",
        preset="accurate",
        backbone=dinov2_lora.NAME,
        classes=(ObjectClass("cell", 1),),
        views=PreprocessConfig(size=64, multiple=16),
    )
    network = build_network(ModelSpec.from_card(card))
    for name, parameter in network.backbone.blocks[-1].named_parameters():
        if name.endswith("lora_up"):
            torch.nn.init.normal_(parameter, std=0.1)
    model = export_network(network, card, separate_backbone=True)
    graph, *other_graphs = model.card.graphs
    int8_graph = quantize_graph(graph, model.graphs[get_graph_member_name(graph.name)])
    model = ModelArchive(
        replace(model.card, graphs=(replace(graph, precisions=("float32", "int8")), *other_graphs)),
        {**model.graphs, get_graph_member_name(graph.name, "int8"): int8_graph},
    )
    return model, link_backbone_weights(model, network.backbone)


def test_linked_model_omits_published_weights(models):
    embedded_bytes, linked_bytes = (sum(map(len, model.graphs.values())) for model in models)
    assert embedded_bytes > 100e6
    assert linked_bytes < 5e6


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("int8", 2e-2)])
def test_linked_model_gives_same_candidates(models, precision, tolerance):
    image = draw_shapes(0)[0]
    expected, actual = (create_detector(model, precision=precision).candidates(image) for model in models)
    np.testing.assert_allclose(actual[1], expected[1], rtol=tolerance)
