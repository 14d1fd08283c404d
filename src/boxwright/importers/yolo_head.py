"""Finding the parts of a YOLO head in an exported graph, by structure, because exporters name nodes differently."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from boxwright.importers.yolo_decoding import HeadLevel
from boxwright.onnx_graphs.graph_editing import find_ancestors, read_constants

# Ultralytics' defaults for prediction
DEFAULT_SCORE_THRESHOLD = 0.25
DEFAULT_IOU_THRESHOLD = 0.7


class UnrecognizedHeadError(Exception):
    """The graph does not have the head of YOLOv8 to YOLO26."""


class DecodedOutput(NamedTuple):
    """The source's own (B, 4 + C, N) boxes and scores, before any top-k or NMS."""

    name: str
    has_corners: bool  # Otherwise a box is its center and size.


def find_decoded_output(graph: onnx.GraphProto) -> DecodedOutput:
    producers = {name: node for node in graph.node for name in node.output}

    def has_inputs(node: onnx.NodeProto, *operators: str) -> bool:
        return tuple(producers[name].op_type for name in node.input if name in producers) == operators

    for node in reversed(graph.node):
        if node.op_type == "Concat" and has_inputs(node, "Mul", "Sigmoid"):
            grid_boxes = producers[producers[node.input[0]].input[0]]  # before the multiplication by the strides
            return DecodedOutput(node.output[0], has_corners=has_inputs(grid_boxes, "Sub", "Add"))
    raise UnrecognizedHeadError


def list_learned_convolutions(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the convolutions with a bias. The one without computes the mean of the box distribution."""
    return [node for node in graph.node if node.op_type == "Conv" and len(node.input) == 3]


def find_head_levels(
    graph: onnx.GraphProto, conv_shapes: Mapping[str, Sequence[int]], input_height: int, class_count: int
) -> list[HeadLevel]:
    """Return the head's levels, finest first. `conv_shapes` holds the learned convolutions' output shapes."""
    constants = read_constants(graph)
    convolutions = list_learned_convolutions(graph)
    hidden_names = find_ancestors(graph, [node.input[0] for node in convolutions])
    final_convolutions = defaultdict(list)
    for node in convolutions:
        if node.output[0] not in hidden_names:
            final_convolutions[round(input_height / conv_shapes[node.output[0]][2])].append(node)

    def rank_as_classifier(node: onnx.NodeProto) -> tuple[bool, float]:
        # If both have `class_count` channels, the classifier is the one whose bias encodes a low prior probability.
        mean_bias = float(numpy_helper.to_array(constants[node.input[2]]).mean())
        return conv_shapes[node.output[0]][1] == class_count, -mean_bias

    levels = []
    for stride, nodes in sorted(final_convolutions.items()):
        if len(nodes) != 2:
            raise UnrecognizedHeadError
        box_output, class_output = (node.output[0] for node in sorted(nodes, key=rank_as_classifier))
        if conv_shapes[class_output][1] != class_count or conv_shapes[box_output][1] % 4:
            raise UnrecognizedHeadError
        levels.append(HeadLevel(stride, box_output, class_output, conv_shapes[box_output][1]))
    return levels


def read_thresholds(graph: onnx.GraphProto) -> tuple[float, float]:
    """Return the score and IoU thresholds of the graph's NMS, or else Ultralytics' defaults for its head."""
    constants = read_constants(graph)

    def read_operand(operator: str, index: int, default: float) -> float:
        names = [name for node in graph.node if node.op_type == operator for name in node.input[index : index + 1]]
        values = [numpy_helper.to_array(constants[name]) for name in names if name in constants]
        return next((round(value.item(), 3) for value in values if value.size == 1 and 0 < value < 1), default)

    operators = {node.op_type for node in graph.node}
    if "NonMaxSuppression" in operators:
        score_threshold = read_operand("Greater", 1, DEFAULT_SCORE_THRESHOLD)
        return score_threshold, read_operand("NonMaxSuppression", 3, DEFAULT_IOU_THRESHOLD)
    # A one-to-one head, which ends in top-k, predicts no duplicates. An IoU threshold of 1 suppresses nothing.
    return DEFAULT_SCORE_THRESHOLD, 1.0 if "TopK" in operators else DEFAULT_IOU_THRESHOLD
