"""The R-CNN families, from training to export."""

from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import boxwright
from boxwright.training.stages import run_stages
from support.shapes import draw_shapes, write_shapes
from support.training_launchers import SHORT_TRAINING_OPTIONS, read_metric_rows
from support.training_runs import build_run

pytestmark = [pytest.mark.slow, pytest.mark.extended]

TRAINING_OPTIONS = {
    "faster-rcnn": {"epochs": 20, "size": 160, "masks": True},
    "fast-rcnn": {"epochs": 15, "size": 160},
    "rcnn": {"epochs": 8, "options": {"crop": 64, "proposals": 100}},
}


@pytest.fixture(scope="module")
def get_run(tmp_path_factory):
    data = write_shapes(tmp_path_factory.mktemp("polygons"), range(80), polygons=True)

    @cache
    def train_family(family):
        directory = tmp_path_factory.mktemp(family)
        boxwright.train(data, directory, family=family, preset="fast", device="cpu", **TRAINING_OPTIONS[family])
        return directory

    return train_family


@pytest.fixture(scope="module")
def get_detector(get_run):
    return cache(lambda family: boxwright.load(get_run(family)))


@pytest.fixture(scope="module")
def test_dataset(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("test"), range(1000, 1020), polygons=True)


@pytest.fixture(scope="module")
def edge_case_dataset(tmp_path_factory):
    """It has a uniform image, a 1×1 image, and a class without objects."""
    directory = write_shapes(tmp_path_factory.mktemp("edge-cases"), range(4), polygons=True)
    (directory / "classes.txt").write_text("circle\nsquare\ntriangle\nunicorn")
    for name, size in {"uniform": (200, 100), "dot": (1, 1)}.items():
        Image.new("RGB", size, "teal").save(directory / f"{name}.png")
        (directory / f"{name}.txt").write_text("")
    return directory


@pytest.mark.parametrize("family", TRAINING_OPTIONS)
def test_region_family_converges(get_detector, test_dataset, family):
    assert boxwright.evaluate(test_dataset, get_detector(family))["AP50"] > 0.8


@pytest.mark.parametrize("family", TRAINING_OPTIONS)
def test_region_family_proposals_have_high_recall(get_detector, test_dataset, family):
    assert boxwright.evaluate_proposals(test_dataset, get_detector(family))["recall"] > 0.9


@pytest.mark.parametrize("family", TRAINING_OPTIONS)
def test_region_family_candidates_have_a_box_per_class(get_detector, test_dataset, family):
    detector = get_detector(family)
    boxes, scores = detector.candidates(test_dataset / "shapes1000.jpg")
    assert boxes.shape == (*scores.shape, 4)
    assert scores.max() == detector(test_dataset / "shapes1000.jpg").scores[0]


@pytest.mark.parametrize("family", TRAINING_OPTIONS)
def test_region_export_gives_the_same_detections(get_run, tmp_path, family):
    detector = boxwright.load(get_run(family), precision="float32")
    path = boxwright.export(get_run(family), tmp_path / "model.onnx")
    onnx.checker.check_model(path)
    session = onnxruntime.InferenceSession(path)
    exported_detector = boxwright.load(path)
    size = detector.card.views.size
    shapes_image = draw_shapes(1002)[0].resize((size, size * 4 // 5))
    assert len(detector(shapes_image))
    for image in (shapes_image, Image.new("RGB", (size, size))):
        expected = detector(image)
        (model_input,) = detector.input_builder.build_inputs(detector.preprocess(image).view)
        inputs = {value.name: model_input.tensors[value.name] for value in session.get_inputs()}
        boxes, labels = session.run(["boxes", "labels"], inputs)
        assert labels.tolist() == expected.labels.tolist()
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.1)
        np.testing.assert_allclose(exported_detector(image).boxes, expected.boxes, atol=0.1)
        if expected.masks is not None:
            np.testing.assert_allclose(exported_detector(image).roi_masks, expected.roi_masks, atol=1e-3)
            assert len(session.run(["masks"], inputs)[0]) == len(expected)
    dot_boxes = exported_detector(Image.new("RGB", (1, 1)), score=0).boxes
    assert len(dot_boxes)
    assert (dot_boxes <= 1).all()


def test_mask_head_converges(get_detector, test_dataset):
    detector = get_detector("faster-rcnn")
    assert boxwright.evaluate(test_dataset, detector, masks=True)["AP50"] > 0.8
    assert detector.card.about["scores"]["masks"]["AP50"] > 0.7


def test_saved_masks_equal_the_predicted_ones(get_detector, test_dataset, tmp_path):
    detector = get_detector("faster-rcnn")
    detections, *_ = boxwright.predict(test_dataset, detector, score=0.005, out=tmp_path)
    saved_ap = boxwright.evaluate(test_dataset, predictions=tmp_path / "detections.jsonl", masks=True)["AP"]
    assert saved_ap == pytest.approx(boxwright.evaluate(test_dataset, detector, masks=True)["AP"], abs=0.005)
    pixels = np.asarray(Image.open(tmp_path / "shapes1000.jpg.objects.png")).astype(int)
    np.testing.assert_array_equal(256 * pixels[..., 1] + pixels[..., 2] - 1, detections.object_map())
    np.testing.assert_array_equal(pixels[..., 0] - 1, detections.class_map())
    np.testing.assert_array_equal(detections.object_map() == 0, detections.masks[0])


@pytest.mark.parametrize(
    ("family", "preset", "options"),
    [
        ("rcnn", "fast", {"crop": 64, "finetune": "none"}),
        ("rcnn", "fast", {"crop": 64, "finetune": "truth", "classifier": "softmax", "regression": "false"}),
        ("faster-rcnn", "accurate", {"masks": True, "anchor_sizes": "16,32"}),
    ],
)
def test_region_variant_runs_every_stage_on_edge_cases(edge_case_dataset, tmp_path, family, preset, options):
    recipe, context, state = build_run(edge_case_dataset, tmp_path, family=family, preset=preset, options=options)
    run_stages(recipe, context, state)
    assert {row["stage"] for row in read_metric_rows(tmp_path)} == {stage.name for stage in context.plan.stages}
    assert all(parameter.isfinite().all() for parameter in state.network.parameters())


def test_fast_rcnn_with_max_pooling_and_ridge_regression_exports(edge_case_dataset, tmp_path):
    options = {"joint": False, "pooling": "max", "pyramid": False, "proposals": 50}
    detector = boxwright.train(
        edge_case_dataset, tmp_path, family="fast-rcnn", options=options, **SHORT_TRAINING_OPTIONS
    )
    boxes, scores = detector.candidates(edge_case_dataset / "dot.png")
    assert len(boxes)
    assert np.isfinite(boxes).all()
    assert np.isfinite(scores).all()
