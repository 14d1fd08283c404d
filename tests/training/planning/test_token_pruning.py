import pytest
import torch

from boxwright.data.dataset import ObjectClass
from boxwright.nn.backbones import dinov2, dinov2_pruned
from boxwright.training.config import TrainingConfig
from boxwright.training.initialization import create_model_spec
from boxwright.training.planning import token_pruning
from support.shapes import write_shapes
from support.training_runs import build_run, create_sample


@pytest.fixture(autouse=True)
def processor_without_bfloat16(monkeypatch):
    monkeypatch.setattr(token_pruning, "has_bfloat16", lambda: False)


def select_backbone(object_size=30, device="cpu", **options):
    config = TrainingConfig(**{"minutes": 5} | options)
    spec = create_model_spec(config, [ObjectClass("object", 0)])
    samples = [create_sample([[0, 0, object_size, object_size]])] * 400
    return token_pruning.select_token_pruning(config, spec, samples, torch.device(device))


def test_pruning_is_selected_for_small_objects_in_a_short_budget():
    assert select_backbone() == dinov2_pruned.NAME


@pytest.mark.parametrize(
    "options",
    [
        {"object_size": 300},
        {"minutes": 30},
        {"minutes": None, "epochs": 1},
        {"size": 448},
        {"preset": "fast"},
        {"family": "faster-rcnn"},
        {"start_from": "coco-accurate"},
        {"backbone": dinov2.WEIGHTS.repository},
        {"device": "cuda"},
    ],
    ids=str,
)
def test_backbone_is_otherwise_unchanged(options):
    assert select_backbone(**options) == options.get("backbone")


def test_pruning_is_not_selected_with_bfloat16(monkeypatch):
    monkeypatch.setattr(token_pruning, "has_bfloat16", lambda: True)
    assert select_backbone() is None


@pytest.mark.slow
def test_pruned_run_warm_starts_and_records_its_backbone_for_resuming(tmp_path, monkeypatch):
    monkeypatch.setattr(token_pruning, "MAX_UNPRUNED_PIXELS_PER_MINUTE", 1)
    data = write_shapes(tmp_path / "data", range(8))
    _, context, _ = build_run(data, tmp_path / "run", preset=None, epochs=None, size=None, minutes=1)
    assert context.card.backbone == context.run_directory.read_manifest().config.backbone == dinov2_pruned.NAME
    assert context.card.about["started_from"] == "coco-accurate"
    assert context.card.options["discriminant"]
