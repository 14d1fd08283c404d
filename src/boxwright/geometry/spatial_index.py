"""A uniform grid index that lets NMS find the pairs above an IoU threshold without an N×N matrix."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry.arrays import Indices, expand_ranges

PAIR_CHUNK_SIZE = 50_000  # A chunk fits in the CPU cache.
MAX_COORDINATE = 1e15  # Infinite and NaN coordinates must not affect the grid.


class BoxGrid:
    """Boxes sorted by class, then by the grid cell that contains their top-left corner.

    If the IoU of two boxes exceeds t, then along each axis the start of one lies less than (1 - t) times the other's
    size after the other's start, and less than (1 - t) / t times that size before it. A query searches that window.
    """

    def __init__(self, boxes: NDArray[np.float64], labels: Indices, iou_threshold: float) -> None:
        """`labels` must be contiguous from 0."""
        self._iou_threshold = iou_threshold
        self._coordinates = np.nan_to_num(boxes.T).clip(-MAX_COORDINATE, MAX_COORDINATE, order="C")
        corners = self._coordinates[:2]
        sizes = (self._coordinates[2:] - corners).clip(min=0)
        self._areas = sizes[0] * sizes[1]
        margin_after = sizes * (1 - iou_threshold)
        margin_before = np.minimum(margin_after / max(iou_threshold, 1e-9), sizes.max(1, keepdims=True))

        class_count = int(labels.max()) + 1
        self._grid_size = math.isqrt(len(boxes) // class_count) + 1
        self._cell_count = class_count * self._grid_size**2
        # The grid spans a subsample of the corners, without the outermost 0.5% at each end.
        subsample = np.sort(corners[:, :: len(boxes) // 500 + 1])
        outlier_count = subsample.shape[1] // 200
        low = subsample[:, [outlier_count]]
        high = subsample[:, [-1 - outlier_count]]
        points = np.stack([corners, corners - margin_before, corners + margin_after])
        cells = ((points - low) * (self._grid_size / (high - low + 1e-9))).clip(0, self._grid_size - 1).astype(int)
        corner_cells, self._window_first, self._window_last = cells
        self._class_first_rows = labels * self._grid_size
        self._cell_indices = (self._class_first_rows + corner_cells[1]) * self._grid_size + corner_cells[0]

    def find_overlapping_pairs(self, queries: Indices, candidates: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Yield chunks of (query, candidate) pairs of one class with `query < candidate` and IoU over the threshold."""
        candidate_cells = self._cell_indices[candidates]
        candidates = sort_indices_by_key(candidate_cells, candidates)
        cell_starts = np.zeros(self._cell_count + 1, int)
        np.cumsum(np.bincount(candidate_cells, minlength=self._cell_count), out=cell_starts[1:])
        # The cells in one row of a search window are one contiguous range of `candidates`.
        row_queries, rows = expand_ranges(queries, self._window_first[1, queries], self._window_last[1, queries] + 1)
        row_offsets = (self._class_first_rows[row_queries] + rows) * self._grid_size
        starts = cell_starts[row_offsets + self._window_first[0, row_queries]]
        stops = cell_starts[row_offsets + self._window_last[0, row_queries] + 1]
        boundaries = np.flatnonzero(np.diff(np.cumsum(stops - starts) // PAIR_CHUNK_SIZE)) + 1
        for chunk_start, chunk_stop in pairwise([0, *boundaries, len(row_queries)]):
            chunk = slice(chunk_start, chunk_stop)
            first, positions = expand_ranges(row_queries[chunk], starts[chunk], stops[chunk])
            second = candidates[positions]
            ordered = np.flatnonzero(first < second)
            first = first[ordered]
            second = second[ordered]
            overlapping = np.flatnonzero(self._exceeds_iou_threshold(first, second))
            yield first[overlapping], second[overlapping]

    def _exceeds_iou_threshold(self, first: Indices, second: Indices) -> NDArray[np.bool_]:
        """Compare axis by axis, which is several times faster than `iou` on (N, 4) rows."""
        intersection = np.ones(len(first))
        for low, high in (self._coordinates[::2], self._coordinates[1::2]):
            intersection *= np.maximum(np.minimum(high[first], high[second]) - np.maximum(low[first], low[second]), 0)
        return intersection > self._iou_threshold * (self._areas[first] + self._areas[second] - intersection)


def sort_indices_by_key(keys: Indices, indices: Indices) -> Indices:
    """Sort `indices` by key, then by value. Packing both into one integer is faster than a stable argsort."""
    return np.sort(keys << 32 | indices) & (2**32 - 1)
