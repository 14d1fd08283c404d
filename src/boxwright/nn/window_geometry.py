"""The geometry of a sliding window."""

from typing import NamedTuple


class WindowGeometry(NamedTuple):
    """How a head slides over the levels of an image pyramid. Sizes are in pixels of a level."""

    window_size: int
    stride: int
    object_size: float  # the size of the objects that a window detects
    scale_count: int | None  # None: derived from the training data
    aspect_ratios: tuple[float, ...] | None  # height / width; None: derived from the training data
    min_scale_count: int = 1  # if `scale_count` is None

    @property
    def is_tight(self) -> bool:
        """Whether the window is the predicted box, so that it can be classified from a crop without context."""
        return self.object_size == self.window_size
