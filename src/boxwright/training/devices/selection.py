"""Selection of the training device and its floating-point format."""

import os

import torch

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.inference.backends.selection import has_bfloat16
from boxwright.training.distributed.environment import is_torchrun_worker

MAX_RESIDENT_MEMORY_FRACTION = 0.5


def select_device(name: str | None) -> torch.device:
    """Return the device called `name`, or by default the first available of CUDA, MPS and the CPU.

    Under torchrun, "cuda" without an index is the GPU of the local rank, and MPS is not available.
    """
    device_types = _list_device_types()
    device_type, _, index = (name or device_types[0]).strip().lower().partition(":")
    if device_type == "mps" and is_torchrun_worker():
        raise BoxwrightError(
            f"{format_parameter('device', name)} does not work under torchrun, because Gloo cannot send MPS tensors. "
            f"Train without torchrun, or with {format_parameter('device', 'cpu')}."
        )
    gpu_count = torch.cuda.device_count()
    valid_indices = ["", *map(str, range(gpu_count if device_type == "cuda" else 1))]
    if device_type not in device_types or index not in valid_indices:
        choices = [*device_types, *(f"cuda:{gpu_index}" for gpu_index in range(gpu_count))]
        raise BoxwrightError(
            f"{format_parameter('device', name)} is not available to PyTorch. Choose from: {', '.join(choices)}."
        )
    if device_type != "cuda":
        return torch.device(device_type)
    gpu_index = int(index or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    return torch.device(device_type, gpu_index % gpu_count)  # Ranks share GPUs if they outnumber them.


def _list_device_types() -> list[str]:
    """Return the usable device types, fastest first."""
    device_types = []
    if torch.cuda.is_available():
        device_types.append("cuda")
    if torch.backends.mps.is_available() and not is_torchrun_worker():
        device_types.append("mps")
    return [*device_types, "cpu"]


def get_resident_budget_bytes(device: torch.device) -> float:
    """Return how many bytes of decoded images or cached features may stay in a GPU's memory. It is 0 without CUDA."""
    if device.type != "cuda":
        return 0
    return MAX_RESIDENT_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether training on `device` is faster in bfloat16 than in float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # On a CPU, PyTorch has fast bfloat16 backward kernels only for AVX-512.
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512" and has_bfloat16()
