"""The state of one tracked object."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

type Box = tuple[float, float, float, float]

TRAIL_SECONDS = 2
MAX_TRAIL_LENGTH = 120


class Observation(NamedTuple):
    """A detection that was assigned to a track."""

    frame: int
    time: float  # in seconds
    box: Box

    @property
    def center(self) -> tuple[float, float]:
        x1, y1, x2, y2 = self.box
        return (x1 + x2) / 2, (y1 + y2) / 2

    @property
    def size(self) -> tuple[float, float]:
        x1, y1, x2, y2 = self.box
        return x2 - x1, y2 - y1


@dataclass(eq=False)
class Track:
    """An object from its first detection until it expires. It is tentative until it gets an `id`."""

    first_observation: Observation
    last_observation: Observation
    label: int  # the class with the most votes so far
    id: int = 0
    confident_count: int = 0  # of detections at or above the score threshold
    miss_count: int = 0  # consecutive updates without a detection
    has_ended: bool = False
    trail: deque[Observation] = field(default_factory=lambda: deque(maxlen=MAX_TRAIL_LENGTH))
    _votes: dict[int, float] = field(default_factory=dict)

    def add_observation(self, observation: Observation, label: int, score: float, is_confident: bool) -> None:
        """Record a detection, and its vote for `label`."""
        self.last_observation = observation
        self.trail.append(observation)
        while observation.time - self.trail[0].time > TRAIL_SECONDS:
            self.trail.popleft()
        self.miss_count = 0
        self.confident_count += is_confident
        # A distant or partly visible object is misclassified more often, so a small box has less weight.
        self._votes[label] = self._votes.get(label, 0) + score * math.sqrt(math.prod(observation.size))
        if self._votes[label] > self._votes[self.label]:
            self.label = label
