"""The graph that turns the raw maps of a YOLO head into candidate boxes and scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx
from onnx import parser

# Cells whose classes all score below this are not decoded. It is below the score threshold of evaluation.
MIN_DECODED_SCORE = 0.001
# A level also keeps the cells within this distance of its highest logit, so that no tensor is empty.
LOGIT_MARGIN = 0.5

GRAPH_TEMPLATE = """
decode ({inputs}) => (float[?, 4] candidate_boxes, float[?, {class_count}] candidate_scores)
<float min_logit = {{{min_logit:.6f}}}, float margin = {{{margin}}}, float half = {{0.5}}, int64[1] axis_0 = {{0}},
 int64[2] class_map_shape = {{{class_count}, -1}}, int64[2] box_map_shape = {{{box_channel_count}, -1}},
 int64[3] bin_shape = {{4, {bin_count}, -1}}, float[{bin_count}] bin_values = {{{bin_values}}},
 float[4, 1] directions = {{-1, -1, 1, 1}}, int64 first = {{0}}>
{{
    {levels}
    corners = Concat<axis = 1>({corners})
    candidate_boxes = Transpose(corners)
    logits = Concat<axis = 1>({logits})
    scores = Sigmoid(logits)
    candidate_scores = Transpose(scores)
}}
"""

LEVEL_TEMPLATE = """
    class_map{level} = Reshape(class_logits{level}, class_map_shape)
    cell_logits{level} = ReduceMax<keepdims = 0>(class_map{level}, axis_0)
    max_logit{level} = ReduceMax<keepdims = 0>(cell_logits{level})
    margin_logit{level} = Sub(max_logit{level}, margin)
    cutoff{level} = Min(margin_logit{level}, min_logit)
    is_selected{level} = GreaterOrEqual(cell_logits{level}, cutoff{level})
    cell_row{level} = NonZero(is_selected{level})
    cells{level} = Gather(cell_row{level}, first)
    logits{level} = Gather<axis = 1>(class_map{level}, cells{level})

    box_map{level} = Reshape(box_outputs{level}, box_map_shape)
    box_values{level} = Gather<axis = 1>(box_map{level}, cells{level})
    {distances}
    offsets{level} = Mul(distances{level}, directions)

    width{level} = Shape<start = 3>(class_logits{level})
    rows{level} = Div(cell_row{level}, width{level})
    columns{level} = Mod(cell_row{level}, width{level})
    indices{level} = Concat<axis = 0>(columns{level}, rows{level}, columns{level}, rows{level})
    origins{level} = Cast<to = 1>(indices{level})
    centers{level} = Add(origins{level}, half)
    grid_corners{level} = Add(centers{level}, offsets{level})
    stride{level} = Constant<value = float {{{stride}}}>()
    corners{level} = Mul(grid_corners{level}, stride{level})
"""

DIRECT_DISTANCES_TEMPLATE = "distances{level} = Identity(box_values{level})"
# Each distance is the mean of a distribution over bins (distribution focal loss; Li et al., 2020).
BINNED_DISTANCES_TEMPLATE = """
    bin_logits{level} = Reshape(box_values{level}, bin_shape)
    bin_probabilities{level} = Softmax<axis = 1>(bin_logits{level})
    distances{level} = MatMul(bin_values, bin_probabilities{level})
"""


class HeadLevel(NamedTuple):
    """The last convolutions of a head at one stride, by the names of their outputs in the source graph."""

    stride: int
    box_output: str  # (1, 4 × bins, H, W): distances to the left, top, right and bottom, in strides
    class_output: str  # (1, C, H, W) logits
    box_channel_count: int


def create_decode_graph(levels: Sequence[HeadLevel], class_count: int) -> onnx.GraphProto:
    """Return the graph, whose inputs are the box map and the class map of each level in turn."""
    box_channel_count = levels[0].box_channel_count
    bin_count = box_channel_count // 4
    distances_template = BINNED_DISTANCES_TEMPLATE if bin_count > 1 else DIRECT_DISTANCES_TEMPLATE
    indices = range(len(levels))
    text = GRAPH_TEMPLATE.format(
        inputs=", ".join(
            f"float[1, {box_channel_count}, ?, ?] box_outputs{index}, float[1, {class_count}, ?, ?] class_logits{index}"
            for index in indices
        ),
        class_count=class_count,
        box_channel_count=box_channel_count,
        bin_count=bin_count,
        bin_values=", ".join(map(str, range(bin_count))),
        min_logit=math.log(MIN_DECODED_SCORE / (1 - MIN_DECODED_SCORE)),
        margin=LOGIT_MARGIN,
        levels="".join(
            LEVEL_TEMPLATE.format(level=index, stride=level.stride, distances=distances_template.format(level=index))
            for index, level in enumerate(levels)
        ),
        corners=", ".join(f"corners{index}" for index in indices),
        logits=", ".join(f"logits{index}" for index in indices),
    )
    return parser.parse_graph(text)
