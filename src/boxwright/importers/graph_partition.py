"""Splitting a traced detector into graphs that can each run in their own precision."""

import onnx

from boxwright.artifacts.card import GraphSpec
from boxwright.artifacts.tensor_names import IMAGE
from boxwright.inference.backends.base import Tensors
from boxwright.onnx_graphs.graph_editing import (
    create_probe_session,
    declare_tensor,
    describe_graph,
    extract_subgraph,
    find_ancestors,
)

MIN_CONVOLUTION_COUNT = 8  # A vision transformer's patch embedding is not worth a graph of its own.


def partition_detector(model: onnx.ModelProto, example_inputs: Tensors) -> dict[GraphSpec, onnx.GraphProto]:
    """Return the graphs in execution order.

    "convolutions" is the convolutional backbone, if there is one; it can be quantized statically. "transformer" ends
    at the last normalization layer. "decode" has the prediction heads, whose boxes need float32.
    """
    graph = model.graph
    variable_names = _find_dependents(graph, {IMAGE})
    attention_names = _find_dependents(graph, _list_outputs(graph, "Softmax"))
    convolution_names = _list_outputs(graph, "Conv") - attention_names
    stage_ends = {"convolutions": convolution_names} if len(convolution_names) >= MIN_CONVOLUTION_COUNT else {}
    stage_ends["transformer"] = _list_outputs(graph, "LayerNormalization")

    # Going backward, each stage outputs those of its tensors that the later stages read.
    stage_tensors = {name: find_ancestors(graph, ends) & variable_names for name, ends in stage_ends.items()}
    required_names = {info.name for info in graph.output}
    boundaries = {}
    for name, tensors in reversed(stage_tensors.items()):
        boundaries[name] = sorted(find_ancestors(graph, required_names, tensors) & tensors - {IMAGE})
        required_names = required_names | set(boundaries[name])
    boundary_names = sorted({name for names in boundaries.values() for name in names})
    examples = create_probe_session(model, boundary_names)(example_inputs)
    is_dynamic = not graph.input[0].type.tensor_type.shape.dim[1].dim_value

    def declare(name: str) -> onnx.ValueInfoProto:
        example = examples[name]
        # Feature maps and token sequences vary with the image size; their batch and channel axes do not.
        dynamic_axes = {4: (2, 3), 3: (1,)}.get(example.ndim, range(example.ndim))
        return declare_tensor(name, example, dynamic_axes if is_dynamic else ())

    available = {IMAGE: graph.input[0]}
    stage_outputs = {name: list(map(declare, boundaries[name])) for name in stage_ends} | {"decode": list(graph.output)}
    graphs = {}
    for name, declarations in stage_outputs.items():
        outputs = [info for info in declarations if info.name not in available]
        read_names = find_ancestors(graph, [info.name for info in outputs], available)
        subgraph = extract_subgraph(graph, [info for info in available.values() if info.name in read_names], outputs)
        graphs[describe_graph(name, subgraph, is_transformer=name == "transformer")] = subgraph
        available |= {info.name: info for info in outputs}
    return graphs


def _list_outputs(graph: onnx.GraphProto, operator: str) -> set[str]:
    return {node.output[0] for node in graph.node if node.op_type == operator}


def _find_dependents(graph: onnx.GraphProto, names: set[str]) -> set[str]:
    """Return `names` and the tensors that depend on their values, not only on their shapes."""
    dependents = set(names)
    for node in graph.node:
        if node.op_type != "Shape" and not dependents.isdisjoint(node.input):
            dependents.update(node.output)
    return dependents
