"""Cameras and network streams. A thread reads them continuously, and the caller gets only the newest frame."""

import logging
import math
import os
import sys
import threading
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from time import monotonic

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.images.video import Frame
from boxwright.images.video_connections import CameraConnection, Connection, StreamConnection
from boxwright.images.video_urls import STREAM_SCHEMES, normalize_url, redact_url
from boxwright.validation import require_between

log = logging.getLogger(__name__)

DEFAULT_READ_TIMEOUT = 10.0
DEFAULT_RECONNECT_TIMEOUT = 60.0
MIN_READ_TIMEOUT = 0.1
MAX_READ_TIMEOUT = 3600
INITIAL_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 8
THREAD_JOIN_TIMEOUT = 1
POLL_INTERVAL_SECONDS = 0.2  # On Windows, Ctrl-C cannot interrupt a wait.
MAX_CAMERA_INDEX = 99  # OpenCV reads the hundreds as a backend.


@dataclass(frozen=True, kw_only=True)
class LiveSource:
    """A camera or a stream URL. Timeouts are in seconds."""

    address: int | str = field(repr=False)  # A URL may contain a password, so show `name` instead.
    read_timeout: float
    reconnect_timeout: float

    @property
    def name(self) -> str:
        """The text that identifies the source in messages and results."""
        return redact_url(self.address) if isinstance(self.address, str) else f"camera {self.address}"

    def connect(self) -> Connection:
        """Open the camera or the stream, or raise `BoxwrightError`."""
        if isinstance(self.address, int):
            return CameraConnection(self.address)
        return StreamConnection(self.address, self.read_timeout)

    def read_frames(self, stride: int = 1) -> Generator[Frame]:
        """Yield the newest of every `stride`-th frame. `frame_index` also counts the frames that were dropped.

        The URL of a video file is not live: all its frames are yielded, and then the generator ends.
        """
        connection = self.connect()
        if connection.is_finite:
            with closing(connection):
                yield from connection.read_frames(stride)
        else:
            with closing(_NewestFrameReader(self, connection, stride)) as reader:
                while True:
                    yield reader.wait_for_frame()


def parse_live_source(
    source: object, read_timeout: float = DEFAULT_READ_TIMEOUT, reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT
) -> LiveSource | None:
    """Return the live source of a camera index or a URL, or None for anything else, including an existing path."""
    require_between("read_timeout", read_timeout, MIN_READ_TIMEOUT, MAX_READ_TIMEOUT)
    require_between("reconnect_timeout", reconnect_timeout, 0, math.inf)
    address: int | str | None = None
    if isinstance(source, Integral):
        address = int(source)
    elif isinstance(source, str) and source.isdecimal():
        address = None if Path(source).exists() else int(source)
    elif isinstance(source, str | os.PathLike):
        address = normalize_url(os.fsdecode(source))
    if address is None:
        return None
    if isinstance(address, int) and not 0 <= address <= MAX_CAMERA_INDEX:
        raise BoxwrightError(f"{address} is neither an existing path nor a camera index from 0 to {MAX_CAMERA_INDEX}.")
    if isinstance(address, str) and address.partition(":")[0] not in STREAM_SCHEMES:
        raise BoxwrightError(f"Cannot read {redact_url(address)}: the URL schemes are {', '.join(STREAM_SCHEMES)}.")
    return LiveSource(address=address, read_timeout=read_timeout, reconnect_timeout=reconnect_timeout)


class _NewestFrameReader:
    """Reads frames on a thread, keeps only the last one, and reconnects with exponential backoff."""

    def __init__(self, source: LiveSource, connection: Connection, stride: int) -> None:
        self._source = source
        self._stride = stride
        self._condition = threading.Condition()
        self._stop_event = threading.Event()
        self._newest_frame: Frame | None = None
        self._error: Exception | None = None
        self._frame_count = 0
        self._time = 0.0  # of the last frame, since the first frame of the first connection
        self._last_arrival_time = monotonic()
        # It is a daemon thread because a blocked read cannot be canceled, and must not delay the process's exit.
        self._thread = threading.Thread(target=self._run_thread, args=(connection,), daemon=True)
        self._thread.start()

    def wait_for_frame(self) -> Frame:
        """Return a frame that has not been returned before, or raise the error that ended the thread."""
        # The thread gives up earlier, unless it is blocked in a camera driver, which takes no timeout.
        timeout = 2 * self._source.read_timeout + self._source.reconnect_timeout + MAX_BACKOFF_SECONDS
        with self._condition:
            while self._newest_frame is None:
                if self._error is not None:
                    raise self._error
                if monotonic() - self._last_arrival_time > timeout:
                    raise BoxwrightError(f"{self._source.name} sent no frame for {timeout:g} s. Check its connection.")
                self._condition.wait(POLL_INTERVAL_SECONDS)
            frame = self._newest_frame
            self._newest_frame = None
        return frame

    def close(self) -> None:
        """Stop the thread, which then closes its connection."""
        self._stop_event.set()
        if not sys.is_finalizing():  # A generator that is still referenced at exit is closed after threads stop.
            self._thread.join(THREAD_JOIN_TIMEOUT)

    def _run_thread(self, connection: Connection) -> None:
        try:
            self._read_with_reconnection(connection)
        except Exception as error:
            with self._condition:
                self._error = error
                self._condition.notify()

    def _read_with_reconnection(self, first_connection: Connection) -> None:
        connection: Connection | None = first_connection
        backoff_seconds = INITIAL_BACKOFF_SECONDS
        deadline = math.inf
        while not self._stop_event.is_set():
            previous_frame_count = self._frame_count
            try:
                self._publish_frames(connection or self._source.connect())
                return
            except BoxwrightError as error:
                if not self._frame_count:
                    raise
                failure = str(error)
            connection = None
            if self._frame_count > previous_frame_count:
                backoff_seconds = INITIAL_BACKOFF_SECONDS
                deadline = monotonic() + self._source.reconnect_timeout
            remaining_seconds = deadline - monotonic()
            if remaining_seconds <= 0:
                parameter = format_parameter("reconnect_timeout", self._source.reconnect_timeout)
                raise BoxwrightError(f"{failure} No frame arrived within {parameter}.")
            if not self._stop_event.is_set():
                log.warning("%s Reconnecting in %.2g s.", failure, min(backoff_seconds, remaining_seconds))
            self._stop_event.wait(min(backoff_seconds, remaining_seconds))
            backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)

    def _publish_frames(self, connection: Connection) -> None:
        """Read until `close` is called. Raises `BoxwrightError` if the connection fails or ends."""
        previous_timestamp = math.inf
        with closing(connection), closing(connection.read_frames()) as frames:
            for frame in frames:
                if self._stop_event.is_set():
                    return
                arrival_time = monotonic()
                interval = frame.time - previous_timestamp
                # Timestamps restart with each connection, and jump when a camera's clock is set.
                if not (connection.has_timestamps and 0 < interval < self._source.read_timeout):
                    interval = arrival_time - self._last_arrival_time
                previous_timestamp = frame.time
                self._last_arrival_time = arrival_time
                self._store_newest_frame(frame, interval)
        raise BoxwrightError(f"{self._source.name} stopped sending frames.")

    def _store_newest_frame(self, frame: Frame, interval: float) -> None:
        if self._frame_count:
            self._time += interval
        if self._frame_count % self._stride == 0:
            duration = frame.duration * self._stride
            with self._condition:
                self._newest_frame = frame._replace(frame_index=self._frame_count, time=self._time, duration=duration)
                self._condition.notify()
        self._frame_count += 1
