"""Training that is started by torchrun, or interrupted at a chosen step."""

import json
import os
import subprocess
import sys

import pytest

import boxwright
from boxwright.models.checkpoint import load_checkpoint
from boxwright.training import loop
from boxwright.training.step import TrainingStep

TINY_BACKBONE_OPTIONS = {"backbone": "test_efficientnet", "pretrained": False}  # It exports in half the time.
SHORT_TRAINING_OPTIONS = {"preset": "fast", "epochs": 1, "size": 64, "device": "cpu"}


def torchrun(*arguments, processes=2):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    loopback = {"linux": {"GLOO_SOCKET_IFNAME": "lo"}, "darwin": {"GLOO_SOCKET_IFNAME": "lo0"}}.get(sys.platform, {})
    command += ["--nproc-per-node", str(processes), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


def train_until(should_stop, data, output_directory, **options):
    """Interrupt training, with a checkpoint, before the first step for which `should_stop(step, progress)` is true."""
    original_run_step = TrainingStep.run_step

    def run_step(self, batch, step, progress):
        if should_stop(step, progress):
            raise KeyboardInterrupt
        return original_run_step(self, batch, step, progress)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(TrainingStep, "run_step", run_step)
        boxwright.train(data, output_directory, **options)


def load_weights(run_directory):
    return load_checkpoint(run_directory / "weights.safetensors").tensors


def read_metric_rows(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
