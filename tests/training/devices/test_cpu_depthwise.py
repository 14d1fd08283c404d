import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from boxwright.training.devices.cpu_depthwise import CpuDepthwiseMode


def compute_output_and_gradients(layer, inputs):
    output = layer(inputs)
    return output, *torch.autograd.grad(output.float().sin().sum(), [inputs, *layer.parameters()])


@settings(max_examples=60)
@given(
    kernel_size=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    input_size=st.tuples(st.integers(7, 12), st.integers(7, 12)),
    has_bias=st.booleans(),
)
def test_depthwise_gradients_match_pytorch(kernel_size, stride, padding, input_size, has_bias):
    torch.manual_seed(0)
    layer = nn.Conv2d(5, 5, kernel_size, stride, padding, groups=5, bias=has_bias)
    inputs = torch.randn(2, 5, *input_size, requires_grad=True)
    with CpuDepthwiseMode():
        actual = compute_output_and_gradients(layer, inputs)
    torch.testing.assert_close(actual, compute_output_and_gradients(layer, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 2), (5, 1), (5, 2), (7, 1)])
def test_depthwise_gradients_in_bfloat16_approximate_float32(kernel_size, stride):
    torch.manual_seed(0)
    layer = nn.Conv2d(16, 16, kernel_size, stride, kernel_size // 2, groups=16)
    inputs = torch.randn(2, 16, 9, 9, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), CpuDepthwiseMode():
        bfloat16_tensors = compute_output_and_gradients(layer, inputs)
    assert "Depthwise" in bfloat16_tensors[0].grad_fn.name()
    for actual, expected in zip(bfloat16_tensors, compute_output_and_gradients(layer, inputs), strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()
