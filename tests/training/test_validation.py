"""The validation curve and the selection of the best weights."""

from dataclasses import replace

import pytest
import torch
from msgspec import structs

from boxwright.training import validation
from boxwright.training.stages import run_stages
from support.shapes import write_shapes
from support.training_launchers import load_weights, read_metric_rows
from support.training_runs import build_run

pytestmark = pytest.mark.slow

OPTIONS = {"epochs": 5, "batch_size": 4}  # five steps, each followed by a point


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("declared")
    write_shapes(directory / "train", range(4))
    write_shapes(directory / "val", range(4, 6))
    return directory


@pytest.fixture(autouse=True)
def dense_curve(monkeypatch):
    monkeypatch.setattr(validation, "MIN_STEPS_BETWEEN_POINTS", 1)


def test_curve_is_recorded_and_does_not_change_the_weights(dataset, tmp_path):
    run_stages(*build_run(dataset, tmp_path / "curve", **OPTIONS))
    recipe, context, state = build_run(dataset, tmp_path / "plain", **OPTIONS)
    run_stages(recipe, replace(context, plan=structs.replace(context.plan, has_validation_curve=False)), state)
    rows = [row for row in read_metric_rows(tmp_path / "curve") if row["stage"] == "validation-curve"]
    assert [(row["training_step"], row["images"]) for row in rows] == [(step, 2) for step in range(1, 6)]
    torch.testing.assert_close(load_weights(tmp_path / "curve"), load_weights(tmp_path / "plain"), rtol=0, atol=0)


@pytest.mark.parametrize(("last_ap", "expected_step"), [(0.4, 2), (0.49, None)])
def test_earlier_weights_are_kept_only_if_clearly_better(dataset, tmp_path, monkeypatch, last_ap, expected_step):
    recipe, context, state = build_run(dataset, tmp_path, **OPTIONS)
    aps = iter([0.1, 0.5, 0.3, 0.2, last_ap])
    weight = state.network.head.class_outputs[0].weight
    evaluated_weights = []

    def record_weights(context, network, samples, **options):
        evaluated_weights.append(weight.detach().clone())
        return samples

    monkeypatch.setattr(validation, "detect_with_network", record_weights)
    monkeypatch.setattr(
        validation, "evaluate_detections", lambda *_: {"AP": next(aps), "AP50": 0.5, "images": 50, "objects": 99}
    )
    run_stages(recipe, context, state)
    assert getattr(state.progress.selected_weights, "step", None) == expected_step
    assert weight.equal(evaluated_weights[(expected_step or 5) - 1])
