"""COCO JSON as labeling tools export it."""

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from boxwright import BoxwrightError, read_dataset
from boxwright.data.masks import compute_mask_box
from boxwright.data.parsing import JSON_CHUNK_SIZE
from support.label_files import get_objects_by_image, get_problem_codes, write_files

TRIANGLE = [20, 10, 80, 10, 20, 50]


def read_coco(directory, *annotations, **image_fields):
    """Read one 200×100 image whose annotations default to a pen at xywh [60, 40, 80, 20]."""
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100} | image_fields],
        "categories": [{"id": 1, "name": "pen"}, {"id": 7, "name": "cup"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [60, 40, 80, 20]} | item for item in annotations],
    }
    return read_dataset(write_files(directory, {"a.png": (200, 100), "labels.json": document}))


def encode_rectangle():
    mask = np.zeros((100, 200), np.uint8, order="F")
    mask[10:50, 20:80] = 1
    return {"size": [100, 200], "counts": coco_mask.encode(mask)["counts"].decode()}


@pytest.mark.parametrize(
    ("fields", "expected_box"),
    [
        ({"segmentation": [], "attributes": {"occluded": False, "rotation": 90.0}}, [90, 10, 110, 90]),
        ({"attributes": {"rotation": "270"}}, [90, 10, 110, 90]),
        ({"attributes": {"rotation": 45}}, [64.64, 14.64, 135.36, 85.36]),
        ({"attributes": {"rotation": 0.0}}, [60, 40, 140, 60]),
        ({"attributes": ["red"], "rotation": 0.0}, [60, 40, 140, 60]),
        ({"attributes": {"rotation": 90}, "segmentation": [TRIANGLE]}, [20, 10, 80, 50]),
        ({"bbox": [], "segmentation": [TRIANGLE]}, [20, 10, 80, 50]),
        ({"bbox": None, "segmentation": TRIANGLE}, [20, 10, 80, 50]),
        ({"bbox": [], "segmentation": [TRIANGLE, [100, 60, 110, 60, 110, 70]]}, [20, 10, 110, 70]),
        ({"bbox": [], "segmentation": encode_rectangle()}, [20, 10, 80, 50]),
        ({"bbox": [60, 40, 80, 50], "bbox_mode": 0}, [60, 40, 80, 50]),
        ({"bbox": ["60", "40", "80", "20"], "category_id": "1"}, [60, 40, 140, 60]),
        ({"bbox": [0.3, 0.4, 0.4, 0.2]}, [60, 40, 140, 60]),
    ],
)
def test_read_coco_applies_fields_that_change_the_box(tmp_path, fields, expected_box):
    assert get_objects_by_image(read_coco(tmp_path, fields)) == {"a.png": [("pen", expected_box)]}


@pytest.mark.parametrize(
    ("fields", "expected_mask_box"),
    [
        ({"attributes": {"rotation": 90}}, [90, 10, 20, 80]),
        ({"bbox": [0.1, 0.1, 0.3, 0.4], "segmentation": [[0.1, 0.1, 0.4, 0.1, 0.4, 0.5, 0.1, 0.5]]}, [20, 10, 60, 40]),
    ],
)
def test_read_coco_transforms_the_mask_with_its_box(tmp_path, fields, expected_mask_box):
    (rle,) = read_coco(tmp_path, fields).samples[0].encode_masks()
    assert compute_mask_box(rle) == expected_mask_box


def test_read_coco_applies_an_extension_in_a_later_chunk_to_its_own_row(tmp_path):
    dataset = read_coco(tmp_path, *[{}] * JSON_CHUNK_SIZE, {}, {"bbox": [], "segmentation": [TRIANGLE]})
    assert dataset.samples[0].boxes[-2:].tolist() == [[60, 40, 140, 60], [20, 10, 80, 50]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bbox": [100, 50, 80, 20, 30]}, r"annotations\[0\] has 'bbox' .* not \[x, y, width, height\]"),
        ({"angle": 1.57}, "rotation of 1.57"),
        ({"bbox_mode": 4}, "'bbox_mode' 4"),
        ({"attributes": {"rotation": "left"}}, "'left'"),
        ({"category_id": 3}, "category ids .* 3"),
        ({"image_id": 9}, "image ids .* 9"),
    ],
)
def test_read_coco_refuses_ambiguous_annotations(tmp_path, fields, message):
    with pytest.raises(BoxwrightError, match=message):
        read_coco(tmp_path, fields)


@pytest.mark.parametrize(
    ("fields", "expected_crowd", "expected_codes"),
    [
        ({"iscrowd": 1, "segmentation": encode_rectangle()}, True, []),
        ({"ignore": 0}, False, []),
        ({"ignore": 1}, True, ["ignored-annotation"]),
        ({"attributes": {"is_crowd": True}}, True, []),
        (
            {"iscrowd": 1, "segmentation": encode_rectangle(), "attributes": {"occluded": False}},
            False,
            ["mask-not-crowd"],
        ),
    ],
)
def test_read_coco_resolves_crowd_flags(tmp_path, fields, expected_crowd, expected_codes):
    dataset = read_coco(tmp_path, fields)
    assert dataset.samples[0].crowd.tolist() == [expected_crowd]
    assert get_problem_codes(dataset) == expected_codes


def test_read_coco_reads_the_difficult_attribute(tmp_path):
    dataset = read_coco(tmp_path, {}, {"attributes": {"difficult": True}})
    assert dataset.samples[0].difficult.tolist() == [False, True]


def test_read_coco_reports_an_annotation_without_geometry(tmp_path):
    dataset = read_coco(tmp_path, {}, {"bbox": [], "segmentation": []})
    assert len(dataset.samples[0].boxes) == 1
    assert get_problem_codes(dataset) == ["empty-box"]


def test_read_coco_accepts_a_null_image_size(tmp_path):
    dataset = read_coco(tmp_path, {}, width=None, height=None)
    assert get_objects_by_image(dataset) == {"a.png": [("pen", [60, 40, 140, 60])]}


def test_read_coco_finds_lvis_images_and_reports_federated_labels(tmp_path):
    dataset = read_coco(tmp_path, {}, file_name=None, coco_url="http://example.invalid/x/a.png", neg_category_ids=[7])
    assert dataset.samples[0].path == tmp_path / "a.png"
    assert get_problem_codes(dataset) == ["federated-labels"]


def test_read_coco_reads_unlabeled_category_ids(tmp_path):
    assert read_coco(tmp_path, {}, unlabeled_category_ids=[7]).samples[0].unlabeled_classes == (1,)


def test_find_coco_files_skips_label_studio_notes(tmp_path):
    files = {
        "images/a.png": None,
        "labels/a.txt": "0 0.5 0.5 0.2 0.2",
        "classes.txt": "pen",
        "notes.json": {"categories": [{"id": 0, "name": "pen"}], "info": {"contributor": "Label Studio"}},
    }
    assert read_dataset(write_files(tmp_path, files)).format == "yolo"


def test_find_coco_files_accepts_extra_keys_of_another_format(tmp_path):
    assert read_coco(tmp_path, {"box2d": {}}).format == "coco"
