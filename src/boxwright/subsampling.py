"""Deterministic subsampling of sequences."""

from collections.abc import Sequence


def subsample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` items at a constant stride, starting with the first."""
    stride = max(len(items) // count, 1)
    return list(items[::stride][:count])
