import pytest
import torch

from boxwright.artifacts.card import ModelCard, PreprocessConfig
from boxwright.data.dataset import ObjectClass
from boxwright.models import ModelSpec, build_network
from boxwright.models.checkpoint import load_checkpoint, restore_network, save_checkpoint
from boxwright.nn.backbones import dinov2_lora

CARD = ModelCard(
    family="yolo",
    preset="accurate",
    backbone=dinov2_lora.NAME,
    classes=(ObjectClass("cell", 1),),
    views=PreprocessConfig(size=32, multiple=16),
)
IMAGE = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def fine_tuned_network():
    torch.manual_seed(0)
    network = build_network(ModelSpec.from_card(CARD))
    network.backbone.unfreeze_layers()
    (initial_features,) = network.backbone(IMAGE)
    initial_features[:, 0].sum().backward()
    torch.optim.Adam(network.backbone.parameters(), 1e-3).step()
    assert not torch.allclose(network.backbone(IMAGE)[0], initial_features, atol=0.01)
    return network


def test_lora_merged_backbone_gives_same_features(fine_tuned_network):
    merged = fine_tuned_network.backbone.merge_adapters()
    assert not any("lora" in key for key in merged.state_dict())
    torch.testing.assert_close(merged(IMAGE), fine_tuned_network.backbone(IMAGE))


def test_lora_checkpoint_restores_features_without_published_weights(fine_tuned_network, tmp_path):
    path = tmp_path / "weights.safetensors"
    save_checkpoint(path, CARD, fine_tuned_network)
    assert path.stat().st_size < 10_000_000
    restored = restore_network(load_checkpoint(path))
    torch.testing.assert_close(restored.backbone(IMAGE), fine_tuned_network.backbone(IMAGE))
