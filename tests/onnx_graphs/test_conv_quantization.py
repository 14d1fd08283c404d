"""Quantization and split removal on a block like YOLO's C2f, against ONNX Runtime's float32 result."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from boxwright.importers.yolo_rewriting import replace_splits_by_convolutions
from boxwright.onnx_graphs.conv_quantization import quantize_convolutions
from boxwright.onnx_graphs.graph_editing import create_model, create_probe_session, describe_graph
from support.yolo_exports import GraphBuilder

INPUTS = {"input": np.random.default_rng(0).normal(size=(1, 4, 12, 12)).astype(np.float32)}


@pytest.fixture
def model():
    builder = GraphBuilder(np.float32)
    linear = builder.add_convolution("input", 4, 8, bias=0.3)
    activation = builder.add_node("Mul", linear, builder.add_node("Sigmoid", linear))
    first, second = builder.add_node("Split", activation, [3, 5], output_count=2, axis=1)
    concatenation = builder.add_node("Concat", first, second, builder.add_convolution(second, 5, 5), axis=1)
    output = builder.add_convolution(builder.add_convolution(concatenation, 13, 6), 6, 2)
    inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, 4, None, None])]
    outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, [1, 2, None, None])]
    return create_model(helper.make_graph(builder.nodes, "block", inputs, outputs, builder.initializers))


def run_model(model):
    onnx.checker.check_model(model)
    output_name = model.graph.output[0].name
    return create_probe_session(model, [output_name])(INPUTS)[output_name]


def count_nodes(model, operator):
    return sum(node.op_type == operator for node in model.graph.node)


def test_replace_splits_keeps_the_output(model):
    expected = run_model(model)
    replace_splits_by_convolutions(model.graph)
    assert count_nodes(model, "Split") == 0
    np.testing.assert_allclose(run_model(model), expected, atol=1e-5)


def test_quantization_shares_inputs_and_precedes_concatenation(model):
    expected = run_model(model)
    replace_splits_by_convolutions(model.graph)
    quantize_convolutions(model, describe_graph("block", model.graph), [INPUTS])
    assert count_nodes(model, "QuantizeLinear") == 5  # the input, `second`, and the three concatenated parts
    assert count_nodes(model, "Concat") == 1
    assert 0 < np.abs(run_model(model) - expected).mean() < 0.03 * expected.std()
