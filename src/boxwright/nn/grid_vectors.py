"""Targets, decoding and losses of the vector `[p, x, y, h, w, classes...]` at each cell of an S×S grid.

`x` and `y` are the box center as fractions of its cell; `h` and `w` are fractions of the image.
Redmon et al., "You Only Look Once: Unified, Real-Time Object Detection", 2016.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from boxwright.geometry import area, centres, iou, iou_loss, sides
from boxwright.geometry.boxes import build_boxes_from_centers
from boxwright.geometry.matching import find_best_matches

GridLoss = Literal["logistic", "squared"]
BOX_LOSS_WEIGHT = 3.0


def grid_target(boxes: Tensor, labels: Tensor, size: Tensor | tuple[int, int], grid: int, class_count: int) -> Tensor:
    """Return the (S, S, 5 + C) target of one image whose `size` is (width, height), with S = `grid`.

    A cell that contains several object centers is assigned the largest object.
    """
    normalized_boxes = boxes / torch.as_tensor(size, device=boxes.device).repeat(2)
    centers = centres(normalized_boxes) * grid
    cells = centers.floor().clamp(0, grid - 1)
    vectors = torch.cat([torch.ones_like(boxes[:, :1]), centers - cells, sides(normalized_boxes).flip(1)], 1)
    vectors = torch.cat([vectors, F.one_hot(labels, class_count)], 1)
    cell_indices = (cells[:, 1] * grid + cells[:, 0]).long()
    areas_by_cell = F.one_hot(cell_indices, grid**2) * area(boxes)[:, None]
    _, gt_indices = find_best_matches(areas_by_cell.T)
    return F.pad(vectors, (0, 0, 0, 1))[gt_indices].view(grid, grid, -1)  # Index -1, no object, selects the padding.


def create_cell_coordinates(grid_size: int, device: torch.device) -> Tensor:
    """Return the column and row of each cell, as (S, S, 1, 2)."""
    indices = torch.arange(grid_size, device=device)
    return torch.stack(torch.meshgrid(indices, indices, indexing="xy"), 2)[:, :, None]


def grid_boxes(vectors: Tensor) -> Tensor:
    """Decode (..., S, S, B, 5) vectors `[p, x, y, h, w]` to (..., S, S, B, 4) `xyxy` fractions of the image."""
    grid_size = int(vectors.shape[-3])
    centers = (vectors[..., 1:3] + create_cell_coordinates(grid_size, vectors.device)) / grid_size
    return build_boxes_from_centers(centers, vectors[..., [4, 3]])


def grid_losses(
    vectors: Tensor, class_logits: Tensor, target: Tensor, loss: GridLoss = "logistic", counted: Tensor | None = None
) -> dict[str, Tensor]:
    """Return the objectness, box and class losses.

    `vectors` is (N, S, S, B, 5) with `p` as a logit, `class_logits` is (N, S, S, C) and `target` is (N, S, S, 5 + C).
    Of a cell's B boxes, the one with the highest IoU is responsible for the object. A cell without an object has only
    the objectness loss, multiplied by the (N, S, S) mask or weights `counted`.
    """
    has_object = target[..., 0] > 0
    boxes = grid_boxes(vectors)
    gt_boxes = grid_boxes(target[..., None, :5])
    is_responsible = F.one_hot(iou(boxes, gt_boxes).argmax(-1), vectors.shape[-2]).bool() & has_object[..., None]
    logits = vectors[..., 0]
    one_hot_labels = target[has_object][:, 5:]
    if loss == "squared":
        objectness_losses = (logits.sigmoid() - is_responsible.float()).square()
        box_losses = (vectors[is_responsible][:, 1:] - target[has_object][:, 1:5]).square()
        class_losses = (class_logits[has_object].softmax(1) - one_hot_labels).square()
    else:
        objectness_losses = F.binary_cross_entropy_with_logits(logits, is_responsible.float(), reduction="none")
        box_losses = BOX_LOSS_WEIGHT * iou_loss(boxes[is_responsible], gt_boxes[has_object][:, 0], "giou")
        class_losses = -one_hot_labels * class_logits[has_object].log_softmax(1)
    if counted is not None:
        objectness_losses = objectness_losses * counted.masked_fill(has_object, 1)[..., None]
    normalizer = has_object.sum().clamp(min=len(target))
    return {
        "object": objectness_losses.sum() / normalizer,
        "box": box_losses.sum() / normalizer,
        "class": class_losses.sum() / normalizer,
    }
