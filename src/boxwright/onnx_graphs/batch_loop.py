"""Running a single-image subgraph on every image of a batch, with ONNX's Loop operator."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from boxwright.artifacts.tensor_names import IMAGE, LABELS
from boxwright.inference.backends.batching import has_batch_axis

BATCH_INDICES = "batch_indices"


def create_batch_loop(
    subgraphs: Sequence[onnx.GraphProto], inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
) -> onnx.GraphProto:
    """Return a graph that runs `subgraphs` in order on each image, and concatenates their `outputs` along axis 0.

    `inputs` declares the network outputs that the subgraphs may read. The additional output `batch_indices`
    holds the image index of each row of `labels`.
    """
    nodes = [node for subgraph in subgraphs for node in subgraph.node]
    initializers = [tensor for subgraph in subgraphs for tensor in subgraph.initializer]
    defined_names = {name for node in nodes for name in node.output} | {tensor.name for tensor in initializers}
    shared_names = {info.name for info in inputs if not has_batch_axis(len(info.type.tensor_type.shape.dim))}
    batched_names = sorted({name for node in nodes for name in node.input if name} - defined_names - shared_names)
    element_types = {info.name: info.type.tensor_type.elem_type for info in outputs if info.name in defined_names}
    element_types[BATCH_INDICES] = TensorProto.INT64

    # Names inside the loop must differ from those outside it.
    local_names = {name: f"loop/{name}" for name in (*batched_names, *element_types)}
    for node in nodes:
        node.input[:] = [local_names.get(name, name) for name in node.input]
        node.output[:] = [local_names.get(name, name) for name in node.output]

    body = helper.make_graph(
        nodes=[
            helper.make_node("Identity", ["loop/condition"], ["loop/next_condition"]),
            helper.make_node("Reshape", ["loop/iteration", "loop/one"], ["loop/index"]),
            *(helper.make_node("Gather", [name, "loop/index"], [local_names[name]]) for name in batched_names),
            *nodes,
            helper.make_node("Shape", [local_names[LABELS]], ["loop/detection_count"]),
            helper.make_node("Expand", ["loop/index", "loop/detection_count"], [local_names[BATCH_INDICES]]),
            *(
                helper.make_node("SequenceInsert", [f"loop/{name}/list", local_names[name]], [f"loop/{name}/next_list"])
                for name in element_types
            ),
        ],
        name="image",
        inputs=[
            helper.make_tensor_value_info("loop/iteration", TensorProto.INT64, []),
            helper.make_tensor_value_info("loop/condition", TensorProto.BOOL, []),
            *_declare_lists(element_types, "list"),
        ],
        outputs=[
            helper.make_tensor_value_info("loop/next_condition", TensorProto.BOOL, []),
            *_declare_lists(element_types, "next_list"),
        ],
        initializer=[*initializers, numpy_helper.from_array(np.array([1]), "loop/one")],
    )
    empty_lists = [f"loop/{name}/empty_list" for name in element_types]
    final_lists = [f"loop/{name}/final_list" for name in element_types]
    return helper.make_graph(
        nodes=[
            helper.make_node("Shape", [IMAGE], ["loop/batch_shape"], end=1),
            helper.make_node("Squeeze", ["loop/batch_shape"], ["loop/batch_size"]),
            *(
                helper.make_node("SequenceEmpty", [], [empty_list], dtype=element_type)
                for empty_list, element_type in zip(empty_lists, element_types.values(), strict=True)
            ),
            helper.make_node("Loop", ["loop/batch_size", "loop/true", *empty_lists], final_lists, body=body),
            *(
                helper.make_node("ConcatFromSequence", [final_list], [name], axis=0)
                for final_list, name in zip(final_lists, element_types, strict=True)
            ),
        ],
        name="batch_loop",
        inputs=[],
        outputs=[helper.make_tensor_value_info(BATCH_INDICES, TensorProto.INT64, [None])],
        initializer=[numpy_helper.from_array(np.array(True), "loop/true")],
    )


def _declare_lists(element_types: dict[str, int], suffix: str) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_sequence_value_info(f"loop/{name}/{suffix}", element_type, None)
        for name, element_type in element_types.items()
    ]
