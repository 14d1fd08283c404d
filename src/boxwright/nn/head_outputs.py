"""Operations on the outputs of a head: a NamedTuple whose fields are tensors or tuples of tensors."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def map_outputs[Outputs](function: Callable[[Tensor], Tensor], outputs: Outputs) -> Outputs:
    """Return `outputs` with `function` applied to each tensor, in the order of `flatten_outputs`."""
    node: Any = outputs
    if isinstance(node, Tensor):
        return function(node)  # type: ignore[return-value]
    children = [map_outputs(function, child) for child in node]
    return getattr(node, "_make", type(node))(children)


def flatten_outputs(outputs: Tensor | Iterable[Any]) -> list[Tensor]:
    """Return the tensors in field order, which is the order of an ONNX graph's outputs."""
    if isinstance(outputs, Tensor):
        return [outputs]
    return [tensor for child in outputs for tensor in flatten_outputs(child)]


def unflatten_outputs[Outputs](tensors: Iterable[Tensor], template: Outputs) -> Outputs:
    """Invert `flatten_outputs`: arrange `tensors` in the structure of `template`."""
    iterator = iter(tensors)
    return map_outputs(lambda _: next(iterator), template)
