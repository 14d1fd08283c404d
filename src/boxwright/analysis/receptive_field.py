"""Tracking the receptive field of every tensor while a network runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

GLOBAL_OPERATORS = ("adaptive", "bmm", "attention", "group_norm", "grid_sampler")  # can mix all positions
REDUCTION_OPERATORS = ("aten.mean", "aten.amax", "aten.sum", "aten.linalg_vector_norm")


class ReceptiveFieldAxis(NamedTuple):
    """Along one axis, cell i depends on at most `size` input pixels, from `start + i * stride`."""

    start: float = 0
    size: float = 1
    stride: float = 1

    def compute_interval(self, cell_index: int) -> tuple[float, float]:
        if math.isinf(self.size):
            return -math.inf, math.inf
        start = self.start + cell_index * self.stride
        return start, start + self.size

    def apply_kernel(self, kernel_size: int, stride: int, padding: int, dilation: int = 1) -> ReceptiveFieldAxis:
        size = self.size + (kernel_size - 1) * dilation * self.stride
        return ReceptiveFieldAxis(self.start - padding * self.stride, size, self.stride * stride)

    def apply_resize(self, scale_factor: float, interpolates: bool) -> ReceptiveFieldAxis:
        """An output cell may lie anywhere in an input cell, and interpolation also reads that cell's neighbors."""
        stride = self.stride / scale_factor
        leading_growth = 1.5 * self.stride - stride / 2 if interpolates else self.stride - stride
        trailing_growth = (self.stride + stride) / 2 if interpolates else 0
        return ReceptiveFieldAxis(self.start - leading_growth, self.size + leading_growth + trailing_growth, stride)

    def compute_union(self, other: ReceptiveFieldAxis) -> ReceptiveFieldAxis:
        start = min(self.start, other.start)
        end = max(self.start + self.size, other.start + other.size)
        return ReceptiveFieldAxis(start, end - start, min(self.stride, other.stride))

    def make_global(self) -> ReceptiveFieldAxis:
        return self._replace(size=math.inf)


type ReceptiveField = tuple[ReceptiveFieldAxis, ReceptiveFieldAxis]  # vertical, horizontal


class ReceptiveFieldTracker(TorchDispatchMode):
    """While active, records in `receptive_fields` the receptive field of every tensor derived from `image`."""

    def __init__(self, image: Tensor) -> None:
        super().__init__()
        self.receptive_fields: Any = WeakTensorKeyDictionary({image: (ReceptiveFieldAxis(), ReceptiveFieldAxis())})

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor) and leaf in self.receptive_fields]
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not (inputs and outputs):
            return result
        axes = self.receptive_fields[inputs[0]]
        for tensor in inputs[1:]:
            axes = tuple(map(ReceptiveFieldAxis.compute_union, axes, self.receptive_fields[tensor], strict=True))
        # The schema has the names of the arguments, and the defaults that the call omits.
        arguments = {argument.name: argument.default_value for argument in func._schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False))
        field = tuple(_apply_operator(axis, index, str(func), arguments, outputs[0]) for index, axis in enumerate(axes))
        self.receptive_fields.update(dict.fromkeys(outputs, field))
        return result


def _apply_operator(
    axis: ReceptiveFieldAxis, axis_index: int, operator: str, arguments: dict[str, Any], output: Tensor
) -> ReceptiveFieldAxis:
    def get_argument(name: str, default: int) -> int:
        value = arguments.get(name) or default
        return value if isinstance(value, int) else value[min(axis_index, len(value) - 1)]

    source = next(iter(arguments.values()))
    dimension = 2 + axis_index
    if any(name in operator for name in GLOBAL_OPERATORS):
        return axis.make_global()
    if "convolution" in operator or "pool2d" in operator:
        kernel_size = arguments["weight"].shape[dimension] if "weight" in arguments else get_argument("kernel_size", 1)
        stride = get_argument("stride", kernel_size)
        return axis.apply_kernel(kernel_size, stride, get_argument("padding", 0), get_argument("dilation", 1))
    if "upsample" in operator:
        return axis.apply_resize(output.shape[dimension] / source.shape[dimension], "nearest" not in operator)
    if "constant_pad" in operator:
        return axis.apply_kernel(1, 1, padding=[*arguments["pad"], 0, 0][2 - 2 * axis_index])
    if operator.startswith(REDUCTION_OPERATORS) and source.ndim == 4 and len(arguments.get("dim") or (2, 3)) > 1:
        return axis.make_global()
    return axis
