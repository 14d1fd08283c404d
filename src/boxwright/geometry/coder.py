"""Box regression deltas (Girshick et al., R-CNN, 2014), relative to grid cells, anchors or proposals."""

import math
from dataclasses import dataclass

from boxwright.geometry.arrays import Array, get_namespace, to_box_arrays
from boxwright.geometry.boxes import build_boxes_from_centers, centres, concatenate_pairs, sides

MAX_LOG_SCALE = math.log(64)  # The output of an untrained head would otherwise overflow exp().


@dataclass(frozen=True)
class BoxCoder:
    """Converts between boxes and deltas: (dx / w, dy / h, log width ratio, log height ratio), times the weights.

    Deltas are invariant to scaling or translating a box together with its reference.
    """

    centre_weight: float = 1.0
    size_weight: float = 1.0

    def encode(self, boxes: Array, references: Array) -> Array:
        """Return the (..., 4) deltas that transform `references` into `boxes`."""
        boxes, references = to_box_arrays(boxes, references)
        reference_sizes = sides(references)
        center_deltas = (centres(boxes) - centres(references)) / reference_sizes
        log_scales = get_namespace(boxes).log(sides(boxes) / reference_sizes)
        return concatenate_pairs(center_deltas * self.centre_weight, log_scales * self.size_weight)

    def decode(self, offsets: Array, references: Array) -> Array:
        """Apply the (..., 4) deltas `offsets` to `references`. A side grows by a factor of at most 64."""
        deltas, references = to_box_arrays(offsets, references)
        reference_sizes = sides(references)
        centers = centres(references) + deltas[..., :2] / self.centre_weight * reference_sizes
        log_scales = (deltas[..., 2:] / self.size_weight).clip(max=MAX_LOG_SCALE)
        return build_boxes_from_centers(centers, reference_sizes * get_namespace(deltas).exp(log_scales))
