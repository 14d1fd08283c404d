"""A backward pass for depthwise convolutions that uses only PyTorch's fast CPU kernels.

Two cases otherwise take 10 to 50 times as long: the weight gradient of a kernel more than three columns wide, and the
input gradient of a strided convolution in bfloat16.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight
from torch.overrides import TorchFunctionMode

MAX_FAST_KERNEL_WIDTH = 3


class CpuDepthwiseMode(TorchFunctionMode):
    """Within this context, the slow depthwise convolutions use the custom backward pass.

    No module is replaced, so checkpoints and ONNX export see the unmodified network.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and len(args) == 7:  # nn.Conv2d passes all arguments by position.
            inputs, weight, bias, stride, padding, dilation, groups = args
            is_depthwise = groups == len(weight) == inputs.shape[1]
            is_supported = is_depthwise and inputs.is_cpu and dilation == (1, 1) and isinstance(padding, tuple)
            if is_supported and (weight.shape[3] > MAX_FAST_KERNEL_WIDTH or max(stride) > 1):
                return _DepthwiseConv2d.apply(inputs, weight, bias, stride, padding)
        return func(*args, **(kwargs or {}))


class _DepthwiseConv2d(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
    ) -> Tensor:
        context.save_for_backward(inputs, weight)
        context.stride = stride
        context.padding = padding
        return F.conv2d(inputs, weight, bias, stride, padding, groups=len(weight))

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        stride = context.stride
        padding = context.padding
        needs_input_grad, needs_weight_grad, needs_bias_grad = context.needs_input_grad[:3]
        output_gradient = output_gradient.contiguous(memory_format=torch.channels_last)
        input_gradient = weight_gradient = bias_gradient = None
        if needs_input_grad:
            dtype = output_gradient.dtype
            if max(stride) > 1:
                dtype = torch.promote_types(dtype, torch.float32)
            input_gradient = conv2d_input(
                inputs.shape, weight.to(dtype), output_gradient.to(dtype), stride, padding, groups=len(weight)
            )
        if needs_weight_grad:
            inputs = inputs.to(output_gradient.dtype)
            weight_gradient = _compute_weight_gradient(inputs, weight.shape, output_gradient, stride, padding)
        if needs_bias_grad:
            bias_gradient = output_gradient.sum((0, 2, 3))
        return input_gradient, weight_gradient, bias_gradient, None, None


def _compute_weight_gradient(
    inputs: Tensor, weight_shape: Sequence[int], output_gradient: Tensor, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """Split a wide kernel into narrow ones, and compute the gradient of each on a horizontally shifted input."""
    channel_count, _, kernel_height, kernel_width = weight_shape
    if kernel_width <= MAX_FAST_KERNEL_WIDTH:
        return conv2d_weight(inputs, weight_shape, output_gradient, stride, padding, groups=channel_count)
    narrow_shape = (channel_count, 1, kernel_height, MAX_FAST_KERNEL_WIDTH)
    input_width = (output_gradient.shape[3] - 1) * stride[1] + MAX_FAST_KERNEL_WIDTH
    padded = F.pad(inputs, (padding[1], padding[1] + MAX_FAST_KERNEL_WIDTH, padding[0], padding[0]))
    narrow_gradients = [
        conv2d_weight(padded[..., x : x + input_width], narrow_shape, output_gradient, stride, groups=channel_count)
        for x in range(0, kernel_width, MAX_FAST_KERNEL_WIDTH)
    ]
    return torch.cat(narrow_gradients, 3)[..., :kernel_width]
