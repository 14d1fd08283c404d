"""LabelMe JSON."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from boxwright import read_dataset
from boxwright.data.masks import compute_mask_area, decode_mask
from support.label_files import get_objects_by_image, get_problem_codes, write_files


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(np.array(pixels, np.uint8)).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def build_polygon(left, **fields):
    return {"label": "bench", "points": [[left, 30], [left + 60, 30], [left + 60, 70], [left, 70]]} | fields


def read_shapes(directory, *shapes):
    document = {"shapes": shapes, "imagePath": "a.png", "imageData": None, "imageWidth": 200, "imageHeight": 100}
    return read_dataset(write_files(directory, {"a.json": document, "a.png": (200, 100)}))


@pytest.mark.parametrize(
    ("shape_type", "points", "expected_box", "has_mask"),
    [
        ("rectangle", [[30, 40], [10, 20]], [10, 20, 30, 40], False),
        ("rectangle", [[10, 20], [30, 20], [30, 40], [10, 40]], [10, 20, 30, 40], False),
        ("circle", [[50, 50], [53, 54]], [45, 45, 55, 55], True),
        (None, [[0, 0], [20, 0], [0, 10]], [0, 0, 20, 10], True),
        ("oriented_rectangle", [[20, 0], [40, 20], [20, 40], [0, 20]], [0, 0, 40, 40], True),
    ],
)
def test_read_labelme_converts_each_shape(tmp_path, shape_type, points, expected_box, has_mask):
    (sample,) = read_shapes(tmp_path, {"label": "cat", "shape_type": shape_type, "points": points}).samples
    assert sample.boxes.tolist() == [expected_box]
    assert bool(sample.encode_masks()[0]) == has_mask


def test_read_labelme_places_a_mask_at_its_points(tmp_path):
    shape = {"label": "cat", "shape_type": "mask", "points": [[5, 7], [6, 8]], "mask": encode_png([[1, 0], [0, 1]])}
    (sample,) = read_shapes(tmp_path, shape).samples
    assert sample.boxes.tolist() == [[5, 7, 7, 9]]
    assert np.argwhere(decode_mask(sample.encode_masks()[0])).tolist() == [[7, 5], [8, 6]]


@pytest.mark.parametrize("group_id", [0, 1])
def test_read_labelme_merges_polygons_that_share_a_group_id(tmp_path, group_id):
    dataset = read_shapes(tmp_path, build_polygon(20, group_id=group_id), build_polygon(120, group_id=group_id))
    assert get_objects_by_image(dataset) == {"a.png": [("bench", [20, 30, 180, 70])]}
    assert compute_mask_area(dataset.samples[0].encode_masks()[0]) == 2 * 60 * 40
    assert get_problem_codes(dataset) == []


def test_read_labelme_keeps_other_classes_and_groups_apart(tmp_path):
    shapes = [build_polygon(0, group_id=1), build_polygon(10, group_id=2), build_polygon(20, group_id=1, label="cat")]
    assert len(read_shapes(tmp_path, *shapes, build_polygon(30), build_polygon(40)).samples[0].boxes) == 5


def test_read_labelme_reports_merged_rectangles(tmp_path):
    shapes = [build_polygon(left, group_id=1, shape_type="rectangle") for left in (20, 120)]
    assert get_problem_codes(read_shapes(tmp_path, *shapes)) == ["group-merged"]


@pytest.mark.parametrize(
    ("fields", "expected_code"),
    [
        ({"label": "__ignore__"}, "reserved-label"),
        ({"label": "_background_"}, "reserved-label"),
        ({"label": "lane", "shape_type": "linestrip"}, "unsupported-shape"),
        ({"label": None}, "shape-without-class"),
    ],
)
def test_read_labelme_skips_and_reports_shapes_that_are_not_objects(tmp_path, fields, expected_code):
    dataset = read_shapes(tmp_path, build_polygon(20), build_polygon(120, **fields))
    assert dataset.names == ["bench"]
    assert len(dataset.samples[0].boxes) == 1
    assert get_problem_codes(dataset) == [expected_code]


def test_read_labelme_reads_flags(tmp_path):
    shapes = [build_polygon(0, flags={"difficult": True}), build_polygon(70, flags={"is_crowd": True})]
    (sample,) = read_shapes(tmp_path, *shapes, build_polygon(140, difficult=True)).samples
    assert sample.difficult.tolist() == [True, False, True]
    assert sample.crowd.tolist() == [False, True, False]


def test_read_labelme_uses_the_embedded_image_if_the_file_is_missing(tmp_path):
    document = {"shapes": [build_polygon(20)], "imagePath": "..\\gone.png", "imageData": encode_png(np.zeros((80, 90)))}
    (sample,) = read_dataset(write_files(tmp_path, {"a.json": document})).samples
    assert sample.decode_image(90).size == (90, 80)
