"""Line crossings and zone visits, as events and as running totals by class."""

import heapq
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from boxwright.tracking.regions import BoundaryState, Line, Zone
from boxwright.tracking.tracks import Observation, Track

log = logging.getLogger(__name__)

MAX_PENDING_SECONDS = 60  # An event's class is final when its track ends, or after this long.


class Event(NamedTuple):
    """A line crossing, or an entry to or exit from a zone."""

    frame: int  # from 0
    time: float  # in seconds
    region: str  # "line 1", "zone 1", ...
    event: str  # for a line, "up", "down", "left" or "right"; for a zone, "enter" or "exit"
    track_id: int
    label: str
    dwell_seconds: float | None  # of an exit


@dataclass
class _RegionCounter:
    """`counts` has the events so far, by (event, label). An event moves to another label if its track's does."""

    name: str
    counts: Counter[tuple[str, int]] = field(default_factory=Counter, init=False)

    def get_class_counts(self, event: str, classes: Sequence[str]) -> dict[str, int]:
        return {classes[label]: total for (name, label), total in self.counts.most_common() if name == event and total}


@dataclass
class _LineCounter(_RegionCounter):
    line: Line
    _states: dict[Track, BoundaryState] = field(default_factory=dict)
    # The track's last position that was not exactly on the line, and whether it last crossed between the end points.
    _last_steps: dict[Track, tuple[Observation, bool]] = field(default_factory=dict)

    def update_track(self, track: Track, observation: Observation) -> str | None:
        """Return the direction of a crossing, or None."""
        distance = self.line.compute_distance(observation)
        if distance == 0:
            return None
        state = self._states.setdefault(track, BoundaryState(is_positive=distance > 0, is_armed=False))
        previous, is_within_segment = self._last_steps.get(track, (observation, False))
        if self.line.compute_distance(previous) * distance < 0:
            is_within_segment = self.line.intersects_step(previous, observation)
        self._last_steps[track] = observation, is_within_segment
        has_crossed = state.update_side(distance, self.line.compute_margin(observation))
        return self.line.directions[state.is_positive] if has_crossed and is_within_segment else None

    def remove_track(self, track: Track) -> None:
        self._states.pop(track, None)
        self._last_steps.pop(track, None)

    def to_json(self, classes: Sequence[str]) -> dict[str, Any]:
        crossings = {direction: self.get_class_counts(direction, classes) for direction in self.line.directions}
        return {"points": self.line.points.tolist(), "crossings": crossings}


@dataclass
class _ZoneCounter(_RegionCounter):
    zone: Zone
    _states: dict[Track, BoundaryState] = field(default_factory=dict)
    _entry_times: dict[Track, float] = field(default_factory=dict)  # of the tracks that are inside
    _completed_dwell_seconds: float = 0
    _max_completed_dwell_seconds: float = 0
    _entry_count: int = 0

    def update_track(self, track: Track, observation: Observation) -> tuple[str, float | None] | None:
        """Return the event and the dwell time of an entry or exit, or None."""
        state = self._states.setdefault(track, BoundaryState(is_positive=False, is_armed=True))
        if not state.update_side(self.zone.compute_distance(observation), self.zone.compute_margin(observation)):
            return None
        if not state.is_positive:
            return "exit", self._end_visit(track, observation.time)
        self._entry_times[track] = observation.time
        self._entry_count += 1
        return "enter", None

    def remove_track(self, track: Track) -> float | None:
        """Return the dwell time if the track ended inside the zone."""
        self._states.pop(track, None)
        return self._end_visit(track, track.last_observation.time) if track in self._entry_times else None

    def _end_visit(self, track: Track, time: float) -> float:
        dwell_seconds = time - self._entry_times.pop(track)
        self._completed_dwell_seconds += dwell_seconds
        self._max_completed_dwell_seconds = max(self._max_completed_dwell_seconds, dwell_seconds)
        return dwell_seconds

    def to_json(self, classes: Sequence[str]) -> dict[str, Any]:
        open_seconds = [track.last_observation.time - time for track, time in self._entry_times.items()]
        total_seconds = self._completed_dwell_seconds + sum(open_seconds)
        return {
            "points": self.zone.points.tolist(),
            "occupancy": dict(Counter(classes[track.label] for track in self._entry_times)),
            "entries": self.get_class_counts("enter", classes),
            "mean_dwell_seconds": round(total_seconds / max(self._entry_count, 1), 3),
            "max_dwell_seconds": round(max([self._max_completed_dwell_seconds, *open_seconds]), 3),
        }


@dataclass
class _PendingEvent:
    counter: _RegionCounter
    event: str
    track: Track
    observation: Observation
    label: int  # under which `counter` has counted it
    dwell_seconds: float | None


class EventCounter:
    """Counts the events of confirmed tracks. It holds each event until the class of its track is final."""

    def __init__(self, lines: Sequence[Line], zones: Sequence[Zone]) -> None:
        self._line_counters = [_LineCounter(f"line {number}", line) for number, line in enumerate(lines, 1)]
        self._zone_counters = [_ZoneCounter(f"zone {number}", zone) for number, zone in enumerate(zones, 1)]
        self._pending_events: list[tuple[float, int, _PendingEvent]] = []  # a heap by time, then by arrival
        self._event_count = 0

    def update_track(self, track: Track, observation: Observation) -> None:
        """Move `track` to `observation`."""
        for line_counter in self._line_counters:
            direction = line_counter.update_track(track, observation)
            if direction is not None:
                self._add_event(line_counter, track, observation, direction)
        for zone_counter in self._zone_counters:
            transition = zone_counter.update_track(track, observation)
            if transition is not None:
                self._add_event(zone_counter, track, observation, *transition)

    def remove_tracks(self, tracks: Iterable[Track]) -> None:
        """Forget ended tracks. One that is inside a zone exits it at its last observation."""
        for track in tracks:
            for line_counter in self._line_counters:
                line_counter.remove_track(track)
            for zone_counter in self._zone_counters:
                dwell_seconds = zone_counter.remove_track(track)
                if dwell_seconds is not None:
                    self._add_event(zone_counter, track, track.last_observation, "exit", dwell_seconds)

    def pop_final_events(self, time: float, classes: Sequence[str]) -> list[Event]:
        """Update the labels of the pending events, then remove and return the final ones in chronological order."""
        for _, _, pending in self._pending_events:
            if pending.label != pending.track.label:
                pending.counter.counts[pending.event, pending.label] -= 1
                pending.label = pending.track.label
                pending.counter.counts[pending.event, pending.label] += 1
        events = []
        while self._pending_events:
            event_time, _, pending = self._pending_events[0]
            if not pending.track.has_ended and time - event_time < MAX_PENDING_SECONDS:
                break
            heapq.heappop(self._pending_events)
            events.append(
                Event(
                    frame=pending.observation.frame,
                    time=round(event_time, 4),
                    region=pending.counter.name,
                    event=pending.event,
                    track_id=pending.track.id,
                    label=classes[pending.label],
                    dwell_seconds=None if pending.dwell_seconds is None else round(pending.dwell_seconds, 4),
                )
            )
        return events

    def to_json(self, classes: Sequence[str]) -> dict[str, Any]:
        """Return the running totals of each line and zone."""
        return {
            "lines": [counter.to_json(classes) for counter in self._line_counters],
            "zones": [counter.to_json(classes) for counter in self._zone_counters],
        }

    def warn_of_unreachable_regions(self, width: int, height: int) -> None:
        """Warn of each region that is outside a frame of this size, or looks like normalized coordinates."""
        regions = [(counter.name, counter.line.points) for counter in self._line_counters]
        regions += [(counter.name, counter.zone.points) for counter in self._zone_counters]
        for name, points in regions:
            if (points.min(0) >= (width, height)).any() or (points.max(0) <= 0).any() or points.max() <= 1:
                log.warning("Nothing can reach %s: coordinates are pixels of the %d × %d frame.", name, width, height)

    def _add_event(
        self,
        counter: _RegionCounter,
        track: Track,
        observation: Observation,
        event: str,
        dwell_seconds: float | None = None,
    ) -> None:
        counter.counts[event, track.label] += 1
        pending = _PendingEvent(counter, event, track, observation, track.label, dwell_seconds)
        heapq.heappush(self._pending_events, (observation.time, self._event_count, pending))
        self._event_count += 1
