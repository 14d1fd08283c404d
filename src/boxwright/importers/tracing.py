"""Tracing another library's PyTorch detector to ONNX."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from boxwright.artifacts.card import GraphSpec
from boxwright.artifacts.tensor_names import CANDIDATE_BOXES, CANDIDATE_SCORES, IMAGE
from boxwright.images.decoding import Pixels
from boxwright.models.onnx_export import ExportSubgraph, trace_subgraph

STDOUT_DESCRIPTOR = 1


class _TracingMode(TorchFunctionMode):
    """Replaces two calls that the tracer would reject or record wrongly."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Deformable attention builds a tensor from its levels' sizes, which would become a constant.
        if function is torch.as_tensor and _is_table_of_tensors(args[0]):
            return torch.stack([torch.stack(list(row)) for row in args[0]])
        result = function(*args, **kwargs)
        # The exporter lacks antialiased interpolation. It resizes position embeddings, so its result is a constant.
        if function is functional.interpolate and kwargs.get("antialias"):
            return torch.from_numpy(result.numpy())
        return result


def _is_table_of_tensors(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(row, tuple) and all(isinstance(item, Tensor) for item in row) for row in value
    )


class _TracedModule(nn.Module):
    """Applies `_TracingMode` to the forward pass alone, and not to the exporter's own code."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        with _TracingMode():
            return self.module(image)


@contextmanager
def _discard_standard_output() -> Iterator[None]:
    """Redirect the file descriptor, to which the exporter's C++ code prints the whole graph when it fails."""
    saved_descriptor = os.dup(STDOUT_DESCRIPTOR)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), STDOUT_DESCRIPTOR)
        yield
    finally:
        os.dup2(saved_descriptor, STDOUT_DESCRIPTOR)
        os.close(saved_descriptor)


def trace_detector(module: nn.Module, example: Pixels, *, fixed_size: bool) -> onnx.ModelProto:
    """Trace a module from a uint8 (1, H, W, 3) image to candidate boxes and scores."""
    graph = GraphSpec("detector", (IMAGE,), (CANDIDATE_BOXES, CANDIDATE_SCORES))
    with _discard_standard_output():
        subgraph = ExportSubgraph(graph, _TracedModule(module))
        content = trace_subgraph(subgraph, [torch.from_numpy(example)], fixed_size=fixed_size)
    return onnx.load_from_string(content)
