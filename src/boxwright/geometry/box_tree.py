"""A static R-tree that finds the intersecting pairs between two sets of boxes without an N×M matrix. NumPy only."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry.arrays import Indices, expand_ranges, find_run_starts, rank_within_groups

type Boxes = NDArray[np.floating]
type PairOverlap = Callable[[Indices, Indices], NDArray[np.floating]]  # of (query indices, box indices)

NODE_CAPACITY = 8
PAIR_CHUNK_SIZE = 20_000  # (query, node) pairs that are expanded together


class _Level(NamedTuple):
    bounds: Boxes  # (4, nodes)
    child_offsets: Indices  # (nodes + 1,): the children of a node are a range of the level below


class BoxTree:
    """One R-tree for each group of boxes, packed by Sort-Tile-Recursive (Leutenegger et al., 1997).

    A group is the set of boxes with one integer key, such as an image and a class. Unlike the grid that NMS uses,
    the tree needs no IoU threshold, so it also finds a small box inside a large one.
    """

    def __init__(self, boxes: Boxes, keys: Indices) -> None:
        self._box_indices = _sort_into_tiles(boxes, keys)
        keys = keys[self._box_indices]
        bounds = np.ascontiguousarray(boxes[self._box_indices].T)
        self._levels = [_Level(bounds, np.zeros(0, np.int64))]
        while len(find_run_starts(keys)) < len(keys):
            starts = np.flatnonzero(rank_within_groups(keys) % NODE_CAPACITY == 0)
            bounds = np.vstack([np.fmin.reduceat(bounds[:2], starts, 1), np.fmax.reduceat(bounds[2:], starts, 1)])
            self._levels.append(_Level(bounds, np.append(starts, len(keys))))
            keys = keys[starts]
        self._root_keys = keys

    def find_intersecting_pairs(self, query_boxes: Boxes, query_keys: Indices) -> Iterator[tuple[Indices, Indices]]:
        """Yield non-empty chunks of (query indices, box indices) that have equal keys and intersect.

        Query indices ascend, and all pairs of one query are in the same chunk.
        """
        if not len(self._root_keys):
            return
        roots = np.searchsorted(self._root_keys, query_keys).clip(max=len(self._root_keys) - 1)
        queries = np.flatnonzero(self._root_keys[roots] == query_keys)
        yield from self._search(query_boxes.T, len(self._levels) - 1, queries, roots[queries])

    def find_best_overlaps(
        self, query_boxes: Boxes, query_keys: Indices, compute_overlaps: PairOverlap
    ) -> tuple[NDArray[np.float64], Indices]:
        """Return each query's highest overlap and the index of that box: a sparse `matching.find_best_matches`."""
        best_overlaps = np.zeros(len(query_keys))
        best_indices = np.full(len(query_keys), -1)
        for queries, box_indices in self.find_intersecting_pairs(query_boxes, query_keys):
            overlaps = np.nan_to_num(compute_overlaps(queries, box_indices))
            starts = find_run_starts(queries)
            best_overlaps[queries[starts]] = np.maximum.reduceat(overlaps, starts)
            best_or_last = np.where(overlaps == best_overlaps[queries], box_indices, len(self._box_indices))
            best_indices[queries[starts]] = np.minimum.reduceat(best_or_last, starts)
        return best_overlaps, np.where(best_overlaps > 0, best_indices, -1)

    def _search(
        self, query_bounds: Boxes, height: int, queries: Indices, nodes: Indices
    ) -> Iterator[tuple[Indices, Indices]]:
        """Keep the (query, node) pairs that intersect, and descend depth-first so that memory stays bounded."""
        bounds, child_offsets = self._levels[height]
        for low, high in ((0, 2), (1, 3)):
            starts_before_end = query_bounds[low][queries] < bounds[high][nodes]
            ends_after_start = query_bounds[high][queries] > bounds[low][nodes]
            intersecting = np.flatnonzero(starts_before_end & ends_after_start)
            queries = queries[intersecting]
            nodes = nodes[intersecting]
        boundaries = np.unique(np.searchsorted(queries, queries[::PAIR_CHUNK_SIZE]))
        for start, stop in pairwise([*boundaries, len(queries)]):
            chunk_queries = queries[start:stop]
            chunk_nodes = nodes[start:stop]
            if height == 0:
                yield chunk_queries, self._box_indices[chunk_nodes]
            else:
                child_pairs = expand_ranges(chunk_queries, child_offsets[chunk_nodes], child_offsets[chunk_nodes + 1])
                yield from self._search(query_bounds, height - 1, *child_pairs)


def _sort_into_tiles(boxes: Boxes, keys: Indices) -> Indices:
    """Return the order by key, then by vertical strip of equal box count, then from top to bottom."""
    order = np.lexsort((boxes[:, 0] + boxes[:, 2], keys))
    keys = keys[order]
    group_sizes = np.diff(find_run_starts(keys), append=len(keys))
    strip_sizes = NODE_CAPACITY * np.ceil(np.sqrt(group_sizes / NODE_CAPACITY))
    strips = rank_within_groups(keys) // strip_sizes.repeat(group_sizes)
    return order[np.lexsort((boxes[order, 1] + boxes[order, 3], strips, keys))]
