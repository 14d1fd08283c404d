import pytest
import torch

from boxwright import BoxwrightError
from boxwright.training.devices.selection import select_device


def simulate_devices(monkeypatch, gpu_count=0, has_mps=False):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)


def simulate_torchrun(monkeypatch, rank=0):
    for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("gpu_count", "has_mps", "expected"), [(2, True, "cuda:0"), (0, True, "mps"), (0, False, "cpu")]
)
def test_select_device_defaults_to_fastest(monkeypatch, gpu_count, has_mps, expected):
    simulate_devices(monkeypatch, gpu_count, has_mps)
    assert select_device(None) == torch.device(expected)


def test_select_device_skips_mps_under_torchrun(monkeypatch):
    simulate_devices(monkeypatch, has_mps=True)
    simulate_torchrun(monkeypatch)
    assert select_device(None) == torch.device("cpu")


def test_select_device_rejects_mps_under_torchrun(monkeypatch):
    simulate_devices(monkeypatch, has_mps=True)
    simulate_torchrun(monkeypatch)
    with pytest.raises(BoxwrightError, match="device='mps' does not work under torchrun"):
        select_device("mps")


@pytest.mark.parametrize(("rank", "expected_index"), [(1, 1), (2, 0)])
def test_select_device_assigns_gpu_by_local_rank(monkeypatch, rank, expected_index):
    simulate_devices(monkeypatch, gpu_count=2)
    simulate_torchrun(monkeypatch, rank)
    assert select_device("cuda").index == expected_index


@pytest.mark.parametrize("name", ["cuda:1", "cuda:x", "cpu:1", "mps", "tpu"])
def test_select_device_rejects_unavailable_device(monkeypatch, name):
    simulate_devices(monkeypatch, gpu_count=1)
    with pytest.raises(BoxwrightError, match=f"device='{name}' is not available.*cuda, cpu, cuda:0"):
        select_device(name)
