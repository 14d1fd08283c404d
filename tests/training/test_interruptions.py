"""Resuming after SIGKILL and after a full disk."""

import json
import os
import subprocess
import sys

import pytest
import torch

import boxwright
from boxwright.models.checkpoint import load_checkpoint
from boxwright.training.context import TrainingProgress
from boxwright.training.stages import run_stages
from boxwright.training.timer import BudgetTimer
from support.shapes import write_shapes
from support.training_launchers import load_weights, train_until
from support.training_runs import build_run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("float32_training"),
    pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits"),
]

# For each (run directory, options, stage index, step), a forked process trains with a checkpoint at every step, and
# is killed while it writes the checkpoint after that step. Forking avoids importing PyTorch again.
KILL_SCRIPT = """
import json, os, signal, sys
import timm, boxwright
from boxwright.training import loop, trainer
from boxwright.training.context import TrainingState
from boxwright.training.recipes import region_features

loop.CHECKPOINT_INTERVAL_SECONDS = region_features.CHECKPOINT_INTERVAL_SECONDS = 0
original_save_checkpoint = TrainingState.save_checkpoint

def truncate_and_kill(descriptor):
    os.ftruncate(descriptor, 100)
    os.kill(os.getpid(), signal.SIGKILL)

def save_checkpoint(self, *arguments):
    if (self.progress.stage_index, self.progress.step - 1) == (stage_index, step):
        os.fsync = truncate_and_kill
    original_save_checkpoint(self, *arguments)

TrainingState.save_checkpoint = save_checkpoint
for output_directory, options, stage_index, step in json.loads(sys.argv[2]):
    if os.fork():
        assert os.wait()[1] == signal.SIGKILL
    else:
        boxwright.train(sys.argv[1], output_directory, resume=True, device="cpu", **options)
        os._exit(1)
"""
COMMON_OPTIONS = {"preset": "fast", "size": 64, "epochs": 2, "batch_size": 3, "warm_start": False}
OPTIONS = {
    "yolo": COMMON_OPTIONS,
    "rcnn": COMMON_OPTIONS | {"family": "rcnn", "options": {"crop": 64, "proposals": 20}},
}
KILL_POSITIONS = {"yolo": [(0, 2)], "rcnn": [(0, 2), (1, 2), (2, 3)]}  # (stage index, step)


def read_progress(run_directory):
    return TrainingProgress.from_checkpoint(load_checkpoint(run_directory / "checkpoint.safetensors"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("data"), range(6))


@pytest.fixture(scope="module")
def killed_runs(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("killed")
    kills = [
        (str(directory / family), OPTIONS[family], *position)
        for family, positions in KILL_POSITIONS.items()
        for position in positions
    ]
    subprocess.run([sys.executable, "-c", KILL_SCRIPT, data, json.dumps(kills)], check=True)
    return directory


@pytest.mark.parametrize("family", OPTIONS)
def test_killed_run_resumes_to_the_same_weights(data, killed_runs, tmp_path, family):
    run_directory = killed_runs / family
    progress = read_progress(run_directory)
    assert (progress.stage_index, progress.step) == KILL_POSITIONS[family][-1]
    boxwright.train(data, run_directory, resume=True, device="cpu")
    run_stages(*build_run(data, tmp_path, **OPTIONS[family]))
    torch.testing.assert_close(load_weights(run_directory), load_weights(tmp_path), rtol=0, atol=0)
    assert not list(run_directory.glob("*.partial"))


@pytest.fixture(scope="module")
def timed_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("timed")
    train_until(
        lambda step, _: step == 2, data, directory, device="cpu", **COMMON_OPTIONS | {"epochs": None}, minutes=10
    )
    return directory


def test_resume_restores_the_elapsed_time(data, timed_run, monkeypatch):
    restored_seconds = []
    monkeypatch.setattr(BudgetTimer, "set_elapsed_seconds", lambda self, seconds: restored_seconds.append(seconds))
    train_until(lambda *_: True, data, timed_run, resume=True, device="cpu")
    assert restored_seconds[-1] == read_progress(timed_run).elapsed_seconds
    assert restored_seconds[-1] > 0


def test_full_disk_keeps_the_last_checkpoint(data, timed_run, monkeypatch):
    import resource

    checkpoint_path = timed_run / "checkpoint.safetensors"
    content = checkpoint_path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr("boxwright.training.loop.CHECKPOINT_INTERVAL_SECONDS", 0)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) // 2, limits[1]))
    try:
        with pytest.raises(boxwright.BoxwrightError, match="Earlier files are intact"):
            boxwright.train(data, timed_run, resume=True, device="cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint_path.read_bytes() == content
