"""Window classifiers, against the tables of the OverFeat paper."""

import pytest
import torch

from boxwright.models.overfeat import OverFeatHead, OverFeatOptions
from boxwright.nn.backbones.plain_cnn import ClassifierSpec, PlainCnn
from boxwright.nn.network import Network
from boxwright.nn.windows import create_classifier_layers, create_offset_pool


def build_overfeat(name, use_offsets):
    with torch.device("meta"):
        backbone = PlainCnn(name)
        return Network(backbone, OverFeatHead(backbone, 20, "accurate", OverFeatOptions(offsets=use_offsets)))


def compute_map_size(network, image_size):
    return network(torch.zeros(1, *image_size, 3, dtype=torch.uint8, device="meta")).logits.classes.shape[2:]


@pytest.mark.parametrize(
    ("image_size", "map_size", "interleaved_size"),
    [((245, 245), (1, 1), (3, 3)), ((281, 317), (2, 3), (6, 9)), ((461, 569), (7, 10), (21, 30))],
)
def test_overfeat_map_sizes_match_paper(image_size, map_size, interleaved_size):
    assert compute_map_size(build_overfeat("overfeat-accurate", False), image_size) == map_size
    assert compute_map_size(build_overfeat("overfeat-accurate", True), image_size) == interleaved_size


@pytest.mark.parametrize(
    ("name", "window_size", "stride", "offset_stride"),
    [("overfeat-accurate", 221, 36, 12), ("overfeat-fast", 231, 32, 16)],
)
def test_overfeat_window_geometry_matches_paper(name, window_size, stride, offset_stride):
    network = build_overfeat(name, True)
    assert network.head.window_size == window_size
    assert network.head.stride == offset_stride
    assert build_overfeat(name, False).head.stride == stride
    assert compute_map_size(network, (window_size, window_size)) == (1, 1)


@torch.no_grad()
def test_dilated_classifier_equals_interleaved_pooling_offsets():
    spec = ClassifierSpec(3, 5, (8, 4))
    features = torch.randn(1, 6, 20, 23)
    strided = create_classifier_layers(6, spec, use_offsets=False)
    dilated = create_classifier_layers(6, spec, use_offsets=True)
    dilated.load_state_dict(strided.state_dict())
    expected = torch.zeros(1, 4, 6, 9)
    for y in range(3):
        for x in range(3):
            expected[..., y::3, x::3] = strided(create_offset_pool(3, False)(features[..., y:, x:]))
    torch.testing.assert_close(dilated(create_offset_pool(3, True)(features)), expected)
