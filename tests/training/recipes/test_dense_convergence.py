"""The localizer, grid YOLO, the sliding window and OverFeat, from training to export."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import boxwright
from boxwright.geometry import iou
from boxwright.models.onnx_export import partition_network
from boxwright.models.torch_backend import create_torch_detector
from boxwright.training.stages import run_stages
from support.shapes import CLASS_NAMES, SMALL_SIZE_RANGE, draw_shapes, write_shapes
from support.training_launchers import SHORT_TRAINING_OPTIONS
from support.training_runs import build_run

pytestmark = [pytest.mark.slow, pytest.mark.extended]

TRAINING_OPTIONS = {
    "localizer": {"epochs": 12, "size": 128},
    "yolo-grid": {"epochs": 12, "size": 128, "options": {"grid": 3, "boxes": 2}},
    "sliding-window": {"epochs": 20, "size": 384},
    "overfeat": {"epochs": 15, "size": 320},
}
IMAGE, OBJECTS = draw_shapes(1002)


@pytest.fixture(scope="module")
def get_run(shapes_dataset, tmp_path_factory):
    @cache
    def train_family(family):
        directory = tmp_path_factory.mktemp(family)
        options = TRAINING_OPTIONS[family]
        boxwright.train(shapes_dataset, directory, family=family, preset="fast", device="cpu", **options)
        return directory

    return train_family


@pytest.fixture(scope="module")
def get_detector(get_run):
    return cache(lambda family: boxwright.load(get_run(family), precision="float32"))


@pytest.fixture(scope="module")
def get_export(get_run, tmp_path_factory):
    return cache(lambda family: boxwright.export(get_run(family), tmp_path_factory.mktemp("export") / "model.onnx"))


@pytest.fixture(scope="module")
def test_dataset(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("test"), range(1000, 1015))


@pytest.mark.parametrize("family", ["yolo-grid", "sliding-window", "overfeat"])
def test_dense_family_converges(get_run, test_dataset, family):
    assert boxwright.evaluate(test_dataset, get_run(family))["AP50"] > 0.7


def test_overfeat_detects_small_objects_by_default(tmp_path):
    data = write_shapes(tmp_path / "data", range(40), size_range=SMALL_SIZE_RANGE)
    recipe, context, state = build_run(data, tmp_path / "run", family="overfeat", size=None, epochs=10)
    run_stages(recipe, replace(context, val_samples=[]), state)
    detector = create_torch_detector(context.card, partition_network(state.network, separate_backbone=False))
    test_data = write_shapes(tmp_path / "test", range(1000, 1003), size_range=SMALL_SIZE_RANGE)
    assert boxwright.evaluate(test_data, detector)["AP50"] > 0.7


def test_localizer_detects_a_single_object(get_detector):
    is_true_positive = []
    for image, objects in map(draw_shapes, range(1000, 1080)):
        if len(objects) == 1:
            ((label, box),) = objects
            detections = get_detector("localizer")(image, score=0.01)
            assert len(detections) == 1
            is_true_positive.append(detections.labels[0] == label and iou(detections.boxes[0], np.array(box)) >= 0.5)
    assert np.mean(is_true_positive) > 0.7


def test_localizer_objectness_separates_objects_from_background(get_detector):
    image = next(image for image, objects in map(draw_shapes, range(1000, 1080)) if len(objects) == 1)
    detector = get_detector("localizer")
    assert detector.grid(image)[0, 0, 0] > 0.5
    assert detector.grid(Image.new("RGB", (256, 192), (60, 70, 50)))[0, 0, 0] < 0.5


@pytest.mark.parametrize(("family", "expected"), [("localizer", (1, 1, 8)), ("yolo-grid", (3, 3, 13))])
def test_grid_has_one_vector_per_cell(get_detector, family, expected):
    assert get_detector(family).grid(IMAGE).shape == expected


def test_grid_card_counts_cell_collisions(get_detector):
    assert get_detector("localizer").card.about["lost_objects"] > 0


@pytest.mark.parametrize("family", TRAINING_OPTIONS)
def test_dense_export_gives_the_same_detections(get_detector, get_export, family):
    expected = get_detector(family)(IMAGE, score=0.2)
    assert len(expected)
    np.testing.assert_allclose(boxwright.load(get_export(family))(IMAGE, score=0.2).boxes, expected.boxes, atol=0.1)


@pytest.mark.parametrize("family", TRAINING_OPTIONS)
def test_dense_export_accepts_extreme_image_sizes(get_export, family):
    detector = boxwright.load(get_export(family))
    session = onnxruntime.InferenceSession(get_export(family))
    box_count = 0
    for width, height in ((1, 1), (20, 30), (5000, 12)):
        boxes = detector(Image.new("RGB", (width, height)), score=0).boxes
        box_count += len(boxes)
        assert (boxes <= [width, height, width, height]).all()
        pixels = np.zeros((1, height, min(width, 999), 3), np.uint8)
        assert session.run(["boxes"], {"image": pixels})[0].shape[1] == 4
    assert box_count > 0


def test_overfeat_gives_a_score_map_per_level(get_detector):
    score_maps = get_detector("overfeat").score_maps(IMAGE)
    assert len(score_maps) == 6
    assert score_maps[0].scale == (1.25, 1.25)
    assert score_maps[0].boxes.shape == (*score_maps[0].scores.shape[:2], 4)
    assert max(level.scores.max() for level in score_maps) == get_detector("overfeat")(IMAGE).scores[0]


def test_overfeat_class_scores_rank_a_present_class_first(get_detector):
    detections = get_detector("overfeat")(IMAGE)
    class_scores = detections.to_json()["class_scores"]
    assert detections.class_scores.max() == detections.scores[0]
    assert max(class_scores, key=class_scores.get) in [CLASS_NAMES[label] for label, _ in OBJECTS]


def test_overfeat_box_merging_accumulates_scores(get_run, get_detector, test_dataset):
    detector = boxwright.load(get_run("overfeat"), merge=True)
    assert detector(IMAGE).scores[0] > get_detector("overfeat")(IMAGE).scores[0]
    assert boxwright.evaluate(test_dataset, detector)["AP50"] > 0.7


def test_overfeat_inspection_reports_the_output_stride(get_run, tmp_path):
    summary = boxwright.inspect(get_run("overfeat"), image=IMAGE, out=tmp_path / "maps.png")
    assert summary["layers"][-1]["stride"] == [16, 16]


def test_crop_by_crop_equals_convolutional_on_an_unpadded_backbone(tmp_path):
    data = write_shapes(tmp_path / "data", range(12))
    options = SHORT_TRAINING_OPTIONS | {"size": 200, "epochs": 4, "options": {"aspects": "0.5,1", "scales": 2}}
    boxwright.train(data, tmp_path / "run", family="sliding-window", backbone="unpadded", **options)
    expected_boxes, expected_scores = boxwright.load(tmp_path / "run", precision="float32").candidates(IMAGE)
    boxes, scores = boxwright.load(tmp_path / "run", precision="float32", crop_by_crop=True).candidates(IMAGE)
    assert len(expected_boxes) > 200
    assert np.ptp(np.log(expected_scores)) > 0.1
    np.testing.assert_allclose(boxes, expected_boxes, atol=1e-3)
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-4)
