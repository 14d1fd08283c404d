import json
import pickle
from dataclasses import replace

import numpy as np
import pandas
import pytest

from boxwright import BoxwrightError, Detections
from boxwright.inference.detections import PER_DETECTION_FIELDS

PIXELS = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
DETECTIONS = Detections(
    boxes=np.float32([[1.5, 2.5, 20.2, 30], [30, 30, 80, 60], [0, 40, 10, 50]]),
    scores=np.float32([0.9, 0.8, 0.7]),
    labels=np.int64([1, 0, 1]),
    classes=("bus", "car"),
    width=80,
    height=60,
    track_ids=np.array([7, 8, 9]),
    roi_masks=np.ones((3, 4, 4), np.float32),
)


def assert_detections_equal(actual, expected):
    for name in (*PER_DETECTION_FIELDS, "classes", "width", "height"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize(
    ("index", "expected_indices"),
    [
        (DETECTIONS.names == "car", [0, 2]),
        (DETECTIONS.names != "car", [1]),
        ((DETECTIONS.names == "car") & (DETECTIONS.scores > 0.8), [0]),
        (np.isin(DETECTIONS.names, ["bus"]), [1]),
        ([True, False, True], [0, 2]),
        (slice(1, None), [1, 2]),
        (-1, [2]),
        ([], []),
    ],
)
def test_detections_indexing_selects_every_field(index, expected_indices):
    for name in PER_DETECTION_FIELDS:
        np.testing.assert_array_equal(getattr(DETECTIONS[index], name), getattr(DETECTIONS, name)[expected_indices])


def test_detections_without_rows_accept_name_mask():
    empty = DETECTIONS[:0]
    assert empty[empty.names == "car"].boxes.shape == (0, 4)


@pytest.mark.parametrize("index", [True, False, np.True_, None])
def test_detections_reject_scalar_boolean_index(index):
    with pytest.raises(BoxwrightError, match="boolean mask of length 3"):
        DETECTIONS[index]


def test_detections_names_behave_as_a_list():
    assert DETECTIONS.names == ["car", "bus", "car"]
    assert json.dumps(DETECTIONS.names) == '["car", "bus", "car"]'


def test_detections_concatenate_skips_mask_shape_of_empty_part():
    empty = replace(DETECTIONS[:0], roi_masks=np.zeros((0, 1, 1), np.float32))
    assert_detections_equal(Detections.concatenate([DETECTIONS[:1], DETECTIONS[1:], empty]), DETECTIONS)


def test_detections_record_round_trips():
    assert_detections_equal(Detections.from_record(DETECTIONS.to_record()), DETECTIONS)


def test_detections_pickle_without_their_image():
    restored = pickle.loads(pickle.dumps(DETECTIONS.attach_image(PIXELS)))
    assert_detections_equal(restored, DETECTIONS)
    assert restored.get_source_image() is None


def test_to_pandas_dtypes_do_not_depend_on_rows():
    variants = (DETECTIONS[:0], DETECTIONS, replace(DETECTIONS, image="a.mp4", frame=3, time=0.1))
    tables = [detections.to_pandas() for detections in variants]
    for table in (*tables, pandas.concat(tables)):
        assert list(map(str, table.dtypes)) == ["string", "Int64", "float64", "string", *["float64"] * 5, "int64"]


def test_to_supervision_keeps_boxes_names_and_masks():
    pytest.importorskip("supervision")
    converted = DETECTIONS.to_supervision()
    np.testing.assert_array_equal(converted.xyxy, DETECTIONS.boxes)
    np.testing.assert_array_equal(converted.mask, DETECTIONS.masks)
    assert converted[converted.class_id == 0]["class_name"].tolist() == ["bus"]
    assert len(DETECTIONS[:0].to_supervision()) == 0


def test_crop_images_rounds_boxes_outward():
    crops = DETECTIONS.crop_images(PIXELS)
    assert len(crops) == 3
    np.testing.assert_array_equal(crops[0], PIXELS[2:30, 1:21])


def test_draw_without_image_asks_for_it():
    with pytest.raises(BoxwrightError, match=r"draw\(image\)"):
        DETECTIONS.draw()


def test_retained_images_are_evicted_oldest_first(monkeypatch):
    monkeypatch.setattr("boxwright.inference.retained_images.MAX_RETAINED_BYTES", 2 * PIXELS.nbytes)
    results = [DETECTIONS.attach_image(PIXELS.copy()) for _ in range(4)]
    assert [result.get_source_image() is not None for result in results] == [False, False, True, True]


def test_retained_images_of_discarded_results_do_not_count(monkeypatch):
    monkeypatch.setattr("boxwright.inference.retained_images.MAX_RETAINED_BYTES", 2 * PIXELS.nbytes)
    first = DETECTIONS.attach_image(PIXELS.copy())
    for _ in range(4):
        DETECTIONS.attach_image(PIXELS.copy())
    assert first.get_source_image() is not None


def test_evicted_image_stays_available_while_the_caller_holds_it(monkeypatch):
    monkeypatch.setattr("boxwright.inference.retained_images.MAX_RETAINED_BYTES", 0)
    results = [DETECTIONS.attach_image(PIXELS), DETECTIONS.attach_image(PIXELS.copy())]
    assert results[0].get_source_image() is PIXELS
