import io
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image

import boxwright
from boxwright.geometry import iou
from boxwright.images.video import read_frame
from support.photos import get_photo_path
from support.shapes import CLASS_NAMES, draw_shapes
from support.videos import write_video

CAT_PATH = get_photo_path("chelsea.png")
CAT_PIXELS = np.asarray(Image.open(CAT_PATH))


@pytest.fixture(scope="module")
def detector():
    return boxwright.load(precision="float32")


@pytest.fixture(scope="module")
def expected(detector):
    detections = detector(CAT_PATH)
    assert "cat" in detections.names
    return detections


@pytest.mark.parametrize("scale", [1, 8])
def test_detector_returns_boxes_in_original_pixels(trained_run_directory, tmp_path, scale):
    image, objects = draw_shapes(1000)
    image.resize((image.width * scale, image.height * scale)).save(tmp_path / "a.jpg")
    detections = boxwright.load(trained_run_directory, precision="float32")(tmp_path / "a.jpg", score=0.2)
    for label, box in objects:
        assert iou(detections[detections.names == CLASS_NAMES[label]].boxes, scale * np.float32(box)).max() > 0.6


def test_detector_gives_same_boxes_for_every_source_type_across_threads(detector, expected):
    content = CAT_PATH.read_bytes()
    sources = [CAT_PATH, str(CAT_PATH), Image.open(CAT_PATH), CAT_PIXELS, content, io.BytesIO(content)]
    with ThreadPoolExecutor(3) as executor:
        for detections in executor.map(detector, sources):
            np.testing.assert_allclose(detections.boxes, expected.boxes, atol=0.01)


@pytest.mark.parametrize("tile", [0, 512])
def test_detector_converts_bgr_array(detector, tile):
    frame = cv2.imread(CAT_PATH)
    reference = detector(CAT_PATH, tile=tile)
    (streamed,) = detector.stream([frame], channel_order="bgr", tile=tile)
    for detections in (detector(frame, channel_order="bgr", tile=tile), streamed):
        np.testing.assert_allclose(detections.scores, reference.scores, atol=1e-4)
        assert detections.draw() == detections.draw(frame) == reference.draw()


def test_detector_ignores_channel_order_for_files(detector, expected):
    assert detector(CAT_PATH, channel_order="bgr").draw(CAT_PIXELS) == expected.draw()


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (2, 3000)])
def test_detector_keeps_boxes_inside_extreme_shapes(detector, size):
    boxes = detector(Image.new("RGB", size), score=0).boxes
    assert len(boxes)
    assert boxes.min() >= 0
    assert (boxes[:, 2:] <= size).all()


@pytest.mark.parametrize("classes", ["cat", ["cat"], 7, [7], ["7"], np.array([7]), {"cat", 7}])
def test_detector_selects_classes_by_name_or_index(detector, classes):
    assert set(detector(CAT_PIXELS, score=0, classes=classes).names) == {"cat"}


@pytest.mark.parametrize("tile", [0, 512])
def test_detector_with_empty_classes_detects_nothing(detector, tile):
    assert detector(CAT_PIXELS, score=0, classes=[], tile=tile).boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["motorcycle"]}, "nearest names are: .*motorbike"),
        ({"classes": ["Cat"]}, "nearest names are: cat"),
        ({"classes": ["zzz"]}, "classes are: aeroplane"),
        ({"classes": [20]}, "0 to 19"),
        ({"classes": [-1]}, "0 to 19"),
        ({"score": 2}, "score=2"),
        ({"iou": -1}, "iou=-1"),
        ({"limit": -1}, "limit=-1"),
        ({"size": 4}, "size=4"),
        ({"tile": 4}, "tile=4"),
        ({"channel_order": "gbr"}, "channel_order='gbr'"),
    ],
)
def test_detector_rejects_invalid_option(detector, options, message):
    with pytest.raises(boxwright.BoxwrightError, match=message):
        detector(CAT_PIXELS, **options)


def test_draw_works_after_the_caller_drops_the_image(detector, expected):
    detections = detector(Image.open(CAT_PATH))
    assert detections.draw() == expected.draw()
    assert detections._repr_png_().startswith(b"\x89PNG")


def test_draw_rereads_evicted_video_frame(detector, tmp_path, monkeypatch):
    monkeypatch.setattr("boxwright.inference.retained_images.MAX_RETAINED_BYTES", 0)
    write_video(tmp_path / "a.mp4", range(4))
    results = list(boxwright.predict(tmp_path / "a.mp4", detector, score=1))
    assert sum(detections.get_source_image() is None for detections in results) >= 3
    for frame_index, detections in enumerate(results):
        np.testing.assert_array_equal(detections.draw(), read_frame(tmp_path / "a.mp4", frame_index))


def test_stream_is_lazy_and_ordered(detector):
    images = (np.zeros((20, width, 3), np.uint8) for width in itertools.count(20))
    results = itertools.islice(detector.stream(images, size=32), 5)
    assert [detections.width for detections in results] == [20, 21, 22, 23, 24]


def test_stream_copies_a_reused_buffer(detector):
    def generate_frames():
        buffer = np.zeros((20, 20, 3), np.uint8)
        for value in range(6):
            buffer[:] = value
            yield buffer

    results = list(detector.stream(generate_frames(), size=32))
    assert [detections.load_pixels().max() for detections in results] == list(range(6))


def test_stream_reports_unreadable_images_and_continues(detector):
    truncated = Image.open(io.BytesIO(CAT_PATH.read_bytes()[:50_000]))
    errors = []
    results = list(detector.stream([b"text", truncated, CAT_PATH], on_error=errors.append))
    assert [detections.image for detections in results] == [str(CAT_PATH)]
    assert len(errors) == 2


@pytest.mark.parametrize("source", [CAT_PATH, CAT_PIXELS, b"content"], ids=["path", "array", "bytes"])
def test_stream_rejects_single_image(detector, source):
    with pytest.raises(boxwright.BoxwrightError, match="iterable of images"):
        next(detector.stream(source))


def test_prediction_imports_no_pytorch_and_opens_no_connection(trained_run_directory, shapes_dataset, tmp_path):
    script = """
import glob, os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo", "os.fork") and os._exit(3))
import boxwright
dataset_directory, model_path, output_directory = sys.argv[1:]
assert boxwright.evaluate(dataset_directory, model_path)["AP50"] > 0.5
assert len(list(boxwright.predict(dataset_directory, out=output_directory))) == 80
assert "torch" not in sys.modules
# The audit hook cannot see a runtime's C++ code, but Linux lists its open sockets.
assert not [path for path in glob.glob("/proc/self/fd/*") if "socket:" in os.path.realpath(path)]
"""
    command = [sys.executable, "-c", script, shapes_dataset, trained_run_directory / "model.boxwright", tmp_path]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
