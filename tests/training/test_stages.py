"""The gradient stages, without the export that ends a run."""

from dataclasses import replace

import msgspec
import pytest

import boxwright
from boxwright.models.checkpoint import load_checkpoint
from boxwright.models.yolo import YoloHead
from boxwright.training.planning.plan import HEAD_STAGE, NETWORK_STAGE, StagePlan
from boxwright.training.stages import run_stages
from support.shapes import write_shapes
from support.training_launchers import read_metric_rows
from support.training_runs import build_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("float32_training")]


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("small"), range(6))


def test_loop_stops_after_consecutive_nonfinite_steps(small_dataset, tmp_path, monkeypatch):
    def compute_nan_loss(self, outputs, targets):
        return {"class": next(self.parameters()).sum() * float("nan")}

    monkeypatch.setattr(YoloHead, "compute_losses", compute_nan_loss)
    with pytest.raises(boxwright.BoxwrightError, match=r"step 4.*NaN.*5 consecutive.*shapes\d+\.jpg"):
        run_stages(*build_run(small_dataset, tmp_path, epochs=5, batch_size=2))


def test_bfloat16_training_reduces_the_loss(small_dataset, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("boxwright.training.builder.has_fast_bfloat16", lambda device: True)
    recipe, context, state = build_run(small_dataset, tmp_path, epochs=6, batch_size=5, augmentations=())
    run_stages(recipe, context, state)
    rows = read_metric_rows(tmp_path)
    assert context.plan.bfloat16
    assert "Skipped step" not in caplog.text
    assert rows[-1]["box_loss"] < rows[0]["box_loss"]  # The class loss first rises, with the IoU in its targets.


@pytest.mark.parametrize(("fine_tuned_ap", "is_kept"), [(0.6, True), (0.4, False)])
def test_fine_tuned_backbone_is_kept_only_with_a_higher_ap(
    small_dataset, tmp_path, monkeypatch, fine_tuned_ap, is_kept
):
    aps = iter([0.5, fine_tuned_ap])
    monkeypatch.setattr("boxwright.training.stages._compute_validation_ap", lambda *_: next(aps))
    recipe, context, state = build_run(small_dataset, tmp_path, preset="accurate", batch_size=2)
    stages = tuple(StagePlan(name=name, step_count=1, deadline_seconds=None) for name in (HEAD_STAGE, NETWORK_STAGE))
    run_stages(recipe, replace(context, plan=msgspec.structs.replace(context.plan, stages=stages)), state)
    assert load_checkpoint(tmp_path / "weights.safetensors").has_backbone == is_kept
    assert state.backbone_is_unchanged != is_kept


def test_head_stage_without_cache_space_trains_on_every_image(small_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("boxwright.training.builder.get_disk_budget_bytes", lambda: 0)
    recipe, context, state = build_run(small_dataset, tmp_path, preset="accurate", batch_size=1)
    run_stages(recipe, context, state)
    assert context.plan.cached_view_count == 0
    assert state.progress.trained_image_count == len(context.train_samples)
    assert not load_checkpoint(tmp_path / "weights.safetensors").has_backbone
