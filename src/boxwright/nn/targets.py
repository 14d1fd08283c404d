"""The ground truth of a training batch."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from boxwright.geometry import centres
from boxwright.geometry.boxes import contains_points

_create_empty_boxes = partial(torch.zeros, 0, 4)
_create_empty_indices = partial(torch.zeros, 0, dtype=torch.int64)


@dataclass(frozen=True, kw_only=True)
class Targets:
    """The G objects, P proposals and U unlabeled regions of a batch. Boxes are `xyxy` in network input pixels.

    An unlabeled region is the extent of an image whose dataset does not annotate one class. A prediction centered in
    it is not a negative of that class. Annotated objects are positives wherever they lie.
    """

    batch_indices: Tensor  # (G,)
    boxes: Tensor  # (G, 4)
    labels: Tensor  # (G,)
    is_ignored: Tensor  # (G,) bool; crowds and truncated objects are neither positives nor negatives
    masks: Tensor = field(default_factory=partial(torch.zeros, 0, 0, 0))  # (G, m, m) uint8, spanning `mask_boxes`
    mask_boxes: Tensor = field(default_factory=_create_empty_boxes)  # (G, 4) the boxes before clipping
    proposals: Tensor = field(default_factory=_create_empty_boxes)  # (P, 4)
    proposal_batch_indices: Tensor = field(default_factory=_create_empty_indices)  # (P,)
    unlabeled_boxes: Tensor = field(default_factory=_create_empty_boxes)  # (U, 4)
    unlabeled_labels: Tensor = field(default_factory=_create_empty_indices)  # (U,)
    unlabeled_batch_indices: Tensor = field(default_factory=_create_empty_indices)  # (U,)

    @property
    def has_unlabeled_regions(self) -> bool:
        return len(self.unlabeled_labels) > 0

    def split_proposals_by_image(self, batch_size: int) -> list[Tensor]:
        """Return the (N, 4) proposals of each image."""
        return [self.proposals[self.proposal_batch_indices == index] for index in range(batch_size)]

    def find_unlabeled_classes(self, batch_indices: Tensor, boxes: Tensor, class_count: int) -> Tensor:
        """Return a (K, C) mask of the classes that are unlabeled at the centers of (K, 4) boxes."""
        is_inside = contains_points(self.unlabeled_boxes, centres(boxes)[:, None], include_edges=True)
        is_inside = is_inside & (batch_indices[:, None] == self.unlabeled_batch_indices)
        box_indices, region_indices = is_inside.nonzero().T
        is_unlabeled = torch.zeros(len(boxes), class_count, dtype=torch.bool, device=boxes.device)
        is_unlabeled[box_indices, self.unlabeled_labels[region_indices]] = True
        return is_unlabeled

    def find_unlabeled_classes_on_grid(self, batch_size: int, cell_boxes: Tensor, class_count: int) -> Tensor:
        """Return a (B, N, C) mask of the classes that are unlabeled at the same (N, 4) boxes of every image."""
        is_unlabeled = torch.zeros(batch_size, len(cell_boxes), class_count, dtype=torch.bool, device=cell_boxes.device)
        is_inside = contains_points(self.unlabeled_boxes[:, None], centres(cell_boxes), include_edges=True)
        region_indices, cell_indices = is_inside.nonzero().T
        batch_indices = self.unlabeled_batch_indices[region_indices]
        is_unlabeled[batch_indices, cell_indices, self.unlabeled_labels[region_indices]] = True
        return is_unlabeled
