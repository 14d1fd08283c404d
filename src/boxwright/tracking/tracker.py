"""`Tracker`: from the detections of consecutive frames to track ids, and to counts."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.geometry import area, centres, iou, nms
from boxwright.images.sources import ImageSource
from boxwright.images.video import DEFAULT_FRAME_RATE
from boxwright.inference.detections import Detections
from boxwright.inference.detector import Detector
from boxwright.tracking.association import UNMATCHED, match_detections
from boxwright.tracking.counting import Event, EventCounter
from boxwright.tracking.drawing import draw_tracking_overlay
from boxwright.tracking.kalman import BoxFilters
from boxwright.tracking.regions import Coordinates, Line, Zone
from boxwright.tracking.tracks import Observation, Track
from boxwright.validation import require_between, require_extra

DEFAULT_SCORE_THRESHOLD = 0.25  # without a model card
LOW_SCORE_FRACTION = 0.3  # of the threshold: a lower-scoring detection is ignored
MAX_LOW_SCORE_COUNT = 300  # per frame; bounds the cost matrix where the threshold is near 0
DUPLICATE_IOU = 0.7  # Boxes that overlap more are one object, reported under several classes.
DEFAULT_MAX_AGE = 1.5
MIN_FRAME_RATE = 1e-6
MAX_FRAME_RATE = 10_000
LONG_INTERVAL_SECONDS = 0.09  # At lower frame rates, waiting for a third detection costs too much of a track.
MAX_TENTATIVE_MISS_COUNT = 2
MIN_AGE_IN_INTERVALS = 2.5  # In a time-lapse video, a track survives one missed frame even beyond `max_age`.


class Tracker:
    """Assigns track ids to the detections of one video, and counts the tracks that cross `lines` or visit `zones`.

    Only a detection at or above the score threshold confirms a track. One down to `min_score` continues it, so
    call the detector with `score=tracker.min_score`. The threshold is `score`, or else each class's own in the card of
    `detector`. A track ends after `max_age` seconds without a detection. `fps` is for frames without a time.
    """

    def __init__(
        self,
        detector: Detector | None = None,
        *,
        lines: Iterable[Coordinates] = (),
        zones: Iterable[Coordinates] = (),
        score: float | None = None,
        max_age: float = DEFAULT_MAX_AGE,
        fps: float = DEFAULT_FRAME_RATE,
    ) -> None:
        require_extra("video", "scipy")
        require_between("score", score, 0, math.inf)
        require_between("max_age", max_age, 0, math.inf)
        require_between("fps", fps, MIN_FRAME_RATE, MAX_FRAME_RATE)
        if detector is None:
            self._score_thresholds = np.array([DEFAULT_SCORE_THRESHOLD if score is None else score], np.float32)
        elif isinstance(detector, Detector):
            self._score_thresholds = detector.resolve_score_thresholds(score)
        else:
            raise BoxwrightError(f"Tracker() takes a Detector from boxwright.load(), not {type(detector).__name__}.")
        self.min_score = LOW_SCORE_FRACTION * float(self._score_thresholds.min())
        self.frame_count = 0  # of calls to `update`
        self.track_count = 0  # of confirmed tracks so far, which is also the highest id
        self.events: list[Event] = []  # those that the last `update` or `finish` made final
        self._max_age = max_age
        self._frame_seconds = 1 / fps
        self._counter = EventCounter(list(map(Line.from_coordinates, lines)), list(map(Zone.from_coordinates, zones)))
        self._filters = BoxFilters()
        self._tracks: list[Track] = []  # in the order of `_filters`
        self._classes: tuple[str, ...] = () if detector is None else detector.classes
        self._time = 0.0
        self._previous_interval: float | None = None

    def update(self, detections: Detections, time: float | None = None) -> Detections:
        """Return those `detections` of the next frame that belong to a track, with `track_ids` and voted `labels`.

        Call it for every frame, even an empty one. `time` is in seconds, and defaults to `detections.time`, or else to
        `1 / fps` after the previous frame.
        """
        if not isinstance(detections, Detections):
            raise BoxwrightError(f"update() takes boxwright.Detections, not {type(detections).__qualname__}.")
        self._advance_time(detections.time if time is None else time)
        is_first_frame = self.frame_count == 0
        frame_index = self.frame_count if detections.frame is None else detections.frame
        self.frame_count += 1
        self._classes = detections.classes
        if is_first_frame:
            self._counter.warn_of_unreachable_regions(detections.width, detections.height)

        candidates = self._select_candidates(detections)
        is_confident = candidates.scores >= self._get_thresholds(candidates)
        tracks_by_index = self._assign_tracks(candidates, is_confident, frame_index)
        confirmation_count = self._get_confirmation_count()
        for track in tracks_by_index.values():
            if not track.id and track.confident_count >= confirmation_count:
                self.track_count += 1
                track.id = self.track_count
                self._counter.update_track(track, track.first_observation)
            if track.id:
                self._counter.update_track(track, track.last_observation)
        self._end_tracks(self._find_lost_tracks(detections))
        self.events = self._counter.pop_final_events(self._time, self._classes)

        indices = sorted(index for index, track in tracks_by_index.items() if track.id)
        return replace(
            candidates[np.array(indices, np.intp)],
            labels=np.array([tracks_by_index[index].label for index in indices], np.int64),
            track_ids=np.array([tracks_by_index[index].id for index in indices], np.int64),
        )

    def finish(self) -> None:
        """End all tracks, so that `events` holds the remaining events. Call it after the last frame."""
        self._end_tracks([True] * len(self._tracks))
        self.events = self._counter.pop_final_events(self._time, self._classes)

    def get_counts(self) -> dict[str, Any]:
        """Return the running totals by class, under "lines" and "zones"."""
        return self._counter.to_json(self._classes)

    def get_summary(self) -> dict[str, Any]:
        """Return the totals of `get_counts`, with "frame_count" and "track_count"."""
        return {"frame_count": self.frame_count, "track_count": self.track_count, **self.get_counts()}

    def draw(self, detections: Detections, image: ImageSource | None = None) -> Image.Image:
        """Return the frame of the last `update`'s result, or `image`, with ids, trails, regions and running totals."""
        tracks = [track for track in self._tracks if track.id and not track.miss_count]
        return draw_tracking_overlay(detections.draw(image), tracks, self.get_counts())

    def _advance_time(self, time: float | None) -> None:
        """End the tracks that are too old at `time`, and predict the others."""
        if time is None:
            time = self._time + self._frame_seconds if self.frame_count else 0
        if not math.isfinite(time) or (self.frame_count and time < self._time):
            raise BoxwrightError(
                f"{format_parameter('time', time)} is not valid: it must be finite and at least that of the previous "
                f"frame, {self._time:g}. Use a new Tracker for each video."
            )
        if self.frame_count:
            interval = time - self._time
            usual_interval = interval if self._previous_interval is None else self._previous_interval
            max_age = max(self._max_age, MIN_AGE_IN_INTERVALS * usual_interval)
            self._end_tracks([time - track.last_observation.time > max_age for track in self._tracks])
            self._filters.predict_boxes(interval)
            self._previous_interval = interval
        self._time = float(time)

    def _get_confirmation_count(self) -> int:
        """Return the number of confident detections that confirm a tentative track."""
        if self._previous_interval is None:  # The objects of the first frame get their ids at once.
            return 1
        return 2 if self._previous_interval >= LONG_INTERVAL_SECONDS else 3

    def _get_thresholds(self, detections: Detections) -> NDArray[np.float32]:
        return self._score_thresholds.take(detections.labels, mode="clip")  # One threshold applies to all labels.

    def _select_candidates(self, detections: Detections) -> Detections:
        """Drop invalid, low-scoring and duplicate boxes."""
        thresholds = self._get_thresholds(detections)
        is_valid = np.isfinite(detections.boxes).all(1) & (area(detections.boxes) > 0)
        indices = np.flatnonzero(is_valid & (detections.scores >= LOW_SCORE_FRACTION * thresholds))
        is_confident = detections.scores >= thresholds
        # With per-class thresholds, a confident box must not be suppressed by one that is not.
        priorities = detections.scores + is_confident
        kept = indices[nms(detections.boxes[indices], priorities[indices], DUPLICATE_IOU)]
        kept = kept[: np.count_nonzero(is_confident[kept]) + MAX_LOW_SCORE_COUNT]
        # Confident boxes of one class have passed the detector's NMS, so they are different objects.
        suppressed = np.setdiff1d(indices[is_confident[indices]], kept)
        if len(suppressed):
            suppressors = kept[iou(detections.boxes[suppressed, None], detections.boxes[None, kept]).argmax(1)]
            kept = np.append(kept, suppressed[detections.labels[suppressed] == detections.labels[suppressors]])
        return detections[np.sort(kept)]

    def _assign_tracks(
        self, candidates: Detections, is_confident: NDArray[np.bool_], frame_index: int
    ) -> dict[int, Track]:
        """Continue or start a track with each candidate that can have one, and return them by candidate index."""
        boxes = candidates.boxes.astype(np.float64)
        track_labels = np.array([track.label for track in self._tracks], np.int64)
        matches = match_detections(
            self._filters,
            boxes,
            is_confirmed=np.array([track.id > 0 for track in self._tracks], bool),
            is_confident=is_confident,
            is_same_class=track_labels[:, None] == candidates.labels,
        )
        matched_indices = np.flatnonzero(matches != UNMATCHED)
        self._filters.correct_boxes(matched_indices, boxes[matches[matched_indices]])
        tracks_by_index = {int(matches[index]): self._tracks[index] for index in matched_indices}
        for track in self._tracks:
            track.miss_count += 1

        # A low-scoring detection also starts a tentative track, so that a crossing before its confirmation counts.
        new_indices = [index for index in range(len(candidates)) if index not in tracks_by_index]
        self._filters.add_boxes(boxes[new_indices])
        for index in [*tracks_by_index, *new_indices]:
            observation = Observation(frame_index, self._time, tuple(boxes[index].tolist()))
            label = int(candidates.labels[index])
            if index not in tracks_by_index:
                tracks_by_index[index] = Track(observation, observation, label)
                self._tracks.append(tracks_by_index[index])
            score = float(candidates.scores[index])
            tracks_by_index[index].add_observation(observation, label, score, bool(is_confident[index]))
        return tracks_by_index

    def _find_lost_tracks(self, detections: Detections) -> list[bool]:
        """Return whether each track is tentative and missed too often, or is predicted to have left the frame."""

        def is_in_frame(x: float, y: float) -> bool:
            return 0 <= x <= detections.width and 0 <= y <= detections.height

        is_lost = []
        for track, center in zip(self._tracks, centres(self._filters.boxes).tolist(), strict=True):
            has_left = track.miss_count > 0 and is_in_frame(*track.last_observation.center) and not is_in_frame(*center)
            is_lost.append(has_left or (not track.id and track.miss_count > MAX_TENTATIVE_MISS_COUNT))
        return is_lost

    def _end_tracks(self, has_ended: list[bool]) -> None:
        for track, has_track_ended in zip(self._tracks, has_ended, strict=True):
            track.has_ended = has_track_ended
        self._counter.remove_tracks(track for track in self._tracks if track.has_ended)
        self._filters.keep_filters(~np.array(has_ended, bool))
        self._tracks = [track for track in self._tracks if not track.has_ended]
