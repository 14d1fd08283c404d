"""The declared shapes of a graph's inputs and outputs."""

import onnx
from onnx import helper


def strip_axis_names(value_info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    """Return a copy of `value_info` in which the dynamic axes are unnamed.

    ONNX Runtime shares one buffer between tensors whose axes have equal names, and PyTorch's exporter gives one name
    to axes of different lengths, such as those of a feature pyramid's levels.
    """
    tensor_type = value_info.type.tensor_type
    shape = [axis.dim_value or None for axis in tensor_type.shape.dim]
    return helper.make_tensor_value_info(value_info.name, tensor_type.elem_type, shape)
