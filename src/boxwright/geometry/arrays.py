"""Conversion of lists, NumPy arrays and PyTorch tensors to arrays that are safe for box arithmetic."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_torch_array, to_device
from numpy.typing import NDArray

type Array = Any  # a NumPy array or a PyTorch tensor; as an argument, also a nested list
type Indices = NDArray[np.int64]


def get_namespace(array: Array) -> Any:
    """Return the array API namespace. NumPy 2 implements the standard, and its compatibility layer imports slowly."""
    return array_namespace(array) if is_torch_array(array) else np


def to_float_array(values: Array) -> Array:
    """Return `values` as float32 or float64, without a copy if they already are.

    Integer differences and products wrap around, and the area of a 256×256 box overflows float16. Types of up to
    16 bits become float32, which represents them exactly. Wider integers and lists become float64.
    """
    if not is_torch_array(values):
        values = np.asarray(values)
        return values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    if values.dtype.itemsize <= 2:
        return values.float()
    if values.is_floating_point():
        return values
    return values.float() if values.is_mps else values.double()  # MPS has no float64.


def to_float_arrays(first: Array, second: Array) -> tuple[Array, Array]:
    """Apply `to_float_array` to both. If only one is a tensor, the other takes its dtype and device."""
    first = to_float_array(first)
    second = to_float_array(second)
    if is_torch_array(first) == is_torch_array(second):
        return first, second
    if is_torch_array(first):
        return first, first.new_tensor(second.copy())
    return second.new_tensor(first.copy()), second


def to_box_array(boxes: Array) -> Array:
    """Apply `to_float_array`, and give an empty list the shape (0, 4)."""
    boxes = to_float_array(boxes)
    if isinstance(boxes, np.ndarray) and boxes.shape == (0,):
        return boxes.reshape(0, 4)
    return boxes


def to_box_arrays(first: Array, second: Array) -> tuple[Array, Array]:
    """Return two sets of boxes as floating-point arrays of the same library."""
    return to_float_arrays(to_box_array(first), to_box_array(second))


def to_numpy(values: Array) -> NDArray[Any]:
    """Return `values` as a NumPy array, detached from any autograd graph."""
    return np.asarray(to_device(values.detach(), "cpu") if is_torch_array(values) else values)


def expand_ranges(owners: Indices, starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Concatenate every `range(start, stop)`. Return each element's owner, and the elements."""
    lengths = stops - starts
    return owners.repeat(lengths), np.arange(lengths.sum()) + (stops - lengths.cumsum()).repeat(lengths)


def find_run_starts(values: NDArray[Any]) -> Indices:
    """Return the index of the first element of each run of equal values."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return np.flatnonzero(is_start)


def rank_within_groups(keys: Indices) -> Indices:
    """Return, for each element, the number of earlier elements with the same key."""
    order = np.argsort(keys, kind="stable")
    starts = find_run_starts(keys[order])
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - starts.repeat(np.diff(starts, append=len(keys)))
    return ranks
