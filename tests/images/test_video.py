import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc

from boxwright import BoxwrightError
from boxwright.images.video import Frame, VideoWriter, read_frame, read_frames
from support.videos import create_video_image, truncate_file, write_video

FRAME_COUNT = 40
CONTAINERS = [
    ("clip.mkv", "mpeg4", None),
    ("clip.avi", "mpeg4", None),
    ("clip.wmv", "wmv2", None),
    ("clip.mp4", "mpeg4", {"movflags": "+faststart"}),
    ("fragmented.mp4", "mpeg4", {"movflags": "frag_keyframe+empty_moov"}),
    ("clip.flv", "flv", None),
    ("clip.ts", "mpeg4", None),
    ("clip.m2ts", "libx264", None),
]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_read_frames_applies_display_matrix(tmp_path, rotation, is_mirrored):
    path = write_video(tmp_path / "clip.mp4", range(2), rotation, is_mirrored=is_mirrored)
    expected = np.asarray(create_video_image(), float)
    errors = [np.abs(frame.pixels - expected).mean() for frame in read_frames(path)]
    assert errors == pytest.approx([0, 0], abs=4)


def write_video_with_corrupt_packet(path):
    write_video(path, range(FRAME_COUNT), codec="libx264")
    with av.open(str(path)) as container:
        packet = next(packet for packet in container.demux(video=0) if packet.pts * packet.time_base * 100 == 10)
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(b"\xff" * packet.size)
    return path


def test_read_frames_continues_after_corrupt_packet(tmp_path):
    frames = list(read_frames(write_video_with_corrupt_packet(tmp_path / "clip.mp4")))
    assert [frame.frame_index for frame in frames] == [index for index in range(FRAME_COUNT) if index != 10]


def test_read_frames_warns_of_corrupt_packet(tmp_path, caplog):
    list(read_frames(write_video_with_corrupt_packet(tmp_path / "clip.mp4")))
    assert "Skipped 1 corrupt packets" in caplog.text


@pytest.mark.parametrize(("name", "codec", "muxer_options"), CONTAINERS)
def test_read_frames_reads_complete_file(tmp_path, name, codec, muxer_options):
    path = write_video(tmp_path / name, range(FRAME_COUNT), codec=codec, muxer_options=muxer_options)
    assert len(list(read_frames(path))) == FRAME_COUNT


@pytest.mark.parametrize(("name", "codec", "muxer_options"), CONTAINERS)
def test_read_frames_raises_after_frames_of_truncated_file(tmp_path, name, codec, muxer_options):
    path = truncate_file(write_video(tmp_path / name, range(FRAME_COUNT), codec=codec, muxer_options=muxer_options))
    frames = []
    with pytest.raises(BoxwrightError, match="is truncated"):
        frames.extend(read_frames(path))
    assert 5 < len(frames) < FRAME_COUNT


def test_read_frames_accepts_live_recording_of_unknown_size(tmp_path):
    path = write_video(tmp_path / "clip.mkv", range(3), muxer_options={"live": "1"})
    assert len(list(read_frames(path))) == 3


def test_read_frames_ignores_vendor_trailer(tmp_path):
    path = write_video(tmp_path / "clip.mp4", range(3))
    path.write_bytes(path.read_bytes() + b"\x7f\x00\x00\x00SEFH vendor data")
    assert len(list(read_frames(path))) == 3


def test_read_frames_does_not_follow_disguised_playlist(tmp_path):
    write_video(tmp_path / "other.mp4", range(3))
    (tmp_path / "clip.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(BoxwrightError, match=r"Cannot read the video.*clip\.mp4"):
        list(read_frames(tmp_path / "clip.mp4"))


def test_read_frame_rejects_index_past_end(tmp_path):
    with pytest.raises(BoxwrightError, match="no frame 3"):
        read_frame(write_video(tmp_path / "clip.mp4", range(3)), 3)


def write_solid_video(path, color):
    writer = VideoWriter(path)
    writer.write_frame(Frame(0, time=0, duration=0.04, progress=0, pixels=np.full((32, 32, 3), color, np.uint8)))
    writer.close()
    with av.open(str(path)) as container:
        return next(container.decode(video=0))


def test_video_writer_tags_bt709(tmp_path):
    frame = write_solid_video(tmp_path / "red.mp4", (255, 0, 0))
    tags = frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range
    assert tags == (1, ColorPrimaries.BT709, ColorTrc.BT709, ColorRange.MPEG)


def test_video_writer_converts_with_bt709_matrix(tmp_path):
    luma = write_solid_video(tmp_path / "red.mp4", (255, 0, 0)).to_ndarray()[:32]
    assert luma.mean() == pytest.approx(16 + 219 * 0.2126, abs=1.5)


def test_video_writer_colors_survive_round_trip(tmp_path):
    write_solid_video(tmp_path / "green.mp4", (30, 200, 60))
    assert read_frame(tmp_path / "green.mp4", 0).mean((0, 1)) == pytest.approx((30, 200, 60), abs=3)
