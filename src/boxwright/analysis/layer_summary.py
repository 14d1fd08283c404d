"""The output shape, receptive field and cost of each layer of a network."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from boxwright.analysis.receptive_field import ReceptiveField, ReceptiveFieldTracker
from boxwright.errors import BoxwrightError, format_parameter

POOLING_LAYERS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)


class LayerSummary(NamedTuple):
    name: str
    type_name: str
    output_shape: tuple[int, ...]  # without the batch axis
    receptive_field: ReceptiveField
    parameter_count: int
    parameter_bytes: int
    output_bytes: int
    flops: int  # A multiply-add counts as two.
    fully_connected_parameter_count: int | None  # for a convolution: of a fully connected layer on the same input

    @property
    def is_feature_map(self) -> bool:
        return len(self.output_shape) == 3

    def compute_receptive_box(self, row: int, column: int) -> tuple[float, float, float, float]:
        """Return a cell's receptive field as `xyxy` input pixels. It may extend into the padding, or be infinite."""
        vertical, horizontal = self.receptive_field
        top, bottom = vertical.compute_interval(row)
        left, right = horizontal.compute_interval(column)
        return left, top, right, bottom

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object. Pairs are (height, width); a receptive field of None is the whole input."""
        is_local = self.is_feature_map and all(math.isfinite(axis.size) for axis in self.receptive_field)
        return {
            "name": self.name,
            "kind": self.type_name,
            "output": list(self.output_shape),
            "parameters": self.parameter_count,
            "bytes": self.parameter_bytes,
            "output_bytes": self.output_bytes,
            "flops": self.flops,
            "dense_parameters": self.fully_connected_parameter_count,
            "receptive_field": [math.ceil(axis.size) for axis in self.receptive_field] if is_local else None,
            "stride": [round(axis.stride, 2) for axis in self.receptive_field] if self.is_feature_map else None,
        }


def _is_summarized(layer: nn.Module) -> bool:
    """Whether a layer is a pooling layer, or has parameters and owns all of them directly."""
    own_count = len(list(layer.parameters(recurse=False)))
    return isinstance(layer, POOLING_LAYERS) or 0 < own_count == len(list(layer.parameters()))


def summarize_layers(
    module: nn.Module, image: Tensor, run_forward: Callable[[Tensor], object] | None = None
) -> tuple[list[LayerSummary], int]:
    """Return a summary of each layer in execution order, and the FLOPs of the whole pass, attention included.

    `run_forward` defaults to calling `module`. On the `meta` device nothing is computed, so any input size is fast.
    """
    summaries: list[LayerSummary] = []
    flop_counter = FlopCounterMode(display=False)
    tracker = ReceptiveFieldTracker(image)
    start_flops: dict[str, int] = {}

    def record_start(name: str, *_: object) -> None:
        start_flops[name] = flop_counter.get_total_flops()

    def record_summary(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], result: object) -> None:
        output = tree_leaves(result)[0]
        if output not in tracker.receptive_fields:  # The layer operates on constants, such as position embeddings.
            return
        fully_connected_count = None
        if isinstance(layer, nn.Conv2d):
            bias_count = 0 if layer.bias is None else 1
            fully_connected_count = (inputs[0][0].numel() + bias_count) * layer.out_channels
        summaries.append(
            LayerSummary(
                name=name,
                type_name=type(layer).__name__,
                output_shape=tuple(output.shape[1:]),
                receptive_field=tracker.receptive_fields[output],
                parameter_count=sum(parameter.numel() for parameter in layer.parameters()),
                parameter_bytes=sum(parameter.nbytes for parameter in layer.parameters()),
                output_bytes=output.nbytes,
                flops=flop_counter.get_total_flops() - start_flops[name],
                fully_connected_parameter_count=fully_connected_count,
            )
        )

    with ExitStack() as hooks, torch.no_grad(), flop_counter, tracker:
        for name, layer in module.named_modules():
            if _is_summarized(layer):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_start, name)))
                hooks.enter_context(layer.register_forward_hook(partial(record_summary, name)))
        (run_forward or module)(image)
    return summaries, flop_counter.get_total_flops()


def select_cell(
    summaries: Sequence[LayerSummary], layer_name: str | None, cell: tuple[int, int] | None
) -> tuple[LayerSummary, tuple[int, int]]:
    """Validate a layer name and a (row, column). The defaults are the last map larger than 1×1, and its center."""
    feature_maps = {summary.name: summary for summary in summaries if summary.is_feature_map}
    if not layer_name:
        layers = list(feature_maps.values())
        layer = next((summary for summary in reversed(layers) if min(summary.output_shape) > 1), layers[-1])
    elif layer_name in feature_maps:
        layer = feature_maps[layer_name]
    else:
        raise BoxwrightError(
            f"{format_parameter('layer', layer_name)} is not a layer that outputs a feature map. "
            "Take a name from the layer table."
        )
    _, row_count, column_count = layer.output_shape
    row, column = cell or (row_count // 2, column_count // 2)
    if not (0 <= row < row_count and 0 <= column < column_count):
        raise BoxwrightError(
            f"{format_parameter('cell')} ({row}, {column}) is outside {layer.name}, "
            f"which has {row_count} rows and {column_count} columns."
        )
    return layer, (row, column)
