"""Bilinear sampling of feature maps, RoI max pooling (Girshick, 2015) and RoIAlign (He et al., 2017)."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from boxwright.geometry import area, sides

Pooling = Literal["align", "max"]
MIN_CELLS_PER_BOX = 7  # A box is pooled from the coarsest level on which it is at least this many cells wide.


def get_map_size(features: Tensor) -> Tensor:
    """Return the (width, height) of a feature map as a tensor that stays dynamic in an exported graph."""
    return torch.stack([torch.scalar_tensor(features.shape[axis]) for axis in (3, 2)]).to(features.device)


def compute_bin_centers(boxes: Tensor, grid_size: int) -> Tensor:
    """Divide (K, 4) boxes into square grids, and return the (K, grid_size, grid_size, 2) centers of the bins."""
    fractions = (torch.arange(grid_size, device=boxes.device) + 0.5) / grid_size
    xs = fractions.expand(grid_size, grid_size)
    ys = fractions[:, None].expand(grid_size, grid_size)
    return boxes[:, None, None, :2] + torch.stack([xs, ys], 2) * sides(boxes)[:, None, None]


def sample_points(features: Tensor, batch_indices: Tensor, points: Tensor) -> Tensor:
    """Sample (B, C, H, W) features bilinearly at (K, P, 2) points, given in cells. Returns (K, P, C)."""
    if features.requires_grad and features.is_cpu and not torch.onnx.is_in_onnx_export():
        return _sample_points_by_lookup(features, batch_indices, points)
    # The batch is stacked vertically, so that each image may have any number of points.
    stacked_features = features.transpose(0, 1).flatten(1, 2)[None]
    map_size = get_map_size(features)
    normalized_points = torch.minimum(points.clamp(min=0.5), map_size - 0.5) / map_size
    y_axis = map_size.new_tensor([0, 1])
    grid = (normalized_points + batch_indices[:, None, None] * y_axis) / (1 + (features.shape[0] - 1) * y_axis)
    return F.grid_sample(stacked_features, 2 * grid[None] - 1, align_corners=False)[0].permute(1, 2, 0)


def _sample_points_by_lookup(features: Tensor, batch_indices: Tensor, points: Tensor) -> Tensor:
    """Sum each point's four cells with `embedding_bag`, which on a CPU trains up to four times as fast."""
    channel_count, height, width = features.shape[1:]
    last_cell = points.new_tensor([width - 1, height - 1])
    coordinates = torch.minimum((points - 0.5).nan_to_num().clamp(min=0), last_cell)
    lower_cells = coordinates.floor()
    fractions = coordinates - lower_cells
    columns, rows = torch.stack([lower_cells, torch.minimum(lower_cells + 1, last_cell)], 3).long().unbind(2)
    column_weights, row_weights = torch.stack([1 - fractions, fractions], 3).unbind(2)
    indices = (batch_indices.long()[:, None, None] * height + rows)[..., None] * width + columns[..., None, :]
    weights = row_weights[..., None] * column_weights[..., None, :]
    cells = features.permute(0, 2, 3, 1).reshape(-1, channel_count)
    samples = F.embedding_bag(indices.view(-1, 4), cells, per_sample_weights=weights.view(-1, 4), mode="sum")
    return samples.view(*points.shape[:2], channel_count)


def pool_regions(
    maps: Sequence[Tensor], strides: Sequence[int], views: Tensor, boxes: Tensor, grid: int, kind: Pooling = "align"
) -> Tensor:
    """Pool (K, C, grid, grid) features for (K, 4) boxes in input pixels, whose batch indices are `views` (K,).

    Each of `maps` has twice the stride of the previous one. `kind` selects RoIAlign or RoI max pooling.
    """
    relative_sizes = area(boxes).sqrt() / (MIN_CELLS_PER_BOX * strides[0])
    level_indices = relative_sizes.clamp(min=1).log2().clamp(max=len(maps) - 1).long()
    # The levels are stacked vertically with a row of zeros below each, so the boxes need no sorting by level.
    padded_maps = [F.pad(level.float(), (0, maps[0].shape[3] - level.shape[3], 0, 1)) for level in maps]
    heights = torch.stack([get_map_size(level)[1] for level in padded_maps])
    level_offsets = (heights.cumsum(0) - heights)[level_indices, None] * boxes.new_tensor([0, 1, 0, 1])
    stacked_maps = torch.cat(padded_maps, 2)
    stacked_boxes = boxes / boxes.new_tensor(strides)[level_indices, None] + level_offsets
    if kind == "max":
        from torchvision.ops import roi_pool  # Importing torchvision takes a second.

        return roi_pool(stacked_maps, torch.cat([views[:, None].float(), stacked_boxes], 1), grid)

    # This equals torchvision's roi_align, whose backward pass is several times slower on a CPU.
    sampling_ratio = 2 if len(maps) == 1 else 1  # On a pyramid a bin is only one or two cells wide.
    sampled_size = grid * sampling_ratio
    points = compute_bin_centers(stacked_boxes, sampled_size).flatten(1, 2)
    pooled = sample_points(stacked_maps, views, points).transpose(1, 2)
    pooled = pooled.reshape(-1, maps[0].shape[1], sampled_size, sampled_size)
    return F.avg_pool2d(pooled, sampling_ratio) if sampling_ratio > 1 else pooled
