"""Rewrites of an exported YOLO network: float32, one uint8 image as input, any input size, and no splits."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxwright.artifacts.tensor_names import IMAGE
from boxwright.onnx_graphs.graph_editing import add_initializer, extract_subgraph, read_constants, replace_nodes

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, with which OpenCV reads a color file as grayscale
ATTENTION_AREA_COUNT = 4  # YOLO12's area attention splits a feature map's cells into this many groups.


def convert_to_float32(graph: onnx.GraphProto) -> None:
    """Convert the float16 constants, casts, inputs and outputs of `graph` in place."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
    for info in (*graph.input, *graph.output):
        if info.type.tensor_type.elem_type == TensorProto.FLOAT16:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    graph.ClearField("value_info")


def replace_input(graph: onnx.GraphProto, channel_count: int) -> None:
    """Replace the float (B, `channel_count`, H, W) input from 0 to 1 by a uint8 (1, H, W, 3) RGB image."""
    input_name = graph.input[0].name
    nodes = [
        helper.make_node("Cast", [IMAGE], ["input/float"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["input/float"], ["input/planar"], perm=[0, 3, 1, 2]),
    ]
    if channel_count == 1:
        weights = np.array(LUMA_WEIGHTS, np.float32).reshape(1, 3, 1, 1) / 255
        weights_name = add_initializer(graph, "input/luma_weights", weights)
        nodes.append(helper.make_node("Conv", ["input/planar", weights_name], [input_name]))
    else:
        scale_name = add_initializer(graph, "input/scale", np.array(1 / 255, np.float32))
        nodes.append(helper.make_node("Mul", ["input/planar", scale_name], [input_name]))
    replace_nodes(graph, [*nodes, *graph.node])
    graph.input[0].CopyFrom(helper.make_tensor_value_info(IMAGE, TensorProto.UINT8, [1, None, None, 3]))


def replace_splits_by_convolutions(graph: onnx.GraphProto) -> None:
    """Give each part of a split SiLU convolution its own convolution. In int8, splits take a fifth of the time."""
    constants = read_constants(graph)
    producers = {name: node for node in graph.node for name in node.output}
    nodes = []
    for node in graph.node:
        convolution = _find_split_convolution(node, producers)
        if not convolution or not all(name in constants for name in (*convolution.input[1:], *node.input[1:])):
            nodes.append(node)
            continue
        sections = numpy_helper.to_array(constants[node.input[1]]).cumsum()[:-1] if node.input[1:] else len(node.output)
        parameters = [np.split(numpy_helper.to_array(constants[name]), sections) for name in convolution.input[1:]]
        for name, *arrays in zip(node.output, *parameters, strict=True):
            operands = [add_initializer(graph, f"{name}/operand{index}", array) for index, array in enumerate(arrays)]
            part = helper.make_node("Conv", [convolution.input[0], *operands], [f"{name}/linear"])
            part.attribute.extend(convolution.attribute)
            nodes += [
                part,
                helper.make_node("Sigmoid", part.output, [f"{name}/gate"]),
                helper.make_node("Mul", [*part.output, f"{name}/gate"], [name]),
            ]
    replace_nodes(graph, nodes)
    graph.CopyFrom(extract_subgraph(graph, graph.input, graph.output))


def _find_split_convolution(node: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]) -> onnx.NodeProto | None:
    """Return the dense convolution whose SiLU activation `node` splits along the channels, if it does."""
    if node.op_type != "Split" or _read_attributes(node).get("axis") != 1:
        return None
    activation = producers[node.input[0]]
    operands = [producers.get(name, onnx.NodeProto()) for name in activation.input]
    if [activation.op_type, *(operand.op_type for operand in operands)] != ["Mul", "Conv", "Sigmoid"]:
        return None
    convolution, gate = operands
    is_silu = gate.input[0] == convolution.output[0]
    return convolution if is_silu and _read_attributes(convolution).get("group", 1) == 1 else None


def _read_attributes(node: onnx.NodeProto) -> dict[str, object]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def remove_batch_axis(graph: onnx.GraphProto, batch_size: int) -> None:
    """Rewrite the constant Reshape targets of a graph that was exported for `batch_size` images, for one image."""
    targets = _read_reshape_targets(graph)
    for node in graph.node:
        target = targets.get(node.output[0])
        if target and target[0] > 0:
            unbatched_target = np.array([target[0] // batch_size, *target[1:]], np.int64)
            node.input[1] = add_initializer(graph, f"{node.output[0]}/unbatched_shape", unbatched_target)


def make_spatial_axes_dynamic(graph: onnx.GraphProto, conv_shapes: Mapping[str, Sequence[int]]) -> bool:
    """Rewrite the constant Reshape targets of attention blocks, which are all that fixes a static export's size.

    `conv_shapes` holds the output shape of each convolution at the exported size. Returns False, and leaves `graph`
    unusable, if a target's spatial axes cannot be told from its channel axes.
    """
    targets = _read_reshape_targets(graph)
    if all(target[0] == 1 for target in targets.values()):  # The first axis is always the batch, which 0 copies.
        targets = {name: [0, *target[1:]] for name, target in targets.items()}
    feature_maps = {name: name for name in conv_shapes}  # for each tensor, a convolution output that it derives from
    nodes = []
    for node in graph.node:
        feature_map = next((feature_maps[name] for name in node.input if name in feature_maps), None)
        if feature_map:
            feature_maps |= {name: feature_map for name in node.output if name not in conv_shapes}
        if feature_map and node.output[0] in targets:
            node.input[1] = f"{node.output[0]}/dynamic_shape"
            shape_nodes = _create_shape_nodes(
                targets[node.output[0]], feature_map, conv_shapes[feature_map], node.input[1]
            )
            if not shape_nodes:
                return False
            nodes += shape_nodes
        nodes.append(node)
    replace_nodes(graph, nodes)
    return True


def _read_reshape_targets(graph: onnx.GraphProto) -> dict[str, list[int]]:
    """Return the constant target shapes of the Reshape nodes, by output name."""
    constants = read_constants(graph)
    return {
        node.output[0]: numpy_helper.to_array(constants[node.input[1]]).tolist()
        for node in graph.node
        if node.op_type == "Reshape" and node.input[1] in constants
    }


def _create_shape_nodes(
    target: list[int], feature_map: str, feature_shape: Sequence[int], output_name: str
) -> list[onnx.NodeProto]:
    """Return nodes that compute the Reshape `target` at any size of `feature_map`, or none if that is ambiguous."""

    def create_constant(name: str, values: list[int]) -> onnx.NodeProto:
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, np.int64)))

    height, width = feature_shape[2:]
    axes = range(1, len(target))
    grid_axes = [axis for axis in axes if target[axis : axis + 2] == [height, width]]
    if len(grid_axes) == 1:
        part_names = [f"{output_name}/{part}" for part in ("leading", "grid", "trailing")]
        return [
            create_constant(part_names[0], target[: grid_axes[0]]),
            helper.make_node("Shape", [feature_map], [part_names[1]], start=2),
            create_constant(part_names[2], target[grid_axes[0] + 2 :]),
            helper.make_node("Concat", part_names, [output_name], axis=0),
        ]
    token_counts = (height * width, height * width / ATTENTION_AREA_COUNT)
    dynamic_target = [target[0], *(-1 if target[axis] in token_counts else target[axis] for axis in axes)]
    return [create_constant(output_name, dynamic_target)] if dynamic_target.count(-1) == 1 else []
