"""Batch normalization with statistics from all ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SyncBatchNormMode(TorchFunctionMode):
    """Within this context, `BatchNorm2d` layers in training mode normalize over the global batch.

    `torch.nn.SyncBatchNorm` runs only on GPUs, and converting to it would drop the activations in timm's norm layers.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return _apply_sync_batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))


class _AllReduceSum(torch.autograd.Function):
    """A differentiable sum over the ranks."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _AllReduceSum.forward(context, gradient.contiguous())


def _apply_sync_batch_norm(
    inputs: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Replace `F.batch_norm` for (B, C, H, W) inputs. The running statistics are updated in place."""
    # Subtracting the running mean first limits cancellation in E[x^2] - E[x]^2.
    centered = inputs.float() - running_mean[:, None, None]
    local_sum = centered.sum((0, 2, 3))
    local_square_sum = centered.square().sum((0, 2, 3))
    local_count = torch.full_like(running_mean, inputs[:, 0].numel())
    global_sum, global_square_sum, count = _AllReduceSum.apply(torch.stack([local_sum, local_square_sum, local_count]))
    centered_mean = global_sum / count.clamp(min=1)
    variance = (global_square_sum / count.clamp(min=1) - centered_mean.square()).clamp(min=0)
    with torch.no_grad():
        running_mean += momentum * centered_mean
        running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - centered_mean * scale
    return torch.addcmul(shift[:, None, None], centered, scale[:, None, None]).to(inputs.dtype)
