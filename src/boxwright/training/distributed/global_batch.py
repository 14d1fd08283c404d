"""Gathering targets and head outputs, so that a distributed step equals one process's step on the global batch.

Each rank runs the network on its slice of the batch. The losses normalize and sample across the batch, so every rank
computes them from the outputs of all ranks, and backpropagates only through its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from boxwright.nn.head_outputs import map_outputs
from boxwright.nn.targets import Targets
from boxwright.training.distributed.process_group import DistributedContext, all_gather_rows
from boxwright.training.loaders.batch import Batch


def all_gather_targets(batch: Batch, distributed: DistributedContext) -> Batch:
    """Return a CPU `batch` with the targets of all ranks, indexed by position in the global batch."""
    if not distributed.is_distributed:
        return batch
    local_columns = {name: tensor.numpy() for name, tensor in vars(batch.targets).items()}
    gathered = distributed.all_gather_objects((len(batch.images), local_columns))
    batch_sizes = [batch_size for batch_size, _ in gathered]
    rank_offsets = list(accumulate(batch_sizes[:-1], initial=0))

    global_columns = {}
    for name in local_columns:
        parts = [torch.from_numpy(columns[name]) for _, columns in gathered]
        if name.endswith("batch_indices"):
            parts = [part + offset for part, offset in zip(parts, rank_offsets, strict=True)]
        global_columns[name] = torch.cat(parts)
    return replace(batch, targets=Targets(**global_columns), batch_sizes_per_rank=batch_sizes)


def all_gather_outputs[Outputs](local_outputs: Outputs, batch_sizes_per_rank: Sequence[int]) -> Outputs:
    """Concatenate the outputs of all ranks along the batch axis, in float32. Gradients reach only the local rows.

    `local_outputs` is a tensor or a head's named outputs, whose structure is preserved. One-dimensional tensors, such
    as the image size, are equal on all ranks and are not gathered.
    """
    if not batch_sizes_per_rank:
        return local_outputs
    return map_outputs(
        lambda tensor: _all_gather_tensor(tensor, batch_sizes_per_rank) if tensor.ndim > 1 else tensor, local_outputs
    )


def _all_gather_tensor(local_tensor: Tensor, batch_sizes_per_rank: Sequence[int]) -> Tensor:
    local_tensor = local_tensor.to(torch.float32, copy=True)
    if local_tensor.requires_grad:
        # DistributedDataParallel averages the gradients of the ranks, whereas the global loss needs their sum.
        world_size = len(batch_sizes_per_rank)
        local_tensor.register_hook(lambda gradient: gradient * world_size)
    parts = all_gather_rows(local_tensor, batch_sizes_per_rank)
    parts[dist.get_rank()] = local_tensor
    return torch.cat(parts)
