"""One connection to a camera or a network stream. `video_live` adds reconnection and frame dropping."""

from collections.abc import Generator
from itertools import count
from time import monotonic, sleep
from typing import Any, Protocol

import cv2
import numpy as np

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.images.video import DEFAULT_FRAME_RATE, DEMUXER_OPTIONS, Frame, decode_container
from boxwright.images.video_urls import redact_url
from boxwright.validation import require_extra

STREAM_OPTIONS = {
    "format_whitelist": f"{DEMUXER_OPTIONS['format_whitelist']},rtsp,hls,mpjpeg",
    "protocol_whitelist": "http,https,tcp,tls,udp,rtp,srtp,crypto",  # A playlist may not refer to local files.
    "analyzeduration": "500000",  # microseconds; the default delays the first frame by up to 5 s
    "fpsprobesize": "0",
}
RTSP_OPTIONS = {"rtsp_flags": "prefer_tcp"}  # UDP loses packets while the decoder is busy.


class Connection(Protocol):
    is_finite: bool  # True for a video file on a server, of which no frame may be dropped
    has_timestamps: bool  # If False, the `time` of a frame is meaningless.

    def read_frames(self, stride: int = 1) -> Generator[Frame]: ...

    def close(self) -> None: ...


class CameraConnection:
    """A local camera, opened by OpenCV at its default resolution."""

    is_finite = False
    has_timestamps = False

    def __init__(self, index: int) -> None:
        # Each of OpenCV's backends would print its own failure.
        log_level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        try:
            self._capture = cv2.VideoCapture(index)
        finally:
            cv2.utils.logging.setLogLevel(log_level)
        if not self._capture.isOpened():
            raise BoxwrightError(
                f"Cannot open camera {index}. Check that it is connected, that this program has permission to use it, "
                "and that no other program is using it."
            )

    def read_frames(self, stride: int = 1) -> Generator[Frame]:
        frame_rate = self._capture.get(cv2.CAP_PROP_FPS)
        duration = stride / (frame_rate if frame_rate > 0 else DEFAULT_FRAME_RATE)
        for frame_index in count():
            is_read, bgr_pixels = self._capture.read()
            if not is_read:
                return
            if frame_index % stride == 0:
                pixels = np.asarray(cv2.cvtColor(bgr_pixels, cv2.COLOR_BGR2RGB))
                yield Frame(frame_index=frame_index, time=0, duration=duration, progress=0, pixels=pixels)

    def close(self) -> None:
        self._capture.release()


class StreamConnection:
    """An RTSP or HTTP stream. FFmpeg's exceptions contain the URL with its password, so they are never chained."""

    def __init__(self, url: str, read_timeout: float) -> None:
        require_extra("video", "av")
        import av

        self._name = redact_url(url)
        self._read_timeout = read_timeout
        options = STREAM_OPTIONS | RTSP_OPTIONS if url.startswith("rtsp") else STREAM_OPTIONS
        try:
            self._container = av.open(url, container_options=options, timeout=read_timeout)
        except av.FFmpegError as error:
            raise self._translate_error(error) from None
        self._format_name = self._container.format.name
        self.has_timestamps = self._format_name != "mpjpeg"
        has_content_length = self.has_timestamps and self._format_name != "hls" and (self._container.size or 0) > 0
        self.is_finite = bool(self._container.duration) or has_content_length

    def read_frames(self, stride: int = 1) -> Generator[Frame]:
        import av

        # HLS delivers seconds of frames at once. Unless they are paced, all but the last would be dropped.
        needs_pacing = self._format_name == "hls" and not self.is_finite
        start_time = monotonic()
        try:
            for frame in decode_container(self._container, self._name, stride):
                delay = frame.time - (monotonic() - start_time)
                if needs_pacing and 0 < delay < self._read_timeout:
                    sleep(delay)
                yield frame
        except av.FFmpegError as error:
            raise self._translate_error(error) from None

    def close(self) -> None:
        self._container.close()

    def _translate_error(self, error: Any) -> BoxwrightError:
        import av

        if isinstance(error, av.ExitError):
            cause = f"it sent no video within {format_parameter('read_timeout', self._read_timeout)}"
        elif isinstance(error, av.InvalidDataError | av.ArgumentError):
            cause = "it is not a video stream of a supported format"
        else:
            cause = error.strerror
        return BoxwrightError(f"Cannot read {self._name}: {cause}. Check the URL and the server.")
