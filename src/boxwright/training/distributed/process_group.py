"""Initialization of the torchrun process group, and the collectives that training uses."""

import atexit
import io
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.rendezvous import rendezvous

from boxwright.concurrency import get_cpu_count
from boxwright.errors import BoxwrightError
from boxwright.training.distributed.environment import is_torchrun_worker

# The other ranks wait while rank 0 fits SVMs. A dead process is detected by torchrun, not by this timeout.
COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True, kw_only=True)
class DistributedContext:
    """This process's position in the process group. Every rank must call the collectives in the same order."""

    rank: int = 0
    world_size: int = 1
    launch_id: str = ""  # identifies one torchrun invocation across its restarts; empty without torchrun
    is_restarted: bool = False

    @property
    def is_distributed(self) -> bool:
        """Whether there is a process group, even one of a single rank."""
        return bool(self.launch_id)

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which alone logs and writes the run directory."""
        return self.rank == 0

    def get_local_slice(self, batch_size: int) -> slice:
        """Return this rank's contiguous part of a global batch."""
        return slice(batch_size * self.rank // self.world_size, batch_size * (self.rank + 1) // self.world_size)

    def all_gather_objects(self, value: Any, value_type: Any = Any) -> list[Any]:
        """Return every rank's `value`, in rank order, converted to `value_type`.

        Values are sent as MessagePack and never pickled, and may contain NumPy arrays. Without a `value_type`, tuples
        arrive as lists and dataclasses as dictionaries.
        """
        if not self.is_distributed:
            return [value]
        encoded = msgspec.msgpack.encode(value, enc_hook=_encode_array)
        local_bytes = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
        lengths = all_gather_rows(torch.tensor([len(local_bytes)]), [1] * self.world_size)
        messages = all_gather_rows(local_bytes, [int(length) for length in lengths])
        values = [msgspec.msgpack.decode(message.numpy().data, ext_hook=_decode_array) for message in messages]
        return [msgspec.convert(decoded, value_type) for decoded in values]

    def run_on_main_and_broadcast[T](self, function: Callable[[], T], result_type: Any = Any) -> T:
        """Call `function` on rank 0 and return its result, converted to `result_type`, on every rank.

        A `BoxwrightError` raised on rank 0 is raised on every rank.
        """
        if not self.is_distributed:
            return function()
        result = None
        error_message = None
        if self.is_main_process:
            try:
                result = function()
            except BoxwrightError as error:
                error_message = str(error)
        error_message, result = self.all_gather_objects((error_message, result))[0]
        if error_message is not None:
            raise BoxwrightError(error_message)
        return msgspec.convert(result, result_type)

    def map_sharded[Item, Result](
        self,
        items: Sequence[Item],
        process_shard: Callable[[Sequence[Item]], Iterable[Result]],
        should_stop: Callable[[int], bool] = lambda _: False,
        result_type: Any = Any,
    ) -> list[Result]:
        """Deal `items` to the ranks round-robin, and return the results for a prefix of them on every rank.

        `process_shard` yields one result per item. A rank stops early once `should_stop` is true for the index of the
        item that it has just processed. The prefix ends before the first item without a result.
        """
        local_indices = range(self.rank, len(items), self.world_size)
        local_results = []
        for index, result in zip(local_indices, process_shard(items[self.rank :: self.world_size]), strict=True):
            local_results.append(result)
            if should_stop(index):
                break
        results_per_rank = self.all_gather_objects(local_results, list[result_type])
        prefix_length = min(len(results) * self.world_size + rank for rank, results in enumerate(results_per_rank))
        return [results_per_rank[index % self.world_size][index // self.world_size] for index in range(prefix_length)]


SINGLE_PROCESS = DistributedContext()


@cache
def init_distributed(device: torch.device) -> DistributedContext:
    """Join the process group under torchrun, or return `SINGLE_PROCESS` without it.

    This limits PyTorch's threads to the CPUs that the process may use. Under torchrun it also sets the process's CUDA
    device, and silences all ranks but the first.
    """
    if not is_torchrun_worker():
        torch.set_num_threads(min(torch.get_num_threads(), get_cpu_count()))  # PyTorch ignores a container's CPU quota.
        return SINGLE_PROCESS
    restart_count = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    if not dist.is_initialized():
        _init_process_group(device, restart_count)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(get_cpu_count())  # torchrun defaults to one thread per process.
    context = DistributedContext(
        rank=dist.get_rank(),
        world_size=dist.get_world_size(),
        launch_id=f"{os.environ.get('TORCHELASTIC_RUN_ID')} {os.getppid()}",
        is_restarted=restart_count > 0,
    )
    if not context.is_main_process:
        logging.getLogger("boxwright").setLevel(logging.ERROR)
    return context


def _init_process_group(device: torch.device, restart_count: int) -> None:
    store, rank, world_size = next(rendezvous("env://"))
    # NCCL rejects two processes on one GPU, and is not available on Windows.
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    has_exclusive_gpu = device.type == "cuda" and local_world_size <= torch.cuda.device_count()
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if has_exclusive_gpu and dist.is_nccl_available() else "gloo",
        # The store survives a restart and still holds the dead processes' addresses, so each attempt has a prefix.
        store=dist.PrefixStore(str(restart_count), store),  # type: ignore[attr-defined]
        rank=rank,
        world_size=world_size,
        timeout=COLLECTIVE_TIMEOUT,
    )
    atexit.register(dist.destroy_process_group)


def all_gather_rows(local_tensor: Tensor, row_counts: Sequence[int]) -> list[Tensor]:
    """Return every rank's tensor, detached, where rank i's has `row_counts[i]` rows and all other axes are equal."""
    padded_shape = (max(row_counts), *local_tensor.shape[1:])
    padded_input = local_tensor.new_zeros(padded_shape)
    padded_input[: len(local_tensor)] = local_tensor.detach()
    padded_outputs = [local_tensor.new_empty(padded_shape) for _ in row_counts]
    dist.all_gather(padded_outputs, padded_input)
    return [output[:row_count] for output, row_count in zip(padded_outputs, row_counts, strict=True)]


def _encode_array(array: Any) -> msgspec.msgpack.Ext:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return msgspec.msgpack.Ext(0, buffer.getvalue())


def _decode_array(_extension_code: int, content: memoryview) -> Any:
    return np.load(io.BytesIO(content), allow_pickle=False)
