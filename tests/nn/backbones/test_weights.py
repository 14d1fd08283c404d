import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import alexnet

from boxwright import BoxwrightError
from boxwright.models import FAMILIES
from boxwright.nn.backbones import build_backbone, dinov2, download_backbone_weights

DEFAULT_BACKBONES = sorted({preset.backbone for family in FAMILIES.values() for preset in family.presets.values()})


@pytest.fixture
def weights_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_WEIGHTS", str(tmp_path))
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path


@pytest.mark.parametrize("name", DEFAULT_BACKBONES)
def test_default_backbone_rejects_weights_with_different_hash(weights_directory, name):
    directory = weights_directory / name.rpartition("/")[2]
    directory.mkdir()
    save_file({"weight": torch.zeros(1)}, directory / dinov2.WEIGHTS.filename)
    with pytest.raises(BoxwrightError, match=r"revision [0-9a-f]{40}"):
        download_backbone_weights(name)


def test_alexnet_without_local_weights_names_variable(weights_directory):
    with pytest.raises(BoxwrightError, match="BOXWRIGHT_WEIGHTS"):
        build_backbone("alexnet")


def test_alexnet_loads_local_weights(weights_directory):
    weights = alexnet().features.state_dict(prefix="features.")
    (weights_directory / "alexnet").mkdir()
    save_file(weights, weights_directory / "alexnet/model.safetensors")
    backbone = build_backbone("alexnet")
    assert backbone.features[10].weight.equal(weights["features.10.weight"])
    assert backbone(torch.zeros(1, 96, 160, 3, dtype=torch.uint8))[0].shape == (1, 256, 6, 10)
