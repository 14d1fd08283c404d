"""Hierarchical grouping: repeatedly merge the two most similar adjacent regions until one remains."""

import heapq

import numpy as np
from numba import njit

from boxwright.proposals.histograms import COLOR_BIN_COUNT
from boxwright.proposals.modes import SimilarityTerms
from boxwright.proposals.segmentation import Floats, Indices, find_root


@njit(cache=True, nogil=True, fastmath=True, inline="always")
def _compute_similarity(
    a: int, b: int, areas: Indices, boxes: Indices, histograms: Floats, terms: SimilarityTerms, image_area: int
) -> float:
    color, texture, size, fill = terms
    histogram_intersection = np.float32(0)
    for index in range(0 if color else COLOR_BIN_COUNT, histograms.shape[1] if texture else COLOR_BIN_COUNT):
        histogram_intersection += min(histograms[a, np.uint32(index)], histograms[b, np.uint32(index)])
    merged_area = areas[a] + areas[b]
    width = max(boxes[a, 2], boxes[b, 2]) - min(boxes[a, 0], boxes[b, 0])
    height = max(boxes[a, 3], boxes[b, 3]) - min(boxes[a, 1], boxes[b, 1])
    # Small regions merge first, and so do those that fill each other's gaps.
    return (
        float(histogram_intersection)
        - size * merged_area / image_area
        - fill * (width * height - merged_area) / image_area
    )


@njit(cache=True, nogil=True, fastmath=True)
def merge_regions(
    areas: Indices, boxes: Indices, histograms: Floats, pairs: Indices, terms: SimilarityTerms
) -> tuple[Indices, Indices]:
    """Merge N regions. Return the boxes of all 2N - 1 regions in creation order, and the parent of each."""
    initial_count = len(areas)
    image_area = areas.sum()
    areas = np.concatenate((areas, areas[1:]))
    boxes = np.concatenate((boxes, boxes[1:]))
    histograms = np.concatenate((histograms, histograms[1:]))
    parents = np.arange(len(areas), dtype=np.int32)
    roots = np.arange(len(areas), dtype=np.int32)
    # The neighbors of each region form a linked list, whose nodes are reused when regions merge.
    heads = np.full(len(areas), -1)
    next_links = np.empty(pairs.size, np.int64)
    link_regions = pairs.ravel()
    for link in range(pairs.size):
        next_links[link] = heads[link_regions[link ^ 1]]
        heads[link_regions[link ^ 1]] = link
    queue = [
        (-_compute_similarity(a, b, areas, boxes, histograms, terms, image_area), np.int64(a), np.int64(b))
        for a, b in pairs
    ]
    heapq.heapify(queue)

    last_visitor = np.full(len(areas), -1)
    for merged in range(initial_count, len(areas)):
        _, a, b = heapq.heappop(queue)
        while parents[a] != a or parents[b] != b:  # stale entry: a region was already merged.
            _, a, b = heapq.heappop(queue)
        parents[a] = parents[b] = merged
        roots[a] = roots[b] = merged
        last_visitor[merged] = merged
        areas[merged] = areas[a] + areas[b]
        for axis in range(2):
            boxes[merged, axis] = min(boxes[a, axis], boxes[b, axis])
            boxes[merged, axis + 2] = max(boxes[a, axis + 2], boxes[b, axis + 2])
        area_fraction = np.float32(areas[a] / areas[merged])
        for index in range(histograms.shape[1]):
            histograms[merged, index] = histograms[b, index] + area_fraction * (
                histograms[a, index] - histograms[b, index]
            )

        for link in (heads[a], heads[b]):
            while link >= 0:
                neighbor = find_root(roots, link_regions[link])
                next_link = next_links[link]
                if last_visitor[neighbor] != merged:
                    last_visitor[neighbor] = merged
                    next_links[link] = heads[merged]
                    heads[merged] = link
                    similarity = _compute_similarity(merged, neighbor, areas, boxes, histograms, terms, image_area)
                    heapq.heappush(queue, (-similarity, np.int64(merged), np.int64(neighbor)))
                link = next_link
    return boxes, parents
