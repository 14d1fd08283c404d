"""The affine transform from image coordinates to the coordinates of a network input (a view)."""

from dataclasses import dataclass

from boxwright.geometry.arrays import Array, to_box_array
from boxwright.geometry.boxes import repeat_for_corners


@dataclass(frozen=True)
class Placement:
    """`view = image * scale + offset`, with (x, y) pairs. A negative scale flips that axis."""

    scale: tuple[float, float]
    offset: tuple[float, float] = (0.0, 0.0)

    def to_view(self, boxes: Array) -> Array:
        """Map (..., 4) boxes from image coordinates to view coordinates."""
        boxes = to_box_array(boxes)
        scaled = boxes * repeat_for_corners(self.scale, boxes)
        return self._reorder_corners(scaled + repeat_for_corners(self.offset, boxes))

    def to_image(self, boxes: Array) -> Array:
        """Map (..., 4) boxes from view coordinates to image coordinates."""
        boxes = to_box_array(boxes)
        translated = boxes - repeat_for_corners(self.offset, boxes)
        return self._reorder_corners(translated / repeat_for_corners(self.scale, boxes))

    def _reorder_corners(self, boxes: Array) -> Array:
        """Restore `x1 <= x2` and `y1 <= y2` after a flip."""
        left, right = (2, 0) if self.scale[0] < 0 else (0, 2)
        top, bottom = (3, 1) if self.scale[1] < 0 else (1, 3)
        return boxes[..., [left, top, right, bottom]]
