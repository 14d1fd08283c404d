"""Graph-based segmentation (Felzenszwalb and Huttenlocher, 2004).

Edges are processed by ascending weight. Two regions merge if the edge between them is no heavier than the internal
difference of each, plus k divided by the region's area.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

Indices = NDArray[np.int32]
Floats = NDArray[np.float32]

STEPS_PER_LEVEL = 8  # Edge weights are quantized for a counting sort.
MAX_QUANTIZED_WEIGHT = math.ceil(255 * math.sqrt(3) * STEPS_PER_LEVEL)


@njit(cache=True, nogil=True, fastmath=True)
def compute_sorted_edges(image: Floats) -> tuple[Indices, Floats]:
    """Return the (E, 2) 4-connected pixel pairs of an (H, W, 3) image in 0 to 255, and their ascending weights."""
    height, width = image.shape[:2]
    colors = image.reshape(-1, 3)
    quantized_weights = np.full((2, height * width), MAX_QUANTIZED_WEIGHT + 1, np.uint16)
    for direction, neighbor_offset in enumerate((1, width)):
        for pixel in range(height * width - neighbor_offset):
            squared_distance = np.float32(0)
            for channel in range(3):
                squared_distance += (colors[pixel, channel] - colors[pixel + neighbor_offset, channel]) ** 2
            quantized_weights[direction, pixel] = min(
                np.sqrt(squared_distance) * np.float32(STEPS_PER_LEVEL), np.float32(MAX_QUANTIZED_WEIGHT)
            )
    # The last column has no right neighbor; sort it last.
    quantized_weights[0, width - 1 :: width] = MAX_QUANTIZED_WEIGHT + 1

    counts = np.zeros(MAX_QUANTIZED_WEIGHT + 2, np.int32)
    for quantized_weight in quantized_weights.ravel():
        counts[quantized_weight] += 1
    write_indices = np.cumsum(counts) - counts
    edges = np.empty((quantized_weights.size, 2), np.int32)
    edge_weights = np.empty(quantized_weights.size, np.float32)
    for pixel in range(height * width):
        for direction, neighbor_offset in enumerate((1, width)):
            quantized_weight = quantized_weights[direction, pixel]
            write_index = write_indices[quantized_weight]
            write_indices[quantized_weight] += 1
            edges[write_index, 0] = pixel
            edges[write_index, 1] = pixel + neighbor_offset
            edge_weights[write_index] = quantized_weight / STEPS_PER_LEVEL
    return edges[: quantized_weights.size - counts[-1]], edge_weights[: quantized_weights.size - counts[-1]]


@njit(cache=True, nogil=True, inline="always")
def find_root(parents: Indices, node: int) -> int:
    """Return the root of a node in a union-find forest, with path halving."""
    # An unsigned index spares Numba the check for negative indices.
    index = np.uint32(node)
    while parents[index] != index:
        parents[index] = parents[np.uint32(parents[index])]
        index = np.uint32(parents[index])
    return index  # type: ignore[return-value]


@njit(cache=True, nogil=True, inline="always")
def _union_regions(parents: Indices, areas: Indices, first: int, second: int) -> int:
    larger, smaller = (first, second) if areas[first] >= areas[second] else (second, first)
    parents[smaller] = larger
    areas[larger] += areas[smaller]
    return larger


@njit(cache=True, nogil=True, fastmath=True)
def segment_graph(
    edges: Indices, edge_weights: Floats, pixel_count: int, scale_parameter: float, min_area: int
) -> tuple[Indices, Indices]:
    """Return the region index of each pixel, and the (P, 2) pairs of adjacent regions."""
    parents = np.arange(pixel_count, dtype=np.int32)
    areas = np.ones(pixel_count, np.int32)
    merge_thresholds = np.full(pixel_count, scale_parameter, np.float32)
    boundary_edges = np.empty_like(edges)
    boundary_count = 0
    for edge in range(len(edges)):
        first = find_root(parents, edges[edge, 0])
        second = find_root(parents, edges[edge, 1])
        if first == second:
            continue
        if edge_weights[edge] <= min(merge_thresholds[first], merge_thresholds[second]):
            merged_root = _union_regions(parents, areas, first, second)
            merge_thresholds[merged_root] = edge_weights[edge] + np.float32(scale_parameter) / np.float32(
                areas[merged_root]
            )
        else:
            boundary_edges[boundary_count, 0], boundary_edges[boundary_count, 1] = first, second
            boundary_count += 1
    for edge in range(boundary_count):
        first = find_root(parents, boundary_edges[edge, 0])
        second = find_root(parents, boundary_edges[edge, 1])
        if first != second and min(areas[first], areas[second]) < min_area:
            _union_regions(parents, areas, first, second)

    labels = np.full(pixel_count, -1, np.int32)
    region_count = 0
    for pixel in range(pixel_count):
        root = find_root(parents, pixel)
        if labels[root] < 0:
            labels[root] = region_count
            region_count += 1
        labels[pixel] = labels[root]

    is_adjacent = np.eye(region_count, dtype=np.bool_)
    pair_count = 0
    for edge in range(boundary_count):
        first = labels[boundary_edges[edge, 0]]
        second = labels[boundary_edges[edge, 1]]
        if not is_adjacent[first, second]:
            is_adjacent[first, second] = is_adjacent[second, first] = True
            boundary_edges[pair_count, 0], boundary_edges[pair_count, 1] = first, second
            pair_count += 1
    return labels, boundary_edges[:pair_count].copy()
