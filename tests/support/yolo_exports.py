"""Small ONNX files with the structure and the metadata of Ultralytics' exports, and random weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

STRIDES = (8, 16)
FEATURE_COUNT = 10


class GraphBuilder:
    def __init__(self, dtype):
        self.dtype = dtype
        self.nodes = []
        self.initializers = []
        self.generator = np.random.default_rng(0)

    def add_node(self, operator, *operands, output_count=1, **attributes):
        """Operands are tensor names, or values, which become initializers."""
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        outputs = [f"{operator}_{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0] if output_count == 1 else outputs

    def add_constant(self, value):
        array = np.asarray(value)
        array = array.astype(self.dtype if array.dtype.kind == "f" else np.int64)
        self.initializers.append(numpy_helper.from_array(array, f"constant_{len(self.initializers)}"))
        return self.initializers[-1].name

    def add_convolution(self, source, in_channels, out_channels, stride=1, bias=0.0):
        weight = self.generator.normal(0, 1 / (stride * in_channels**0.5), (out_channels, in_channels, stride, stride))
        return self.add_node("Conv", source, weight, np.full(out_channels, bias), strides=[stride, stride])

    def add_attention(self, features, batch_size, height, width):
        tokens = self.add_node("Reshape", features, [batch_size, FEATURE_COUNT, height * width])
        similarities = self.add_node("MatMul", self.add_node("Transpose", tokens, perm=[0, 2, 1]), tokens)
        attended = self.add_node("MatMul", tokens, self.add_node("Softmax", similarities, axis=1))
        grid = self.add_node("Reshape", attended, [batch_size, FEATURE_COUNT, height, width])
        return self.add_node("Add", features, grid)


def write_yolo_export(
    path,
    *,
    selection=None,
    bin_count=16,
    class_count=3,
    size=(64, 64),
    batch_size=1,
    channel_count=3,
    dtype=np.float32,
    **metadata,
):
    """`selection` is None, "nms" or "top-k". `size` is (height, width). A `metadata` value of None omits its key."""
    builder = GraphBuilder(dtype)
    add_node = builder.add_node
    fine_features = add_node("Relu", builder.add_convolution("images", channel_count, FEATURE_COUNT, STRIDES[0]))
    coarse_features = builder.add_convolution(fine_features, FEATURE_COUNT, FEATURE_COUNT, 2)
    coarse_features = builder.add_attention(coarse_features, batch_size, size[0] // STRIDES[1], size[1] // STRIDES[1])

    def add_branch(output_count, bias):
        maps = [
            builder.add_convolution(features, FEATURE_COUNT, output_count, bias=bias)
            for features in (fine_features, coarse_features)
        ]
        return add_node("Concat", *[add_node("Reshape", name, [batch_size, output_count, -1]) for name in maps], axis=2)

    distances = add_branch(4 * bin_count, 2.0)
    if bin_count > 1:
        bins = add_node("Transpose", add_node("Reshape", distances, [batch_size, 4, bin_count, -1]), perm=[0, 2, 1, 3])
        bin_values = np.arange(bin_count, dtype=float).reshape(1, -1, 1, 1)
        means = add_node("Conv", add_node("Softmax", bins, axis=1), bin_values)
        distances = add_node("Reshape", means, [batch_size, 4, -1])
    grids = [np.indices((size[0] // stride, size[1] // stride))[::-1].reshape(2, -1) + 0.5 for stride in STRIDES]
    centers = np.concatenate(grids, 1)[None]
    strides = np.repeat(STRIDES, [grid.shape[1] for grid in grids]).astype(float)
    left_top, right_bottom = add_node("Split", distances, [2, 2], axis=1, output_count=2)
    pairs = [add_node("Sub", centers, left_top), add_node("Add", centers, right_bottom)]
    if not selection:
        pairs = [add_node("Div", add_node("Add", *pairs), 2.0), add_node("Sub", *pairs[::-1])]
    boxes = add_node("Mul", add_node("Concat", *pairs, axis=1), strides)
    output = add_node("Concat", boxes, add_node("Sigmoid", add_branch(class_count, -1.0)), axis=1)
    if selection:
        boxes, scores = add_node("Split", output, [4, class_count], axis=1, output_count=2)
        if selection == "nms":
            scores = add_node("Where", add_node("Greater", scores, 0.4), scores, 0.0)
            output = add_node("NonMaxSuppression", add_node("Transpose", boxes, perm=[0, 2, 1]), scores, [300], [0.45])
        else:
            output, _ = add_node("TopK", scores, [10], output_count=2)

    input_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    image = helper.make_tensor_value_info("images", input_type, [batch_size, channel_count, *size])
    outputs = [helper.make_empty_tensor_value_info(output)]
    graph = helper.make_graph(builder.nodes, "yolo", [image], outputs, builder.initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    names = {index: f"class {index}" for index in range(class_count)}
    defaults = {"task": "detect", "license": "AGPL-3.0", "stride": STRIDES[1], "imgsz": list(size), "names": names}
    helper.set_model_props(
        model, {key: str(value) for key, value in (defaults | metadata).items() if value is not None}
    )
    onnx.save(model, path)
    return path
