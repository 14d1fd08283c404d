"""Lines and zones, and the hysteresis that turns a jittering box into one event per crossing.

An object's position is the center of its box. Coordinates are pixels of the upright frame.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.tracking.tracks import Observation

type Coordinates = Sequence[float] | Sequence[Sequence[float]] | NDArray[Any]  # x1, y1, x2, y2, ... or (x, y) pairs

MARGIN_FRACTION = 0.3  # of the box's extent across the boundary
MAX_COORDINATE = 1_000_000


@dataclass
class BoundaryState:
    """The side of a boundary that one track is on.

    Once the track has been beyond the margin, its next crossing counts at once. After a crossing, the side changes
    back only when the track is beyond the margin again, so jitter within the margin has no effect.
    """

    is_positive: bool
    is_armed: bool

    def update_side(self, signed_distance: float, margin: float) -> bool:
        """Return whether the side changed."""
        is_beyond_margin = abs(signed_distance) > margin
        is_other_side = signed_distance != 0 and (signed_distance > 0) != self.is_positive
        if is_other_side and (self.is_armed or is_beyond_margin):
            self.is_positive = not self.is_positive
            self.is_armed = is_beyond_margin
            return True
        self.is_armed |= is_beyond_margin
        return False


@dataclass(frozen=True)
class Line:
    """A line segment. Its positive side is below it if it is nearer to horizontal, and otherwise to its right."""

    points: NDArray[np.float64]  # (2, 2)
    normal: tuple[float, float]  # a unit vector toward the positive side
    directions: tuple[str, str]  # the names of a crossing to the negative side and to the positive side

    @classmethod
    def from_coordinates(cls, coordinates: Coordinates) -> Self:
        points = _parse_points(coordinates)
        if points is None or len(points) != 2 or (points[0] == points[1]).all():
            raise BoxwrightError(
                f"{format_parameter('lines', coordinates)} is not valid: "
                "a line is x1,y1,x2,y2, two different points in pixels."
            )
        delta_x, delta_y = (points[1] - points[0]).tolist()
        is_horizontal = abs(delta_x) >= abs(delta_y)
        length = math.copysign(math.hypot(delta_x, delta_y), delta_x if is_horizontal else -delta_y)
        directions = ("up", "down") if is_horizontal else ("left", "right")
        return cls(points, (-delta_y / length, delta_x / length), directions)

    def compute_distance(self, observation: Observation) -> float:
        """Return the signed distance from the infinite line."""
        return float((observation.center - self.points[0]) @ self.normal)

    def compute_margin(self, observation: Observation) -> float:
        width, height = observation.size
        return MARGIN_FRACTION * math.hypot(width * self.normal[0], height * self.normal[1])

    def intersects_step(self, start: Observation, end: Observation) -> bool:
        """Return whether a step from one side of the infinite line to the other passes between the end points."""
        step_x, step_y = np.subtract(end.center, start.center)
        end_point_sides = (self.points - start.center) @ (-step_y, step_x)
        return bool(end_point_sides.prod() <= 0)


@dataclass(frozen=True)
class Zone:
    """A polygon. Its positive side is the inside."""

    points: NDArray[np.float64]  # (P, 2)

    @classmethod
    def from_coordinates(cls, coordinates: Coordinates) -> Self:
        points = _parse_points(coordinates)
        if points is None or len(points) < 3 or np.linalg.matrix_rank(points - points[0]) < 2:
            raise BoxwrightError(
                f"{format_parameter('zones', coordinates)} is not valid: "
                "a zone is x1,y1,x2,y2,x3,y3,..., three or more points in pixels that enclose an area."
            )
        return cls(points)

    def compute_distance(self, observation: Observation) -> float:
        """Return the signed distance from the nearest edge."""
        return cv2.pointPolygonTest(self.points.astype(np.float32), observation.center, measureDist=True)

    def compute_margin(self, observation: Observation) -> float:
        return MARGIN_FRACTION * min(observation.size)


def _parse_points(coordinates: Coordinates) -> NDArray[np.float64] | None:
    """Return (P, 2), or None unless `coordinates` are pairs of finite numbers."""
    try:
        points = np.array(coordinates, np.float64).reshape(-1, 2)
    except TypeError, ValueError:
        return None
    return points if (np.abs(points) <= MAX_COORDINATE).all() else None
