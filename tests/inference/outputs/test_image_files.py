import av
import pytest
from PIL import Image

from support.output_files import read_results, write_images
from support.shapes import draw_shapes
from support.videos import truncate_file, write_video

TIMESTAMPS = [0, 4, 8, 30, 34, 50]


def decode_video(path):
    with av.open(path) as container:
        return container.streams.video[0].codec_context.name, list(container.decode(video=0))


def test_crops_have_size_of_their_boxes(tmp_path, predict_all):
    [detections] = predict_all(write_images(tmp_path / "images", ["a.png"]), crops=True)
    crop_paths = sorted((tmp_path / "out/a.png.crops").iterdir())
    assert len(crop_paths) == len(detections)
    assert Image.open(crop_paths[0]).size == pytest.approx(detections.boxes[0, 2:] - detections.boxes[0, :2], abs=2)


@pytest.mark.parametrize("width", [256, 1024])  # The network gets the larger one decoded at a quarter of its size.
def test_drawing_has_full_resolution(tmp_path, predict_all, width):
    draw_shapes(1002)[0].resize((width, width * 3 // 4)).save(tmp_path / "a.jpg")
    [detections] = predict_all(tmp_path / "a.jpg")
    detections.draw().save(tmp_path / "expected.jpg", quality=90)
    assert (tmp_path / "out/a.jpg").read_bytes() == (tmp_path / "expected.jpg").read_bytes()


def test_saved_results_hold_no_pixels(tmp_path, predict_all):
    [detections] = predict_all(write_images(tmp_path / "images", ["a.jpg"]))
    assert detections.get_source_image() == detections.image


@pytest.mark.parametrize("stride", [1, 2])
def test_video_outputs_keep_timestamps(tmp_path, predict_all, stride):
    predict_all(write_video(tmp_path / "clip.mp4", TIMESTAMPS), stride=stride)
    expected = [(index, timestamp / 100) for index, timestamp in enumerate(TIMESTAMPS)][::stride]
    assert [(result["frame"], result["time"]) for result in read_results(tmp_path / "out")] == expected
    _, frames = decode_video(tmp_path / "out/clip.mp4")
    assert [frame.time for frame in frames] == pytest.approx([time for _, time in expected])


def test_rotated_video_becomes_upright_h264(tmp_path, predict_all):
    results = predict_all(write_video(tmp_path / "clip.mp4", range(2), rotation=90, size=(255, 191)))
    assert (results[0].width, results[0].height) == (255, 191)
    codec_name, [frame, _] = decode_video(tmp_path / "out/clip.mp4")
    assert (codec_name, frame.format.name) == ("h264", "yuv420p")
    assert (frame.width, frame.height, frame.rotation) == (256, 192, 0)


def test_truncated_video_saves_every_readable_frame(tmp_path, predict_all):
    video_path = truncate_file(write_video(tmp_path / "clip.mkv", range(20)))
    errors = []
    results = predict_all(video_path, on_error=errors.append)
    readable_count = len(decode_video(video_path)[1])
    assert [len(results), len(decode_video(tmp_path / "out/clip.mkv.mp4")[1])] == [readable_count] * 2
    assert ["truncated" in str(error) for error in errors] == [True]
