"""Tracks as MOTChallenge rows, with short gaps filled by linear interpolation."""

from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.inference.detections import Detections

MAX_GAP_SECONDS = 1.5
INTERPOLATED_SCORE = 0.0


class _BufferedFrame(NamedTuple):
    frame_index: int
    time: float
    rows: dict[int, tuple[NDArray[np.floating], float]]  # the box and the score, by track id


class MotEncoder:
    """Holds each frame for `MAX_GAP_SECONDS`, in case a track that is missing from it reappears."""

    def __init__(self) -> None:
        self._frames: deque[_BufferedFrame] = deque()

    def add_frame(self, frame_index: int, time: float, detections: Detections) -> bytes:
        """Add tracked detections, and return the rows of the earlier frames that are now final."""
        content = b""
        while self._frames and time - self._frames[0].time > MAX_GAP_SECONDS:
            content += _encode_frame(self._frames.popleft())
        frame = _BufferedFrame(frame_index, time, {})
        assert detections.track_ids is not None
        for track_id, box, score in zip(
            detections.track_ids.tolist(), detections.boxes, detections.scores, strict=True
        ):
            frame.rows[track_id] = box, float(score)
            self._fill_gap(track_id, frame)
        self._frames.append(frame)
        return content

    def flush_frames(self) -> bytes:
        """Return the rows of all remaining frames."""
        content = b"".join(map(_encode_frame, self._frames))
        self._frames.clear()
        return content

    def _fill_gap(self, track_id: int, end_frame: _BufferedFrame) -> None:
        gap_frames: list[_BufferedFrame] = []
        for start_frame in reversed(self._frames):
            if track_id in start_frame.rows:
                break
            gap_frames.append(start_frame)
        else:
            return
        start_box, _ = start_frame.rows[track_id]
        end_box, _ = end_frame.rows[track_id]
        for frame in gap_frames:
            fraction = float(np.interp(frame.time, (start_frame.time, end_frame.time), (0, 1)))
            frame.rows[track_id] = start_box + fraction * (end_box - start_box), INTERPOLATED_SCORE


def _encode_frame(frame: _BufferedFrame) -> bytes:
    """Each row is the frame from 1, id, left, top, width, height, score, and -1 for each world coordinate."""
    return "".join(
        f"{frame.frame_index + 1},{track_id},{x1:.2f},{y1:.2f},{x2 - x1:.2f},{y2 - y1:.2f},{score:.5f},-1,-1,-1\n"
        for track_id, ((x1, y1, x2, y2), score) in sorted(frame.rows.items())
    ).encode()
