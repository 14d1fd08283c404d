"""The annotations of one training view, and their collation into the targets of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boxwright.geometry import Placement, area, sides
from boxwright.geometry.overlap import intersect_boxes
from boxwright.nn.targets import Targets
from boxwright.training.loaders.augmentation import ImagePlacement
from boxwright.training.loaders.sample import TrainingSample

MIN_VISIBLE_FRACTION = 0.5  # An object with less of its area in the view is neither foreground nor background.
TRANSPOSED_COLUMNS = [1, 0, 3, 2]  # of xyxy boxes


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class InstanceAnnotations:
    """The G objects, P proposals and U unlabeled regions of one view, in its pixels. `Targets` defines the fields."""

    boxes: NDArray[np.float32]  # (G, 4)
    labels: NDArray[np.int64]  # (G,)
    is_ignored: NDArray[np.bool_]  # (G,)
    masks: NDArray[np.uint8]  # (G, m, m)
    mask_boxes: NDArray[np.float32]  # (G, 4)
    proposals: NDArray[np.float32]  # (P, 4)
    unlabeled_boxes: NDArray[np.float32]  # (U, 4)
    unlabeled_labels: NDArray[np.int64]  # (U,)

    @classmethod
    def from_sample(cls, sample: TrainingSample) -> InstanceAnnotations:
        """Return the annotations of `sample` in the pixels of its own image."""
        empty_masks = np.zeros((len(sample.boxes), 0, 0), np.uint8)
        image_box = np.array([0, 0, *sample.size], np.float32)
        return cls(
            boxes=sample.boxes,
            labels=sample.labels,
            is_ignored=sample.is_ignored,
            masks=empty_masks if sample.mask_targets is None else sample.mask_targets,
            mask_boxes=sample.boxes,
            proposals=sample.boxes[:0] if sample.proposals is None else sample.proposals,
            unlabeled_boxes=np.tile(image_box, (len(sample.unlabeled_classes), 1)),
            unlabeled_labels=np.array(sample.unlabeled_classes, np.int64),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[InstanceAnnotations]) -> InstanceAnnotations:
        """Join the annotations of several images, in order."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})

    def apply_placement(self, placed: ImagePlacement) -> InstanceAnnotations:
        """Map the annotations of an image onto the canvas, as `render_canvas` maps its pixels."""
        annotations = self._transpose_axes() if placed.is_transposed else self
        return annotations.transform(placed.placement, placed.window)

    def _transpose_axes(self) -> InstanceAnnotations:
        return replace(
            self,
            boxes=self.boxes[:, TRANSPOSED_COLUMNS],
            masks=self.masks.swapaxes(1, 2),
            mask_boxes=self.mask_boxes[:, TRANSPOSED_COLUMNS],
            proposals=self.proposals[:, TRANSPOSED_COLUMNS],
            unlabeled_boxes=self.unlabeled_boxes[:, TRANSPOSED_COLUMNS],
        )

    def transform(self, placement: Placement, window: Sequence[float]) -> InstanceAnnotations:
        """Map the annotations into a view, and clip them to the xyxy `window` of it that their image occupies."""
        window_box = np.asarray(window, np.float32)
        unclipped_boxes = placement.to_view(self.boxes)
        boxes = intersect_boxes(unclipped_boxes, window_box)
        is_visible = area(boxes) > 0
        is_truncated = area(boxes) < MIN_VISIBLE_FRACTION * area(unclipped_boxes)
        column_step, row_step = (-1 if scale < 0 else 1 for scale in placement.scale)
        masks = self.masks[:, ::row_step, ::column_step]
        proposals = intersect_boxes(placement.to_view(self.proposals), window_box)
        return InstanceAnnotations(
            boxes=boxes[is_visible],
            labels=self.labels[is_visible],
            is_ignored=(self.is_ignored | is_truncated)[is_visible],
            masks=masks[is_visible],
            mask_boxes=placement.to_view(self.mask_boxes)[is_visible],
            proposals=proposals[sides(proposals).min(1) >= 1],
            unlabeled_boxes=intersect_boxes(placement.to_view(self.unlabeled_boxes), window_box),
            unlabeled_labels=self.unlabeled_labels,
        )


def collate_targets(views: Sequence[InstanceAnnotations]) -> Targets:
    """Concatenate the annotations of a batch's views, recording the batch index of each row."""
    joined = InstanceAnnotations.concatenate(views)
    return Targets(
        batch_indices=_repeat_batch_indices([len(view.boxes) for view in views]),
        boxes=torch.from_numpy(joined.boxes),
        labels=torch.from_numpy(joined.labels),
        is_ignored=torch.from_numpy(joined.is_ignored),
        masks=torch.from_numpy(joined.masks),
        mask_boxes=torch.from_numpy(joined.mask_boxes),
        proposals=torch.from_numpy(joined.proposals),
        proposal_batch_indices=_repeat_batch_indices([len(view.proposals) for view in views]),
        unlabeled_boxes=torch.from_numpy(joined.unlabeled_boxes),
        unlabeled_labels=torch.from_numpy(joined.unlabeled_labels),
        unlabeled_batch_indices=_repeat_batch_indices([len(view.unlabeled_labels) for view in views]),
    )


def _repeat_batch_indices(row_counts: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.repeat(np.arange(len(row_counts)), row_counts))
