"""The cells of a feature pyramid, indexed level by level in row-major order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from boxwright.geometry.boxes import build_boxes_from_centers


class PyramidLevel(NamedTuple):
    row_count: int
    column_count: int
    stride: int


def get_pyramid_levels(feature_maps: Sequence[Tensor], strides: Sequence[int]) -> list[PyramidLevel]:
    """Return the grid of each (B, K, rows, columns) feature map."""
    return [
        PyramidLevel(feature_map.shape[2], feature_map.shape[3], stride)
        for feature_map, stride in zip(feature_maps, strides, strict=True)
    ]


def flatten_levels(feature_maps: Sequence[Tensor]) -> Tensor:
    """Concatenate (B, K, rows, columns) feature maps into one float32 (B, cells, K) tensor."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in feature_maps], 1).float()


def create_cell_boxes(levels: Sequence[PyramidLevel], size_in_strides: float, device: torch.device) -> Tensor:
    """Return a square around the center of each cell, as (cells, 4) boxes in pixels."""
    boxes = []
    for row_count, column_count, stride in levels:
        rows = torch.arange(row_count, device=device)
        columns = torch.arange(column_count, device=device)
        ys, xs = torch.meshgrid(rows, columns, indexing="ij")
        centers = torch.stack([xs, ys], -1).view(-1, 2).float() + 0.5
        boxes.append(build_boxes_from_centers(centers, size_in_strides) * stride)
    return torch.cat(boxes)


def find_nearby_cells(points: Tensor, levels: Sequence[PyramidLevel], radius: int) -> tuple[Tensor, Tensor]:
    """Find the cells within `radius` cells of (G, 2) points on every level.

    Returns their (G, K) indices, and a (G, K) mask that is false for positions outside the feature map.
    """
    offsets = torch.arange(-radius, radius + 1, device=points.device)
    cell_indices = []
    is_valid = []
    first_index = 0
    for row_count, column_count, stride in levels:
        positions = (points / stride).floor().long()[..., None] + offsets
        xs = positions[:, 0, None, :]
        ys = positions[:, 1, :, None]
        level_indices = ys.clamp(0, row_count - 1) * column_count + xs.clamp(0, column_count - 1)
        cell_indices.append(first_index + level_indices.flatten(1))
        is_valid.append(((xs >= 0) & (xs < column_count) & (ys >= 0) & (ys < row_count)).flatten(1))
        first_index += row_count * column_count
    return torch.cat(cell_indices, 1), torch.cat(is_valid, 1)
