"""Two CPU processes on the loopback interface, started by torchrun."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import boxwright
from boxwright.models import FAMILIES
from boxwright.training import builder
from support.shapes import write_shapes
from support.training_launchers import torchrun

pytestmark = pytest.mark.slow

TESTS_DIRECTORY = Path(__file__).parents[2]
WORKER_PATH = TESTS_DIRECTORY / "support/distributed_worker.py"
VAL_IMAGE_COUNT = 19  # Rank 0 validates the first 16, and the ranks shard the rest.


@pytest.fixture(scope="module", autouse=True)
def worker_import_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(TESTS_DIRECTORY), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    data_directory = write_shapes(tmp_path_factory.mktemp("polygons"), range(10), polygons=True)
    return json.loads(torchrun(WORKER_PATH, "collectives", data_directory).stdout)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The same training by two processes, one of which crashes once, and by a single process."""
    directory = tmp_path_factory.mktemp("restart")
    data_directory = write_shapes(directory / "data/train", range(32)).parent
    write_shapes(data_directory / "val", range(32, 32 + VAL_IMAGE_COUNT))
    options = ["--preset", "fast", "--epochs", 1, "--size", 64, "--device", "cpu", "--json"]
    process = torchrun("--max-restarts", 1, WORKER_PATH, "train", data_directory, "--out", directory / "two", *options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "has_fast_bfloat16", lambda device: False)  # Its rounding would make the runs diverge.
        detector = boxwright.train(data_directory, directory / "one", preset="fast", epochs=1, size=64, device="cpu")
    return SimpleNamespace(directory=directory, process=process, single_process_metrics=detector.card.about["scores"])


def read_class_losses(run_directory):
    rows = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [row["class_loss"] for row in rows if row["stage"] == "network"]


@pytest.mark.parametrize("family", FAMILIES)
def test_distributed_step_matches_single_process(results, family):
    assert results["step_differences"][family] < 1e-3


def test_per_rank_step_averages_independent_gradients(results):
    assert results["local_step_difference"] < 1e-3


def test_distributed_feature_batch_matches_single_process(results):
    assert results["distributed_feature_batch"]["targets"]["unlabeled_labels"]
    assert results["distributed_feature_batch"] == results["single_process_feature_batch"]


def test_map_sharded_returns_prefix_before_first_gap(results):
    assert results["squares"] == [0, 1, 4, 9, 16]  # Rank 1 stopped after item 3, so item 5 has no result.


def test_run_on_main_and_broadcast_raises_on_every_rank(results):
    assert results["errors"] == ["failed on rank 0"] * 2


def test_is_main_process_only_on_rank_0(results):
    assert results["is_main_process"] == [True, False]


@pytest.mark.extended
def test_restarted_run_resumes_from_checkpoint(runs):
    assert runs.process.stderr.count("Resuming at step") == 1


@pytest.mark.extended
def test_restarted_run_matches_single_process_losses(runs):
    expected = read_class_losses(runs.directory / "one")
    assert len(expected) == 4
    assert read_class_losses(runs.directory / "two") == pytest.approx(expected, rel=0.01)


@pytest.mark.extended
def test_distributed_validation_matches_single_process(runs):
    metrics = json.loads(runs.process.stdout)["scores"]  # Parsing fails if more than rank 0's JSON reaches stdout.
    assert metrics["images"] == VAL_IMAGE_COUNT
    assert metrics["AP"] == pytest.approx(runs.single_process_metrics["AP"], abs=0.02)


@pytest.mark.extended
def test_compare_writes_one_table_under_torchrun(tmp_path):
    data_directory = write_shapes(tmp_path / "data", range(6))
    options = ["--families", "yolo", "--preset", "fast", "--minutes", 0.01, "--json"]
    process = torchrun("-m", "boxwright", "compare", data_directory, "--out", tmp_path / "out", *options)
    assert json.loads(process.stdout) == json.loads((tmp_path / "out/comparison.json").read_text())
