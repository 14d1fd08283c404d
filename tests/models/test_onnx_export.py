import numpy as np
import pytest
import torch

from boxwright.artifacts.card import ModelCard, PreprocessConfig
from boxwright.artifacts.model_file import get_graph_member_name
from boxwright.geometry import iou
from boxwright.inference.backends.selection import Backend, create_session
from boxwright.inference.loading import create_detector
from boxwright.models import FAMILIES
from boxwright.models.onnx_export import export_network, partition_network
from boxwright.models.torch_backend import create_torch_detector
from boxwright.nn.windows import WindowHead
from boxwright.onnx_graphs.quantization import quantize_graph
from support.networks import build_untrained_network, create_spec
from support.shapes import draw_shapes

pytestmark = pytest.mark.slow

BACKBONES = ["resnet18", "convnext_atto", "vit_tiny_patch16_224"]
SPECS = [
    *(create_spec(family) for family in FAMILIES),
    *(create_spec(family, "accurate") for family in ("yolo", "rcnn")),
    # A small transformer covers the layer-normalized heads of the `accurate` preset.
    *(create_spec(family, "accurate", "vit_tiny_patch16_224") for family in ("faster-rcnn", "yolo-grid")),
    *(create_spec("yolo", backbone=name) for name in BACKBONES),
    pytest.param(create_spec("yolo", backbone="swin_tiny_patch4_window7_224"), marks=pytest.mark.extended),
    create_spec("overfeat", "accurate", "convnext_atto"),
    create_spec("fast-rcnn", backbone="vgg11", options={"pooling": "max", "pyramid": False}),
    create_spec("faster-rcnn", backbone="alexnet", options={"pyramid": False}),
]


def create_card(spec, network):
    backbone = network.backbone
    head = network.head
    size = backbone.size_divisor if backbone.has_fixed_size else 208
    if isinstance(head, WindowHead):
        config = PreprocessConfig(size, backbone.size_divisor, pyramid=(1, 0.5), window=head.window_size)
    else:
        search = "single" if head.export_spec.takes_proposals else None
        crop_size = 96 if spec.family == "rcnn" else 0
        config = PreprocessConfig(
            size, backbone.size_divisor, backbone.has_fixed_size, search, proposals=50, crop=crop_size
        )
    return ModelCard(**vars(spec), views=config)


@torch.no_grad()
def calibrate_network(network):
    """Set the batch normalization statistics and raise the scores, so that the outputs depend on the image."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    network.head.get_class_specific_layers()[-1].bias += 4  # above the refiner's score threshold
    size = network.backbone.size_divisor if network.backbone.has_fixed_size else 224
    network.train()(torch.tensor(np.stack([draw_shapes(seed)[0].resize((size, size)) for seed in range(2)])))


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.family}-{spec.preset}-{spec.backbone[:12]}")
def test_export_network_matches_pytorch_on_non_square_images(spec):
    network = build_untrained_network(spec)
    network.backbone.unfreeze_layers()
    calibrate_network(network)
    is_transformer = network.backbone.is_transformer
    archive = export_network(network, create_card(spec, network), separate_backbone=is_transformer)
    onnx_detector = create_detector(archive)
    torch_detector = create_torch_detector(archive.card, partition_network(network, is_transformer))
    for size in ((300, 170), (130, 400)):
        view = onnx_detector.preprocess(draw_shapes(0)[0].resize(size)).view
        actual = onnx_detector.run_graphs(view)
        expected = torch_detector.run_graphs(view)
        order = slice(None)
        if "proposals" in actual:  # Proposals with nearly equal scores may be in either order.
            order = iou(expected["proposals"][:, None], actual["proposals"]).argmax(1)
        assert expected["candidate_scores"].std() > 1e-4
        np.testing.assert_allclose(actual["candidate_boxes"][order], expected["candidate_boxes"], atol=0.1)
        np.testing.assert_allclose(actual["candidate_scores"][order], expected["candidate_scores"], rtol=1e-2)


def test_export_network_keeps_pyramid_outputs_distinct_in_onnx_runtime():
    spec = create_spec("faster-rcnn")
    network = build_untrained_network(spec)
    archive = export_network(network, create_card(spec, network), separate_backbone=False)
    graph = archive.card.graphs[0]
    inputs = {"image": np.zeros((1, 64, 96, 3), np.uint8)}
    quantized = quantize_graph(graph, archive.graphs[get_graph_member_name(graph.name)], [inputs])
    for _ in range(6):  # Each session plans its buffers in a different order.
        outputs = create_session(graph, quantized, Backend("onnxruntime", "int8"))(inputs)
        assert [outputs[f"raw{level}"].shape[2:] for level in range(3)] == [(8, 12), (4, 6), (2, 3)]
