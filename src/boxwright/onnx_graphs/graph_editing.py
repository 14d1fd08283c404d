"""Reading, running and cutting ONNX graphs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from boxwright.artifacts.card import GraphSpec
from boxwright.inference.backends.base import Session
from boxwright.inference.backends.selection import Backend, create_session

OPSET = 20
IR_VERSION = 9


def create_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    """Wrap a graph whose operators are those of `OPSET`."""
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def read_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers, the outputs of Constant nodes, and aliases of either, by tensor name."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:  # PyTorch stores equal weights once.
            constants[node.output[0]] = constants[node.input[0]]
    return constants


def add_initializer(graph: onnx.GraphProto, name: str, value: NDArray[Any]) -> str:
    """Add a constant to `graph`, and return `name`."""
    graph.initializer.append(numpy_helper.from_array(value, name))
    return name


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """Replace the nodes of `graph` by `nodes`, which may include its current ones."""
    replacement = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(replacement.node)


def _list_node_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the names that a node reads, including those that the branches of an If capture."""
    names = list(node.input)
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            names += _list_node_inputs(inner_node)
    return names


def find_ancestors(graph: onnx.GraphProto, names: Iterable[str], boundary: Collection[str] = ()) -> set[str]:
    """Return `names` and every tensor that they are computed from. The search does not go beyond `boundary`."""
    ancestors = set(names)
    for node in reversed(graph.node):
        if any(name in ancestors and name not in boundary for name in node.output):
            ancestors.update(_list_node_inputs(node))
    return ancestors - {""}


def declare_tensor(name: str, example: NDArray[Any], dynamic_axes: Collection[int] = ()) -> onnx.ValueInfoProto:
    """Return the declaration of a graph input or output with the type and shape of `example`."""
    shape = [None if axis in dynamic_axes else length for axis, length in enumerate(example.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), shape)


def extract_subgraph(
    graph: onnx.GraphProto, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
) -> onnx.GraphProto:
    """Return the part of `graph` that computes `outputs` from `inputs`."""
    input_names = {info.name for info in inputs}
    computed_names = find_ancestors(graph, [info.name for info in outputs], input_names) - input_names
    nodes = [node for node in graph.node if not computed_names.isdisjoint(node.output)]
    initializers = [tensor for tensor in graph.initializer if tensor.name in computed_names]
    return helper.make_graph(nodes, graph.name, inputs, outputs, initializers)


def rename_tensors(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    """Rename tensors in place."""
    for info in (*graph.input, *graph.output):
        info.name = new_names.get(info.name, info.name)
    for node in graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename_tensors(attribute.g, new_names)


def create_probe_session(model: onnx.ModelProto, names: Sequence[str]) -> Session:
    """Return a float32 ONNX Runtime session that computes the tensors `names`, which need not be outputs."""
    outputs = [helper.make_empty_tensor_value_info(name) for name in names]
    graph = extract_subgraph(model.graph, model.graph.input, outputs)
    probe_model = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    spec = GraphSpec("source", tuple(info.name for info in graph.input), tuple(names))
    return create_session(spec, probe_model.SerializeToString(), Backend("onnxruntime", "float32"))


def describe_graph(name: str, graph: onnx.GraphProto, *, is_transformer: bool = False) -> GraphSpec:
    """Return the card's entry for `graph`."""
    input_names = tuple(info.name for info in graph.input)
    return GraphSpec(name, input_names, tuple(info.name for info in graph.output), transformer=is_transformer)
