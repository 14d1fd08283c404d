"""Padding, NMS and box voting in standard ONNX operators, for the two ends of a standalone graph."""

from collections.abc import Sequence

import onnx
from onnx import parser

from boxwright.images.transforms import PADDING_VALUE
from boxwright.inference.postprocessing import MAX_DETECTIONS, MIN_VOTER_SCORE

PADDED_IMAGE = "padded_image"

PADDING_TEMPLATE = """
padding (uint8[1, H, W, 3] image) => (uint8[1, ?, ?, 3] padded_image)
<int64[4] divisors = {{1, {size_divisor}, {size_divisor}, 1}}, int64[4] min_shape = {{1, {min_size}, {min_size}, 3}},
 int64[4] start_pads = {{0, 0, 0, 0}}, uint8 padding_value = {{{padding_value}}}>
{{
    shape = Shape(image)
    enlarged_shape = Max(shape, min_shape)
    remainders = Mod(enlarged_shape, divisors)
    complements = Sub(divisors, remainders)
    increments = Mod(complements, divisors)
    padded_shape = Add(enlarged_shape, increments)
    end_pads = Sub(padded_shape, shape)
    pads = Concat<axis = 0>(start_pads, end_pads)
    padded_image = Pad(image, pads, padding_value)
}}
"""

# NonMaxSuppression returns rows of (batch, class, box). With a box per class, the classes form its batch axis; with one
# shared box, its class axis. The other of the two columns is always 0, so their sum is the label.
NMS_TEMPLATE = """
nms (uint8[1, H, W, 3] image, float[] candidate_boxes, float[N, C] candidate_scores)
    => (float[K, 4] boxes, float[K] scores, int64[K] labels)
<int64[4] xyxy_axes = {{2, 1, 2, 1}}, int64[3] box_set_shape = {{0, -1, 4}}, int64[1] inferred_size = {{-1}},
 int64[1] axis_1 = {{1}}, int64[1] axis_2 = {{2}}, float[1] zero = {{0}},
 int64[2] first_columns = {{0, 1}}, int64[2] last_columns = {{2, 3}}, int64[2] batch_and_box_columns = {{0, 2}},
 int64[1] max_detections = {{{max_detections}}}, float[1] iou_threshold = {{{iou_threshold:.9f}}},
 float[{class_count}] score_thresholds = {{{score_thresholds}}}>
{{
    image_shape = Shape(image)
    integer_limits = Gather(image_shape, xyxy_axes)
    limits = Cast<to = 1>(integer_limits)
    box_sets = Reshape(candidate_boxes, box_set_shape)
    nonnegative_boxes = Relu(box_sets)
    clipped_boxes = Min(nonnegative_boxes, limits)
    top_left = Gather<axis = 2>(clipped_boxes, first_columns)
    bottom_right = Gather<axis = 2>(clipped_boxes, last_columns)
    box_sizes = Sub(bottom_right, top_left)
    min_sizes = ReduceMin<keepdims = 0>(box_sizes, axis_2)
    has_area = Sign(min_sizes)
    is_above_threshold = GreaterOrEqual(candidate_scores, score_thresholds)
    thresholded_scores = Where(is_above_threshold, candidate_scores, zero)
    valid_scores = Mul(thresholded_scores, has_area)
    scores_by_class = Transpose(valid_scores)
    batched_boxes = Transpose<perm = [1, 0, 2]>(clipped_boxes)
    batch_count = Shape<end = 1>(batched_boxes)
    candidate_count = Shape<end = 1>(clipped_boxes)
    batched_shape = Concat<axis = 0>(batch_count, inferred_size, candidate_count)
    batched_scores = Reshape(scores_by_class, batched_shape)
    keep_indices = NonMaxSuppression(batched_boxes, batched_scores, max_detections, iou_threshold, zero)
    unsorted_scores = GatherND(batched_scores, keep_indices)
    detection_count = Shape(unsorted_scores)
    scores, order = TopK(unsorted_scores, detection_count)
    sorted_indices = Gather(keep_indices, order)
    batch_and_class = Gather<axis = 1>(sorted_indices, first_columns)
    labels = ReduceSum<keepdims = 0>(batch_and_class, axis_1)
    box_indices = Gather<axis = 1>(sorted_indices, batch_and_box_columns)
    boxes = GatherND(batched_boxes, box_indices)
}}
"""

# The outputs are the candidates of a second NMS. Each has an extra row of zeros, because NMS needs a candidate.
VOTING_TEMPLATE = """
voting (uint8[1, H, W, 3] image, float[N, C, 4] candidate_boxes, float[N, C] candidate_scores,
        float[K, 4] boxes, float[K] scores, int64[K] labels) => (float[?, 4] voted_boxes, float[?, C] voted_scores)
<int64[4] xyxy_axes = {{2, 1, 2, 1}}, int64[1] axis_0 = {{0}}, int64[1] axis_1 = {{1}}, int64[1] axis_2 = {{2}},
 int64[2] first_columns = {{0, 1}}, int64[2] last_columns = {{2, 3}}, int64[4] row_pads = {{0, 0, 1, 0}},
 float zero = {{0}}, float own_weight = {{0.000000001}}, float min_iou = {{{min_iou:.9f}}},
 float min_score = {{{min_score:.9f}}}, int64[{class_count}] class_indices = {{{class_indices}}}>
{{
    image_shape = Shape(image)
    integer_limits = Gather(image_shape, xyxy_axes)
    limits = Cast<to = 1>(integer_limits)
    class_boxes = Gather<axis = 1>(candidate_boxes, labels)
    nonnegative_boxes = Relu(class_boxes)
    voters = Min(nonnegative_boxes, limits)
    voter_scores = Gather<axis = 1>(candidate_scores, labels)
    voter_starts = Gather<axis = 2>(voters, first_columns)
    voter_ends = Gather<axis = 2>(voters, last_columns)
    starts = Gather<axis = 1>(boxes, first_columns)
    ends = Gather<axis = 1>(boxes, last_columns)
    voter_sizes = Sub(voter_ends, voter_starts)
    voter_areas = ReduceProd<keepdims = 0>(voter_sizes, axis_2)
    sizes = Sub(ends, starts)
    areas = ReduceProd<keepdims = 0>(sizes, axis_1)
    common_starts = Max(voter_starts, starts)
    common_ends = Min(voter_ends, ends)
    signed_sizes = Sub(common_ends, common_starts)
    common_sizes = Relu(signed_sizes)
    intersections = ReduceProd<keepdims = 0>(common_sizes, axis_2)
    area_sums = Add(voter_areas, areas)
    unions = Sub(area_sums, intersections)
    ious = Div(intersections, unions)
    is_overlapping = Greater(ious, min_iou)
    has_min_score = GreaterOrEqual(voter_scores, min_score)
    is_voter = And(is_overlapping, has_min_score)
    flat_weights = Where(is_voter, voter_scores, zero)
    weights = Unsqueeze(flat_weights, axis_2)
    votes = Mul(weights, voters)
    vote_sums = ReduceSum<keepdims = 0>(votes, axis_0)
    weight_sums = ReduceSum<keepdims = 0>(weights, axis_0)
    own_votes = Mul(boxes, own_weight)
    numerators = Add(vote_sums, own_votes)
    denominators = Add(weight_sums, own_weight)
    mean_boxes = Div(numerators, denominators)
    voted_boxes = Pad(mean_boxes, row_pads)
    label_column = Unsqueeze(labels, axis_1)
    score_column = Unsqueeze(scores, axis_1)
    is_own_class = Equal(label_column, class_indices)
    class_scores = Where(is_own_class, score_column, zero)
    voted_scores = Pad(class_scores, row_pads)
}}
"""


def create_padding_graph(size_divisor: int, min_size: int) -> onnx.GraphProto:
    """Return a graph that pads the right and bottom of an image to a multiple of `size_divisor` >= `min_size`."""
    text = PADDING_TEMPLATE.format(size_divisor=size_divisor, min_size=min_size, padding_value=PADDING_VALUE)
    return parser.parse_graph(text)


def create_nms_graph(score_thresholds: Sequence[float], iou_threshold: float) -> onnx.GraphProto:
    """Return a graph that clips candidates to the image, applies per-class thresholds and NMS, and sorts by score.

    It takes (N, 4) or (N, C, 4) boxes and (N, C) scores.
    """
    text = NMS_TEMPLATE.format(
        max_detections=MAX_DETECTIONS,
        iou_threshold=iou_threshold,
        class_count=len(score_thresholds),
        score_thresholds=", ".join(f"{threshold:.9f}" for threshold in score_thresholds),
    )
    return parser.parse_graph(text)


def create_voting_graph(min_iou: float, class_count: int) -> onnx.GraphProto:
    """Return the graph of `vote_on_boxes`, for the outputs of NMS and for (N, C, 4) candidates."""
    class_indices = ", ".join(map(str, range(class_count)))
    return parser.parse_graph(
        VOTING_TEMPLATE.format(
            min_iou=min_iou, min_score=MIN_VOTER_SCORE, class_count=class_count, class_indices=class_indices
        )
    )
