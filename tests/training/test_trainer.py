"""Complete runs of the default family."""

import json

import pytest
import torch

import boxwright
from boxwright.nn.backbones import dinov2_pruned
from boxwright.training import loop
from boxwright.training.stages import run_stages
from support.shapes import write_shapes
from support.training_launchers import SHORT_TRAINING_OPTIONS, load_weights, read_metric_rows, train_until
from support.training_runs import build_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def accurate_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("accurate-cache")


@pytest.fixture(scope="module")
def accurate_run_directory(shapes_dataset, accurate_cache_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("accurate")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXWRIGHT_CACHE", str(accurate_cache_directory))
        boxwright.train(shapes_dataset, directory, epochs=3, size=96, device="cpu")
    return directory


@pytest.fixture(scope="module")
def test_dataset(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("test"), range(1000, 1020))


def assert_converged(run_directory, test_dataset):
    *rows, validation_row = read_metric_rows(run_directory)
    loss_rows = [row for row in rows if row["stage"] in ("head", "network")]
    assert boxwright.evaluate(test_dataset, run_directory)["AP50"] > 0.8
    assert loss_rows[-1]["box_loss"] < loss_rows[0]["box_loss"]
    assert validation_row["stage"] == "validation"


def test_fast_preset_converges(trained_run_directory, test_dataset):
    assert_converged(trained_run_directory, test_dataset)


@pytest.mark.extended
@pytest.mark.parametrize("backbone", [None, dinov2_pruned.NAME])
def test_accurate_preset_converges(shapes_dataset, test_dataset, tmp_path, backbone):
    boxwright.train(shapes_dataset, tmp_path, backbone=backbone, epochs=10, size=192, device="cpu")
    assert_converged(tmp_path, test_dataset)


def test_default_configuration_trains_with_a_budget_in_minutes(tmp_path):
    data = write_shapes(tmp_path / "data", range(8))
    card = boxwright.train(data, tmp_path / "run", minutes=0.1).card
    assert (card.family, card.preset) == ("yolo", "accurate")
    assert read_metric_rows(tmp_path / "run")[0]["stage"] == "head"
    assert card.about["scores"]["images"] > 0
    assert sum(path.stat().st_size for path in (tmp_path / "run").iterdir()) < 10_000_000


def test_head_stage_resumes_to_the_same_weights(tmp_path, monkeypatch):
    data = write_shapes(tmp_path / "data", range(8))
    options = {"preset": "accurate", "epochs": 3, "size": 64, "batch_size": 4}
    run_stages(*build_run(data, tmp_path / "uninterrupted", **options))
    train_until(lambda step, _: step == 3, data, tmp_path / "resumed", device="cpu", **options)
    monkeypatch.setitem(loop.PREFETCH_BATCH_COUNTS, "cpu", 3)  # Prefetching, as on a GPU, must not change the result.
    boxwright.train(data, tmp_path / "resumed", resume=True, device="cpu")
    expected = load_weights(tmp_path / "uninterrupted")
    torch.testing.assert_close(load_weights(tmp_path / "resumed"), expected, rtol=0, atol=0)


def test_single_image_trains_without_validation(tmp_path):
    card = boxwright.train(write_shapes(tmp_path / "data", [1]), tmp_path / "run", **SHORT_TRAINING_OPTIONS).card
    assert card.about["scores"] is None
    assert "no image could be held out" in " ".join(card.about["doubts"])


@pytest.fixture(scope="module")
def student_run(accurate_run_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("student")
    data = write_shapes(directory / "data", range(80, 100))
    unlabeled_images = write_shapes(directory / "unlabeled", range(80, 105))  # 20 duplicates and 5 new images
    options = {"teacher": str(accurate_run_directory), "unlabelled": str(unlabeled_images), "epochs": 3, "size": 96}
    return build_run(data, directory / "run", **options)


def test_student_gets_pseudo_labels_only_for_new_images(student_run):
    _, context, _ = student_run
    assert len(context.train_samples) + len(context.val_samples) == 25
    assert set(context.card.exposure.trained_on).isdisjoint(context.card.exposure.held_out)


def test_student_reduces_the_distillation_loss(student_run):
    recipe, context, state = student_run
    run_stages(recipe, context, state)
    rows = read_metric_rows(context.run_directory.path)
    assert rows[-1]["hint_loss"] < rows[0]["hint_loss"]


def test_cache_clear_removes_the_features_of_a_run(accurate_run_directory, accurate_cache_directory, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(accurate_cache_directory))
    split = json.loads((accurate_run_directory / "split.json").read_text())
    assert boxwright.cache()["views"] == len(split["train"]) + len(split["val"])
    assert boxwright.cache(clear=True)["views"] == 0
