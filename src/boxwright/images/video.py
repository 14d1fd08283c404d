"""Video decoding to upright RGB frames, and H.264 encoding that keeps their timestamps."""

import heapq
import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from boxwright.errors import BoxwrightError
from boxwright.images.decoding import Pixels
from boxwright.images.video_containers import read_declared_size
from boxwright.validation import require_extra

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".flv", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts"}
)
# The whitelists keep FFmpeg from following a playlist that is disguised as a video.
DEMUXER_OPTIONS = {"format_whitelist": "mov,avi,matroska,asf,flv,mpeg,mpegts", "protocol_whitelist": "file"}
# Slower presets take as long as the default model does, and save only a third of the bytes.
ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23"}
MUXER_OPTIONS = {"movflags": "+faststart"}
OUTPUT_TIME_BASE = Fraction(1, 90_000)
DEFAULT_FRAME_RATE = 25
MAX_STRIDE = 1_000_000


class Frame(NamedTuple):
    """One decoded video frame."""

    frame_index: int  # from 0; frames skipped by the stride or lost to a corrupt packet are counted
    time: float  # seconds since the first frame
    duration: float  # nominal seconds until the next frame that is read
    progress: float  # fraction of the video's duration, or 0 if that is unknown
    pixels: Pixels


def is_video(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a supported video container."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_frames(path: Path, stride: int = 1) -> Generator[Frame]:
    """Yield every `stride`-th frame as a player displays it: rotated, mirrored, and with square pixels.

    Corrupt packets are skipped with a warning. A truncated file raises `BoxwrightError` after its readable frames.
    """
    require_extra("video", "av")
    import av

    try:
        with av.open(str(path.resolve()), container_options=DEMUXER_OPTIONS) as container:
            is_truncated = path.stat().st_size < read_declared_size(path)
            yield from decode_container(container, str(path), stride, is_truncated=is_truncated)
    except av.FFmpegError as error:
        raise BoxwrightError(f"Cannot read the video {path}: {error.strerror}. Remove or replace it.") from error


def read_frame(path: Path, frame_index: int) -> Pixels:
    """Return the pixels of one frame. This decodes all earlier frames, since seeking by index is not exact."""
    with closing(read_frames(path, stride=max(frame_index, 1))) as frames:
        for frame in frames:
            if frame.frame_index == frame_index:
                return frame.pixels
    raise BoxwrightError(f"{path} has no frame {frame_index}.")


def decode_container(container: Any, name: str, stride: int, *, is_truncated: bool = False) -> Iterator[Frame]:
    """Yield every `stride`-th frame of an open `av` container. `name` is for messages."""
    import av

    if not container.streams.video:
        raise BoxwrightError(f"{name} has no video stream. Remove or replace it.")
    stream = container.streams.video[0]
    reformatter = av.video.reformatter.VideoReformatter()
    frame_seconds = 1 / float(stream.average_rate or DEFAULT_FRAME_RATE)
    total_seconds = (container.duration or 0) / av.time_base
    start_time = None
    rotation = None
    for frame_index, frame in _decode_frames(container, stream, name, is_truncated):
        timestamp = frame_index * frame_seconds if frame.time is None else frame.time
        if start_time is None:
            start_time = timestamp
        if frame.rotation != rotation:  # Reading side data creates a reference cycle, so not for every frame.
            rotation = frame.rotation
            display_matrix = _read_display_matrix(frame)
        if frame_index % stride:
            continue
        width = round(frame.width * (stream.sample_aspect_ratio or 1))
        pixels = reformatter.reformat(frame, width, format="rgb24").to_ndarray()
        time = timestamp - start_time
        yield Frame(
            frame_index=frame_index,
            time=time,
            duration=stride * frame_seconds,
            progress=time / total_seconds if total_seconds else 0,
            pixels=_apply_display_matrix(pixels, display_matrix),
        )


def _decode_frames(container: Any, stream: Any, name: str, is_truncated: bool) -> Iterator[tuple[int, Any]]:
    """Yield (frame index, `av.VideoFrame`), skipping the packets that cannot be decoded."""
    import av

    decoded_count = 0
    corrupt_count = 0
    pending_lost_timestamps: list[int] = []  # a heap, because packets are not in display order
    is_last_packet_partial = False
    for packet in container.demux(stream):
        if packet.size:  # An empty packet flushes the decoder.
            is_last_packet_partial = packet.is_corrupt
        try:
            frames = packet.decode()
        except av.FFmpegError:
            corrupt_count += 1
            heapq.heappush(pending_lost_timestamps, packet.pts or 0)
            continue
        for frame in frames:
            while pending_lost_timestamps and (frame.pts is None or pending_lost_timestamps[0] < frame.pts):
                heapq.heappop(pending_lost_timestamps)
            lost_count = corrupt_count - len(pending_lost_timestamps)
            yield decoded_count + lost_count, frame
            decoded_count += 1

    if is_last_packet_partial or is_truncated:
        raise BoxwrightError(f"The video {name} is truncated: it ends after {decoded_count} frames. Copy it again.")
    if not decoded_count:
        raise BoxwrightError(f"{name} has no decodable frames. Remove or replace it.")
    if corrupt_count:
        log.warning("Skipped %d corrupt packets of %s; %d frames were decoded.", corrupt_count, name, decoded_count)


def _read_display_matrix(frame: Any) -> list[list[int]]:
    """Return the 2 × 2 matrix that maps a stored position, as the row vector (x, y), to its displayed position."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return [[1, 0], [0, 1]]
    return np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].tolist()


def _apply_display_matrix(pixels: Pixels, matrix: list[list[int]]) -> Pixels:
    """Apply the nearest combination of a quarter turn and a mirror."""
    (x_to_x, x_to_y), (y_to_x, y_to_y) = matrix
    if abs(x_to_y) > abs(x_to_x):
        pixels = pixels.transpose(1, 0, 2)
        x_scale, y_scale = y_to_x, x_to_y
    else:
        x_scale, y_scale = x_to_x, y_to_y
    if x_scale < 0:
        pixels = pixels[:, ::-1]
    if y_scale < 0:
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


class VideoWriter:
    """An H.264 MP4 encoder with BT.709 color tags. The file is created by the first frame, and plays once closed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._container: Any = None
        self._reformatter: Any = None
        self._stream: Any = None
        self._last_timestamp = -1  # in units of OUTPUT_TIME_BASE, like the duration
        self._frame_duration = 0

    def write_frame(self, frame: Frame) -> None:
        """Encode `frame.pixels` at `frame.time`."""
        import av

        # Browsers need 4:2:0 chroma subsampling, which needs an even width and height.
        height, width = frame.pixels.shape[:2]
        pixels = frame.pixels
        if height % 2 or width % 2:
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if self._stream is None:
            self._container = av.open(str(self._path.resolve()), "w", "mp4", container_options=MUXER_OPTIONS)
            self._reformatter = av.video.reformatter.VideoReformatter()
            self._stream = self._add_stream(pixels, frame.duration)
        codec = self._stream.codec_context
        # Without these arguments the conversion would use BT.601, and players assume BT.709 for HD video.
        yuv_frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            codec.width,
            codec.height,
            codec.pix_fmt,
            dst_colorspace="itu709",
            dst_color_range=codec.color_range,
        )
        self._last_timestamp = max(round(frame.time / OUTPUT_TIME_BASE), self._last_timestamp + 1)
        self._frame_duration = round(frame.duration / OUTPUT_TIME_BASE)
        yuv_frame.pts = self._last_timestamp
        yuv_frame.time_base = OUTPUT_TIME_BASE
        self._encode_frame(yuv_frame)

    def close(self) -> None:
        """Flush the encoder and write the container's index."""
        if self._stream is not None:
            with self._container:
                self._encode_frame(None)

    def _add_stream(self, pixels: Pixels, frame_seconds: float) -> Any:
        from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

        frame_rate = Fraction(1 / frame_seconds).limit_denominator(1001)
        stream = self._container.add_stream("libx264", frame_rate, ENCODER_OPTIONS)
        stream.time_base = OUTPUT_TIME_BASE
        codec = stream.codec_context
        codec.height, codec.width = pixels.shape[:2]
        codec.pix_fmt = "yuv420p"
        codec.time_base = OUTPUT_TIME_BASE
        codec.colorspace = Colorspace.ITU709
        codec.color_primaries = ColorPrimaries.BT709
        codec.color_trc = ColorTrc.BT709
        codec.color_range = ColorRange.MPEG
        return stream

    def _encode_frame(self, yuv_frame: Any) -> None:
        for packet in self._stream.encode(yuv_frame):
            packet.duration = self._frame_duration
            self._container.mux(packet)
