"""Converting a classifier to a fully convolutional network, which scores all windows of a larger image at once."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from boxwright.errors import BoxwrightError

FLATTEN_OPERATIONS: set[Any] = {torch.flatten, torch.reshape, torch.squeeze, "flatten", "view", "reshape", "squeeze"}
SOFTMAX_OPERATIONS: set[Any] = {F.softmax, F.log_softmax, torch.softmax, torch.log_softmax, "softmax", "log_softmax"}
ADAPTIVE_POOLS: dict[Any, type[nn.AvgPool2d | nn.MaxPool2d]] = {
    nn.AdaptiveAvgPool2d: nn.AvgPool2d,
    F.adaptive_avg_pool2d: nn.AvgPool2d,
    nn.AdaptiveMaxPool2d: nn.MaxPool2d,
    F.adaptive_max_pool2d: nn.MaxPool2d,
}
ELEMENTWISE_OPERATIONS: set[Any] = {
    *(nn.Identity, nn.Dropout, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU),
    *(nn.Hardswish, nn.Mish, nn.Softplus, nn.Sigmoid, nn.Tanh),
    *(F.dropout, F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.hardswish, F.mish, F.softplus),
    *(torch.relu, torch.sigmoid, torch.tanh, "relu", "sigmoid", "tanh", "contiguous"),
}


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Do not trace into a convolutional module that has no layer to convert, nor into timm's Linear."""
        if isinstance(m, nn.Linear) and m.__module__.startswith("timm."):  # It differs only under TorchScript.
            return True
        convertible_types = (nn.Linear, nn.Flatten, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
        has_convolution = any(isinstance(layer, nn.Conv2d) for layer in m.modules())
        needs_conversion = any(isinstance(layer, convertible_types) for layer in m.modules())
        return (has_convolution and not needs_conversion) or super().is_leaf_module(m, module_qualified_name)


def to_convolutional(module: nn.Module, size: int | tuple[int, int], channels: int = 3) -> nn.Module:
    """Return a fully convolutional copy of a classifier trained on inputs of `size` (height, width).

    The first fully connected layer becomes a k×k convolution and the others 1×1, with the same parameters. The copy is
    in evaluation mode and outputs (B, classes, rows, columns): at `size`, one cell that equals the original's output.
    """
    module = copy.deepcopy(module).eval()
    height, width = (size, size) if isinstance(size, int) else size
    example = torch.rand(2, channels, height, width, generator=torch.Generator().manual_seed(0))
    example = example.to(next(module.parameters()))
    try:
        traced = fx.GraphModule(module, _Tracer().trace(module))
    except (fx.proxy.TraceError, TypeError, RuntimeError, AssertionError) as error:
        raise BoxwrightError(f"torch.fx cannot trace the forward pass of {type(module).__name__}: {error}") from error

    values = _compute_node_values(traced, example, f"it fails on inputs of {channels}×{height}×{width}")
    for node in list(traced.graph.nodes):
        if node.op.startswith("call") and isinstance(values[node], Tensor):
            _convert_node(traced, node, values)
    traced.graph.eliminate_dead_code()
    traced.delete_all_unused_submodules()
    traced.recompile()
    _compute_node_values(
        traced.eval(), F.pad(example[:1], (0, width // 2, 0, height // 2)), "it fails on a larger input"
    )
    return traced


@torch.no_grad()
def _compute_node_values(traced: fx.GraphModule, example: Tensor, failure_reason: str) -> dict[fx.Node, Any]:
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    try:
        interpreter.run(example)
    except (RuntimeError, ValueError) as error:
        node = next(node for node in traced.graph.nodes if node not in interpreter.env)
        raise _create_conversion_error(traced, node, failure_reason) from error
    return interpreter.env


def _create_conversion_error(traced: fx.GraphModule, node: fx.Node, reason: str) -> BoxwrightError:
    if node.op == "call_module":
        type_name = type(traced.get_submodule(str(node.target))).__name__
        return BoxwrightError(f"Cannot convert the layer '{node.target}' ({type_name}): {reason}.")
    return BoxwrightError(f"Cannot convert the operation '{node.name}': {reason}.")


def _convert_node(traced: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Any]) -> None:
    """Convert one node. `values` holds the original outputs: 4-D for feature maps, 2-D for flattened features."""
    source = next((input_node for input_node in node.all_input_nodes if isinstance(values[input_node], Tensor)), None)
    if source is None:
        return
    layer = traced.get_submodule(str(node.target)) if node.op == "call_module" else None
    operation = node.target if layer is None else type(layer)
    node_input = values[source]
    node_output = values[node]

    def replace_node(replacement: nn.Module) -> None:
        name = f"{node.name}_converted"
        traced.add_submodule(name, replacement)
        node.op = "call_module"
        node.target = name
        node.args = (source,)
        node.kwargs = {}

    # The size of the map that flattened features came from, until a fully connected layer has consumed them.
    map_size = tuple(node_input.shape[2:]) if node_input.ndim == 4 else source.meta.get("map_size", (1, 1))
    node.meta["map_size"] = map_size
    if operation in ADAPTIVE_POOLS:
        if any(length % output_length for length, output_length in zip(map_size, node_output.shape[2:], strict=True)):
            raise _create_conversion_error(traced, node, "its bins are of unequal size at this input size")
        rows, columns = (
            length // output_length for length, output_length in zip(map_size, node_output.shape[2:], strict=True)
        )
        replace_node(ADAPTIVE_POOLS[operation]((rows, columns), 1 if node_output[0, 0].numel() == 1 else None))
    elif isinstance(layer, nn.Linear) and node_input.ndim == 2:
        replace_node(_convert_linear(layer, map_size))
        node.meta["map_size"] = (1, 1)
    elif node_input.ndim == node_output.ndim == 4 and not isinstance(layer, nn.Linear):
        return
    elif (operation in FLATTEN_OPERATIONS or operation is nn.Flatten) and node_output.shape == (
        len(node_input),
        node_input[0].numel(),
    ):
        replace_node(nn.Identity())
    elif operation in (torch.mean, "mean") and node_input.ndim == 4 and node_output.shape == node_input.shape[:2]:
        replace_node(nn.AvgPool2d(map_size, 1))
        node.meta["map_size"] = (1, 1)
    elif isinstance(layer, nn.BatchNorm1d) and map_size == (1, 1):
        norm = nn.BatchNorm2d(layer.num_features, layer.eps, layer.momentum, layer.affine).to(node_input)
        norm.load_state_dict(layer.state_dict())
        replace_node(norm)
    elif (operation in SOFTMAX_OPERATIONS or operation in (nn.Softmax, nn.LogSoftmax)) and map_size == (1, 1):
        replace_node(nn.LogSoftmax(1) if "log" in str(operation).lower() else nn.Softmax(1))
    elif operation not in ELEMENTWISE_OPERATIONS:
        raise _create_conversion_error(traced, node, "it has no convolutional form")


def _convert_linear(linear: nn.Linear, map_size: tuple[int, int]) -> nn.Conv2d:
    """Reshape the weights: flattening and convolution kernels both use (channel, row, column) order."""
    channels = linear.in_features // (map_size[0] * map_size[1])
    convolution = nn.Conv2d(channels, linear.out_features, map_size, device="meta")
    convolution.weight = nn.Parameter(linear.weight.detach().view(convolution.weight.shape))
    convolution.bias = linear.bias
    return convolution
