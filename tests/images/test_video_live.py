import math
import threading
import time
import traceback
from contextlib import closing
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest

from boxwright import BoxwrightError
from boxwright.images.video_live import parse_live_source
from support.streams import FRAME_RATE, PASSWORD, FileHandler, MjpegHandler, RtspHandler, serve_stream
from support.videos import create_video_image, write_video

LIVE_HANDLERS = [MjpegHandler, RtspHandler]


def wait_until(predicate, timeout=20):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_until_error(source):
    frames = []
    with pytest.raises(BoxwrightError) as error_info:
        frames.extend(source.read_frames())
    return frames, error_info.value


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (0, "camera 0"),
        ("2", "camera 2"),
        ("rtsp://camera/live", "rtsp://camera/live"),
        ("RTSP://admin:s3cret@camera:554/live", "rtsp://***@camera:554/live"),
        (Path("rtsp://admin:s3cret@camera/live"), "rtsp://***@camera/live"),
        ("rtsp://admin:s3@c/r#e?t@camera/live", "rtsp://***@camera/live"),
        ("http://camera/a.cgi?user=admin&pwd=s3cret&rate=5", "http://camera/a.cgi?user=admin&pwd=***&rate=5"),
        ("rtsp://camera/user=admin_password=s3cret_channel=1", "rtsp://camera/user=admin_password=***"),
        ("http://camera/a?password=s3@cret", "http://***@"),
    ],
)
def test_live_source_name_has_no_password(source, expected):
    assert parse_live_source(source).name == expected


def test_live_source_repr_has_no_password():
    assert PASSWORD not in repr(parse_live_source(f"rtsp://admin:{PASSWORD}@camera/live"))


@pytest.mark.parametrize("source", ["clip.mp4", r"C:\videos\clip.mp4", "0", Path("1")])
def test_parse_live_source_ignores_paths(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("0").mkdir()
    assert parse_live_source(source) is None


def test_parse_live_source_rejects_unknown_scheme_without_password():
    with pytest.raises(BoxwrightError, match=r"Cannot read rstp://\*\*\*@camera: the URL schemes are"):
        parse_live_source(f"rstp://admin:{PASSWORD}@camera")


@pytest.mark.parametrize("handler_type", LIVE_HANDLERS)
def test_live_source_decodes_frames(handler_type):
    with serve_stream(handler_type) as server, closing(parse_live_source(server.url).read_frames()) as frames:
        pixels = next(frames).pixels
    assert np.abs(pixels.astype(int) - create_video_image()).mean() < 12


@pytest.mark.parametrize("handler_type", LIVE_HANDLERS)
def test_live_source_drops_frames_of_slow_consumer(handler_type):
    with serve_stream(handler_type) as server, closing(parse_live_source(server.url).read_frames()) as frames:
        next(frames)
        expected_index = server.sent_count + 5
        wait_until(lambda: server.sent_count > expected_index + FRAME_RATE // 2)
        assert next(frames).frame_index >= expected_index


@pytest.mark.parametrize("handler_type", LIVE_HANDLERS)
def test_live_source_reconnects_with_increasing_indices_and_times(handler_type):
    with serve_stream(handler_type, [5, math.inf]) as server:
        frames = []
        for frame in parse_live_source(server.url).read_frames():
            frames.append(frame)
            if frame.frame_index > 8:
                break
    assert (np.diff([(frame.frame_index, frame.time) for frame in frames], axis=0) > 0).all()


def test_live_source_doubles_backoff_until_reconnect_timeout(caplog):
    with serve_stream(frame_counts=[3]) as server:
        _, error = read_until_error(parse_live_source(server.url, reconnect_timeout=1.5))
    assert "reconnect_timeout=1.5" in str(error)
    assert [record.args[1] for record in caplog.records[:2]] == [0.25, 0.5]
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize("handler_type", LIVE_HANDLERS)
def test_live_source_times_out_on_stalled_stream(handler_type):
    with serve_stream(handler_type, [30], stalls=True) as server:
        _, error = read_until_error(parse_live_source(server.url, read_timeout=1, reconnect_timeout=0))
    assert "read_timeout=1" in str(error)


@pytest.mark.parametrize("handler_type", LIVE_HANDLERS)
def test_live_source_reports_wrong_password_without_it(handler_type):
    with serve_stream(handler_type) as server:
        _, error = read_until_error(parse_live_source(server.url.replace(PASSWORD, PASSWORD[::-1])))
    assert "401" in str(error)
    assert PASSWORD[::-1] not in "".join(traceback.format_exception(error))


def test_live_source_rejects_web_page():
    with serve_stream(FileHandler, content=b"<html>Log in</html>") as server:
        _, error = read_until_error(parse_live_source(server.url))
    assert "not a video stream" in str(error)


@pytest.mark.parametrize("suffix", [".mkv", ".ts"])
def test_video_file_url_yields_every_frame_and_ends(tmp_path, suffix):
    content = write_video(tmp_path / f"clip{suffix}", range(12)).read_bytes()
    with serve_stream(FileHandler, content=content) as server:
        frames = list(parse_live_source(server.url).read_frames())
    assert [frame.frame_index for frame in frames] == list(range(12))


class FakeCapture:
    """A `cv2.VideoCapture` with a blue image at index 0."""

    released = threading.Event()

    def __init__(self, index):
        self.index = index

    def isOpened(self):
        return self.index == 0

    def get(self, property_id):
        return 0

    def read(self):
        time.sleep(0.002)
        return True, np.full((8, 8, 3), (255, 0, 0), np.uint8)

    def release(self):
        self.released.set()


def test_camera_yields_rgb_frames_at_stride_and_is_released(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", FakeCapture)
    with closing(parse_live_source(0).read_frames(stride=3)) as frames:
        actual = [(frame.frame_index % 3, frame.pixels[0, 0].tolist()) for frame in islice(frames, 3)]
    assert actual == [(0, [0, 0, 255])] * 3
    assert FakeCapture.released.wait(20)


def test_camera_reports_missing_device(monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", FakeCapture)
    with pytest.raises(BoxwrightError, match="Cannot open camera 1"):
        next(parse_live_source(1).read_frames())
