"""The batch that a training step consumes, and the interface of the loaders that produce it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from boxwright.nn.targets import Targets

# From this fraction of a stage on, loaders use no mosaic and the largest canvas, which is closer to inference.
FINAL_PHASE_START = 0.85


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch:
    """The B views of one step that this rank processes."""

    images: Tensor  # (B, H, W, 3) uint8
    targets: Targets
    sample_indices: Sequence[int] = ()  # the source samples, which are reported if the loss is not finite
    features: Sequence[Tensor] = ()  # (B, C, H / stride, W / stride) per level, if the backbone's output is cached
    teacher_features: Tensor | None = None  # (B, K, H / 16, W / 16); zero at cells that have none
    batch_sizes_per_rank: Sequence[int] = ()  # set by `all_gather_targets`, after which `targets` covers all ranks

    def to(self, device: torch.device) -> Batch:
        """Return a copy with all tensors on `device`. A copy from pinned memory to CUDA does not block."""
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))

    def pin_memory(self) -> Batch:
        """Return a copy whose CPU tensors are page-locked."""
        return self._map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)

    def _map_tensors(self, convert: Callable[[Tensor], Tensor]) -> Batch:
        return replace(
            self,
            images=convert(self.images),
            targets=Targets(**{name: convert(tensor) for name, tensor in vars(self.targets).items()}),
            features=[convert(level) for level in self.features],
            teacher_features=None if self.teacher_features is None else convert(self.teacher_features),
        )


class BatchLoader(Protocol):
    def load_batch(self, step: int, progress: float) -> Batch:
        """Return the batch for `step`, where `progress` is the completed fraction of the stage.

        Equal arguments give equal batches, which lets a run resume exactly. It may be called from several threads.
        """
