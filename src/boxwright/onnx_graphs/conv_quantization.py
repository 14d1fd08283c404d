"""Static int8 quantization of convolutions, with per-channel equalization of their inputs.

Runtimes use one scale for a whole activation tensor, but the ranges of a mobile network's channels differ by a factor
of 100. Each input channel is therefore divided by its own factor, and the weights are multiplied by it, as in
SmoothQuant (Xiao et al., 2023). Bias correction follows Nagel et al. (2019).
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from boxwright.artifacts.card import GraphSpec
from boxwright.inference.backends.base import Tensors
from boxwright.onnx_graphs.graph_editing import (
    add_initializer,
    create_probe_session,
    extract_subgraph,
    read_constants,
    replace_nodes,
)

type FloatArray = NDArray[np.floating[Any]]

# The floor on a channel's range, relative to the largest. It leaves headroom in channels that calibration hardly used.
MIN_RELATIVE_RANGE = 0.1
# Without VNNI, x86 sums pairs of 8-bit products in 16 bits, which full-range weights would saturate.
MAX_DENSE_WEIGHT = 63
MAX_DEPTHWISE_WEIGHT = 127


class ChannelStatistics(NamedTuple):
    """(C,) statistics of an activation tensor over the calibration inputs."""

    minimum: FloatArray
    maximum: FloatArray
    mean: FloatArray


class InputQuantization(NamedTuple):
    """An activation is divided by its channel's factor, and then quantized with one scale and zero point."""

    factors: FloatArray  # (C,)
    scale: float
    zero_point: int


def quantize_convolutions(model: onnx.ModelProto, graph: GraphSpec, calibration_inputs: Iterable[Tensors]) -> None:
    """Rewrite the convolutions of `model` in place, in ONNX's quantize-dequantize (QDQ) form.

    Convolutions that produce a graph output stay in float32, because their rounding error would go into the boxes.
    """
    constants = {name: numpy_helper.to_array(tensor) for name, tensor in read_constants(model.graph).items()}
    # Convolutions of one kind share the quantization of their input, so that a runtime can fuse it into the producer.
    consumers = defaultdict(list)
    for node in model.graph.node:
        has_constant_weights = all(name in constants for name in node.input[1:])
        if node.op_type == "Conv" and has_constant_weights and node.output[0] not in graph.outputs:
            consumers[node.input[0], constants[node.input[1]].shape[1] == 1].append(node)
    # The parts of a concatenation are quantized before it, which then copies a quarter of the bytes.
    concatenated_parts = {
        node.output[0]: list(node.input)
        for node in model.graph.node
        if node.op_type == "Concat" and helper.get_node_attr_value(node, "axis") == 1
    }
    parts = {name: concatenated_parts.get(name, [name]) for name, _ in consumers}
    statistics = _measure_activations(model, sorted(set(chain(*parts.values()))), calibration_inputs)

    preceding_nodes: dict[str, list[onnx.NodeProto]] = defaultdict(list)  # by a convolution's output name
    for (input_name, _), convolutions in consumers.items():
        columns = zip(*(statistics[name] for name in parts[input_name]), strict=True)
        input_statistics = ChannelStatistics._make(map(np.concatenate, columns))
        quantization = _select_input_quantization([constants[node.input[1]] for node in convolutions], input_statistics)
        quantized_input = f"{convolutions[0].output[0]}/input"
        part_sizes = [(name, len(statistics[name].mean)) for name in parts[input_name]]
        preceding_nodes[convolutions[0].output[0]] += _create_input_nodes(
            model.graph, part_sizes, quantization, quantized_input
        )
        for node in convolutions:
            weight = constants[node.input[1]]
            bias = constants[node.input[2]] if len(node.input) > 2 else np.zeros(len(weight), np.float32)
            parameters = _quantize_parameters(weight, bias, quantization.factors, input_statistics.mean)
            *weight_names, bias_name = (
                add_initializer(model.graph, f"{node.output[0]}/{name}", array) for name, array in parameters.items()
            )
            weight_name = f"{node.output[0]}/weight"
            preceding_nodes[node.output[0]].append(
                helper.make_node("DequantizeLinear", weight_names, [weight_name], axis=0)
            )
            node.input[:] = [quantized_input, weight_name, bias_name]
    replace_nodes(model.graph, [new for node in model.graph.node for new in (*preceding_nodes[node.output[0]], node)])
    model.graph.CopyFrom(extract_subgraph(model.graph, model.graph.input, model.graph.output))


def _measure_activations(
    model: onnx.ModelProto, names: Sequence[str], calibration_inputs: Iterable[Tensors]
) -> dict[str, ChannelStatistics]:
    """Run the float32 graph up to the (B, C, H, W) tensors `names`."""
    session = create_probe_session(model, names)
    axes = (0, 2, 3)
    per_input: dict[str, list[ChannelStatistics]] = {name: [] for name in names}
    for inputs in calibration_inputs:
        for name, values in session(inputs).items():
            per_input[name].append(ChannelStatistics(values.min(axes), values.max(axes), values.mean(axes)))
    return {
        name: ChannelStatistics(
            minimum=np.stack([row.minimum for row in rows]).min(0),
            maximum=np.stack([row.maximum for row in rows]).max(0),
            mean=np.stack([row.mean for row in rows]).mean(0),
        )
        for name, rows in per_input.items()
    }


def _compute_weight_ranges(weight: FloatArray, channel_count: int) -> FloatArray:
    """Return each input channel's largest weight, relative to the largest of the same output channel."""
    channels_per_group = weight.shape[1]
    relative_weight = np.abs(weight) / (np.abs(weight).max((1, 2, 3), keepdims=True) + 1e-12)
    grouped_shape = (channel_count // channels_per_group, -1, channels_per_group, weight[0, 0].size)
    return relative_weight.reshape(grouped_shape).max((1, 3)).ravel()


def _select_input_quantization(weights: Sequence[FloatArray], statistics: ChannelStatistics) -> InputQuantization:
    """`weights` are the (O, C / groups, kH, kW) weights that read the input, either all depthwise or none."""
    ranges = np.maximum(-statistics.minimum, statistics.maximum)
    factors = np.maximum(ranges, MIN_RELATIVE_RANGE * ranges.max() + 1e-9)
    if weights[0].shape[1] > 1:
        # The weights of one output channel share a scale, so the spread is split between activations and weights.
        weight_ranges = np.max([_compute_weight_ranges(weight, len(factors)) for weight in weights], 0)
        factors = np.sqrt(factors / np.maximum(weight_ranges, MIN_RELATIVE_RANGE))
    minimum = min(float((statistics.minimum / factors).min()), 0)
    maximum = max(float((statistics.maximum / factors).max()), 1e-9)
    scale = (maximum - minimum) / 255
    return InputQuantization(factors, scale, round(-minimum / scale))


def _quantize_parameters(
    weight: FloatArray, bias: FloatArray, factors: FloatArray, input_means: FloatArray
) -> Mapping[str, NDArray[Any]]:
    """Return the three operands of the weight's DequantizeLinear, and the bias."""
    out_channels, channels_per_group = weight.shape[:2]
    group_count = len(factors) // channels_per_group

    def broadcast_to_weight(channel_values: FloatArray) -> FloatArray:
        grouped = channel_values.reshape(group_count, channels_per_group)
        return np.repeat(grouped, out_channels // group_count, 0)[..., None, None]

    equalized_weight = weight * broadcast_to_weight(factors)
    max_weight = MAX_DENSE_WEIGHT if channels_per_group > 1 else MAX_DEPTHWISE_WEIGHT
    weight_scale = np.abs(equalized_weight).max((1, 2, 3), keepdims=True).clip(1e-12) / max_weight
    quantized_weight = np.round(equalized_weight / weight_scale)
    # Bias correction: rounding the weights shifts the mean of each output channel.
    weight_error = quantized_weight * weight_scale - equalized_weight
    mean_shift = (weight_error * broadcast_to_weight(input_means / factors)).sum((1, 2, 3))
    return {
        "int8_weight": quantized_weight.astype(np.int8),
        "weight_scale": weight_scale.ravel().astype(np.float32),
        "weight_zero_point": np.zeros(out_channels, np.int8),
        "bias": (bias - mean_shift).astype(np.float32),
    }


def _create_input_nodes(
    graph: onnx.GraphProto, part_sizes: Sequence[tuple[str, int]], quantization: InputQuantization, output_name: str
) -> list[onnx.NodeProto]:
    """Return nodes that equalize, quantize and dequantize the (name, channel count) parts, and concatenate them."""
    operands = [
        add_initializer(graph, f"{output_name}/scale", np.array(quantization.scale, np.float32)),
        add_initializer(graph, f"{output_name}/zero_point", np.array(quantization.zero_point, np.uint8)),
    ]
    gains = (1 / quantization.factors).reshape(1, -1, 1, 1).astype(np.float32)
    part_names = [f"{output_name}{index}" for index in range(len(part_sizes))] if part_sizes[1:] else [output_name]
    nodes = []
    for (input_name, channel_count), name in zip(part_sizes, part_names, strict=True):
        gain, gains = np.split(gains, [channel_count], axis=1)
        nodes += [
            helper.make_node("Mul", [input_name, add_initializer(graph, f"{name}/gain", gain)], [f"{name}/equalized"]),
            helper.make_node("QuantizeLinear", [f"{name}/equalized", *operands], [f"{name}/uint8"]),
            helper.make_node("DequantizeLinear", [f"{name}/uint8", *operands], [name]),
        ]
    if part_sizes[1:]:
        nodes.append(helper.make_node("Concat", part_names, [output_name], axis=1))
    return nodes
