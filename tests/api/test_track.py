import csv
import json
import math
import signal
import subprocess
import sys
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from PIL import ImageChops
from typer.testing import CliRunner

import boxwright
from boxwright import BoxwrightError
from boxwright.cli import app
from boxwright.images.video import read_frames
from support.output_files import SAVED_RUN_DIRECTORY, read_visible_files
from support.streams import PASSWORD, RtspHandler, serve_stream
from support.videos import create_video_image, truncate_file, write_video

FRAME_COUNT = 12


@pytest.fixture(scope="module")
def detector():
    return boxwright.load(SAVED_RUN_DIRECTORY, precision="float32", threads=1)


@pytest.fixture(scope="module")
def frame_directory(tmp_path_factory):
    """Shapes that move right by 2 pixels per frame, in files whose names are not padded."""
    directory = tmp_path_factory.mktemp("frames")
    for index in range(FRAME_COUNT):
        ImageChops.offset(create_video_image(), 2 * index, 0).save(directory / f"frame{index}.png")
    return directory


@pytest.fixture
def video_path(tmp_path):
    return write_video(tmp_path / "clip.mp4", range(6))


def read_all_bytes(directory):
    return b"".join(path.name.encode() + path.read_bytes() for path in directory.rglob("*") if path.is_file())


def test_track_reads_directory_in_natural_order(detector, frame_directory):
    results = list(boxwright.track(frame_directory, detector, stride=2, fps=10))
    assert [result.time for result in results] == pytest.approx(np.arange(0, FRAME_COUNT, 2) / 10)
    expected = ImageChops.offset(create_video_image(), 2 * 10, 0)
    np.testing.assert_array_equal(results[-1].load_pixels(), expected)


def test_predict_reads_directory_in_natural_order(detector, frame_directory):
    expected = [str(frame_directory / f"frame{index}.png") for index in range(FRAME_COUNT)]
    assert [result.image for result in boxwright.predict(frame_directory, detector)] == expected


def test_track_skips_unreadable_frame(detector, tmp_path):
    for name in ("1.png", "3.png"):
        create_video_image().save(tmp_path / name)
    (tmp_path / "2.png").write_text("not an image")
    assert [result.frame for result in boxwright.track(tmp_path, detector)] == [0, 2]


def test_track_rejects_frames_of_different_sizes(detector, tmp_path):
    create_video_image().save(tmp_path / "1.png")
    create_video_image((64, 64)).save(tmp_path / "2.png")
    with pytest.raises(BoxwrightError, match=r"2\.png is 64 × 64"):
        list(boxwright.track(tmp_path, detector))


def test_track_writes_mot_rows(detector, video_path, tmp_path):
    results = list(boxwright.track(video_path, detector, out=tmp_path / "out"))
    expected = [
        (result.frame + 1, track_id, *box[:2], *(box[2:] - box[:2]), score, -1, -1, -1)
        for result in results
        for track_id, box, score in zip(result.track_ids, result.boxes, result.scores, strict=True)
    ]
    np.testing.assert_allclose(np.loadtxt(tmp_path / "out/tracks.txt", delimiter=","), sorted(expected), atol=0.01)


def test_track_command_reports_crossing_in_every_output(detector, frame_directory, tmp_path):
    x1, y1, x2, y2 = detector(frame_directory / "frame0.png").boxes[0]
    line_x = (x1 + x2) / 2 + 3
    line = f"{line_x},{(y1 + y2) / 2 - 8},{line_x},{(y1 + y2) / 2 + 8}"
    arguments = [frame_directory, "--model", SAVED_RUN_DIRECTORY, "--line", line, "--out", tmp_path, "--json"]
    result = CliRunner().invoke(app, ["track", *map(str, arguments)], catch_exceptions=False)
    records = list(map(json.loads, result.stdout.splitlines()))
    with (tmp_path / "events.csv").open(encoding="utf-8-sig") as file:
        [event] = csv.DictReader(file)
    assert records[-1]["lines"][0]["crossings"] == {"left": {}, "right": {event["label"]: 1}}
    assert json.loads((tmp_path / "summary.json").read_text())["lines"] == records[-1]["lines"]
    assert list(map(json.loads, (tmp_path / "tracks.jsonl").read_text().splitlines())) == records
    assert len(list(read_frames(tmp_path / "tracks.mp4"))) == FRAME_COUNT


def test_track_keeps_earlier_results_when_interrupted(detector, video_path, tmp_path):
    list(boxwright.track(video_path, detector, out=tmp_path / "out"))
    expected = read_visible_files(tmp_path / "out")
    with closing(boxwright.track(video_path, detector, out=tmp_path / "out", stride=2)) as run:
        next(run)
    assert read_visible_files(tmp_path / "out") == expected


def test_track_removes_stale_video(detector, video_path, tmp_path):
    for draw in (True, False):
        list(boxwright.track(video_path, detector, out=tmp_path / "out", draw=draw))
    assert not (tmp_path / "out/tracks.mp4").exists()


def test_track_refuses_results_of_another_source(detector, video_path, frame_directory, tmp_path):
    list(boxwright.track(video_path, detector, out=tmp_path / "out"))
    with pytest.raises(BoxwrightError, match="overwrite=True"):
        boxwright.track(frame_directory, detector, out=tmp_path / "out")


def test_track_saves_readable_frames_of_truncated_video(detector, tmp_path):
    path = truncate_file(write_video(tmp_path / "clip.mkv", range(30)))
    with pytest.raises(BoxwrightError, match="truncated"):
        list(boxwright.track(path, detector, out=tmp_path / "out"))
    assert json.loads((tmp_path / "out/summary.json").read_text())["frame_count"] > 0


@pytest.mark.parametrize(("function_name", "video_name"), [("track", "tracks.mp4"), ("predict", "live.mp4")])
def test_live_recording_is_replaced_only_with_overwrite(detector, tmp_path, function_name, video_name):
    def record_frames(frame_count, **options):
        with closing(getattr(boxwright, function_name)(server.url, detector, out=tmp_path, **options)) as results:
            list(islice(results, frame_count))

    with serve_stream(frame_counts=[math.inf] * 2) as server:
        record_frames(3)
        with pytest.raises(BoxwrightError, match="overwrite=True"):
            record_frames(1)
        record_frames(2, overwrite=True)
        with pytest.raises(BoxwrightError, match="Server Error"):
            record_frames(1, overwrite=True)
    assert len(list(read_frames(tmp_path / video_name))) == 2


def test_predict_rejects_live_source_among_others(detector, video_path):
    with pytest.raises(BoxwrightError, match="camera 0 is a live source"):
        boxwright.predict([video_path, "0"], detector)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
@pytest.mark.parametrize(("arguments", "video_name"), [(["track"], "tracks.mp4"), (["predict", "--csv"], "live.mp4")])
def test_command_ends_live_source_on_interrupt(tmp_path, set_signal_handler, arguments, video_name):
    set_signal_handler(
        signal.SIGINT, signal.default_int_handler
    )  # A background job ignores it, and so would the child.
    with serve_stream(RtspHandler) as server:
        command = [sys.executable, "-m", "boxwright", *arguments, server.url, "--json", "--out", tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            first_lines = b"".join(islice(process.stdout, 3))
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    assert len(list(read_frames(tmp_path / video_name))) >= 3
    assert list(tmp_path.glob("*.csv"))
    assert PASSWORD.encode() not in first_lines + stdout + stderr + read_all_bytes(tmp_path)


@pytest.mark.slow
def test_track_counts_cars_at_defaults(shared_data_directory):
    run = boxwright.track(shared_data_directory / "video/cars.mp4", lines=[(0, 216, 768, 216)], stride=3)
    for _ in run:
        pass
    crossings = run.tracker.get_counts()["lines"][0]["crossings"]
    assert {direction: sum(counts.values()) for direction, counts in crossings.items()} == {"up": 2, "down": 2}
