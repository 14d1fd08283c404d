"""Label Studio's JSON export."""

import numpy as np
import pytest

from boxwright import BoxwrightError, read_dataset
from boxwright.data.masks import compute_mask_area
from support.label_files import get_objects_by_image, get_problem_codes, write_files

RECTANGLE = {"x": 10, "y": 20, "width": 20, "height": 40, "rotation": 0}
BOX = [20, 20, 60, 60]
IMAGES = {"a.png": (200, 100)}
TWO_IMAGES = {"a.png": (200, 100), "b.png": (200, 100)}


def build_result(result_type, value, **fields):
    common = {"id": "r", "from_name": "label", "to_name": "image", "original_width": 200, "original_height": 100}
    return common | {"type": result_type, "value": value} | fields


def build_bolt(**fields):
    return build_result("rectanglelabels", RECTANGLE | {"rectanglelabels": ["bolt"]}, **fields)


def read_results(directory, *results, data=None, images=IMAGES):
    task = {"data": data or {"image": "/data/upload/1/0a1b2c3d-a.png"}, "annotations": [{"result": results}]}
    return read_dataset(write_files(directory, {"export.json": [task], **images}))


def encode_brush(mask):
    """Write each run as a repeat with a 16-bit length, and the last value as a literal."""
    values = np.repeat(mask.ravel(), 4) * 255
    bits = f"{len(values):032b}{7:05b}" + "1111" * 4
    for run in np.split(values[:-1], np.flatnonzero(np.diff(values[:-1])) + 1):
        bits += f"100{len(run) - 1:016b}{run[0]:08b}"
    bits += f"000{0:016b}{values[-1]:08b}"
    return np.packbits(list(map(int, bits))).tolist()


@pytest.mark.parametrize(
    ("result_type", "value", "expected_box"),
    [
        ("rectanglelabels", RECTANGLE, BOX),
        ("rectanglelabels", RECTANGLE | {"x": 50, "height": 10, "rotation": 90}, [90, 20, 100, 60]),
        ("rectanglelabels", {"x": 30, "y": 60, "width": -20, "height": -40}, BOX),
        ("polygonlabels", {"points": [[10, 20], [30, 20], [10, 60]]}, BOX),
        ("ellipselabels", {"x": 50, "y": 50, "radiusX": 20, "radiusY": 10, "rotation": 90}, [90, 10, 110, 90]),
    ],
)
def test_read_label_studio_converts_each_shape_to_its_box(tmp_path, result_type, value, expected_box):
    dataset = read_results(tmp_path, build_result(result_type, value | {result_type: ["bolt"]}))
    assert get_objects_by_image(dataset) == {"a.png": [("bolt", expected_box)]}


def test_read_label_studio_decodes_a_brush(tmp_path):
    mask = np.zeros((100, 200), int)
    mask[20:60, 20:60] = 1
    value = {"format": "rle", "rle": encode_brush(mask), "brushlabels": ["bolt"]}
    dataset = read_results(tmp_path, build_result("brushlabels", value))
    assert get_objects_by_image(dataset) == {"a.png": [("bolt", BOX)]}
    assert compute_mask_area(dataset.samples[0].encode_masks()[0]) == 40 * 40


@pytest.mark.parametrize(
    ("result_type", "value"),
    [
        ("choices", RECTANGLE | {"choices": ["bolt"]}),
        ("labels", RECTANGLE | {"labels": ["bolt"]}),
        ("labels", {"labels": ["bolt"]}),
        ("taxonomy", RECTANGLE | {"taxonomy": [["fastener", "bolt"]]}),
    ],
)
def test_read_label_studio_takes_the_class_of_a_bare_rectangle_from_its_other_results(tmp_path, result_type, value):
    dataset = read_results(tmp_path, build_result("rectangle", RECTANGLE), build_result(result_type, value))
    assert get_objects_by_image(dataset) == {"a.png": [("bolt", BOX)]}
    assert get_problem_codes(dataset) == []


def test_read_label_studio_treats_choices_of_a_labeled_region_as_attributes(tmp_path):
    region_choice = build_result("choices", RECTANGLE | {"choices": ["rusty"]})
    image_choice = build_result("choices", {"choices": ["night"]}, id="other")
    dataset = read_results(tmp_path, build_bolt(), region_choice, image_choice, {"type": "relation"})
    assert get_objects_by_image(dataset) == {"a.png": [("bolt", BOX)]}
    assert get_problem_codes(dataset) == []


def test_read_label_studio_reads_and_reports_each_of_several_labels(tmp_path):
    dataset = read_results(tmp_path, build_result("rectanglelabels", RECTANGLE | {"rectanglelabels": ["bolt", "nut"]}))
    assert get_objects_by_image(dataset) == {"a.png": [("bolt", BOX), ("nut", BOX)]}
    assert get_problem_codes(dataset) == ["multiple-classes"]


def test_read_label_studio_keeps_different_shapes_with_one_id_apart(tmp_path):
    other = build_result("rectanglelabels", RECTANGLE | {"x": 50, "rectanglelabels": ["nut"]})
    assert read_results(tmp_path, build_bolt(), other).samples[0].labels.tolist() == [0, 1]


def test_read_label_studio_uses_a_default_class_if_no_region_has_one(tmp_path):
    assert read_results(tmp_path, build_result("rectangle", RECTANGLE)).names == ["object"]


@pytest.mark.parametrize(
    ("result_type", "value", "expected_code"),
    [
        ("rectangle", RECTANGLE, "shape-without-class"),
        ("keypointlabels", {"x": 5, "y": 5, "width": 0.5, "keypointlabels": ["tip"]}, "unsupported-shape"),
        ("vectorlabels", {"vertices": [], "vectorlabels": ["lane"]}, "unsupported-shape"),
    ],
)
def test_read_label_studio_reports_skipped_regions(tmp_path, result_type, value, expected_code):
    dataset = read_results(tmp_path, build_bolt(), build_result(result_type, value, id="other"))
    assert get_problem_codes(dataset) == [expected_code]


@pytest.mark.parametrize(
    "data",
    [
        {"note": "first", "photo": "/data/local-files/?d=a.png"},
        {"id": "b", "img": "s3://bucket/a.png?signature=1"},
        {"thumbnail": "gone.png", "image": "https://example.invalid/files/a"},
        {"thumbnail": "gone.png", "photo": "a.png"},
        {"name": "a.png", "photo": "/data/upload/1/0a1b2c3d-a.png"},
    ],
)
def test_read_label_studio_finds_the_image_among_the_task_data(tmp_path, data):
    assert read_results(tmp_path, build_bolt(), data=data).samples[0].path == tmp_path / "a.png"


def test_read_label_studio_assigns_regions_by_image_tag(tmp_path):
    data = {"left": "a.png", "right": "b.png"}
    dataset = read_results(tmp_path, build_bolt(to_name="right"), data=data, images=TWO_IMAGES)
    assert get_objects_by_image(dataset) == {"b.png": [("bolt", BOX)]}


def test_read_label_studio_assigns_regions_by_item_index(tmp_path):
    dataset = read_results(tmp_path, build_bolt(item_index=1), data={"pages": ["a.png", "b.png"]}, images=TWO_IMAGES)
    assert get_objects_by_image(dataset) == {"a.png": [], "b.png": [("bolt", BOX)]}


def test_read_label_studio_refuses_an_ambiguous_image(tmp_path):
    with pytest.raises(BoxwrightError, match=r"could belong to left.*right"):
        read_results(tmp_path, build_bolt(), data={"left": "a.png", "right": "b.png"}, images=TWO_IMAGES)


def test_read_label_studio_refuses_video_regions(tmp_path):
    with pytest.raises(BoxwrightError, match="labels a video"):
        read_results(tmp_path, build_result("videorectangle", {"sequence": [RECTANGLE], "labels": ["car"]}))


@pytest.mark.parametrize("declared_size", [(2000, 1000), (1, 1), (None, None)])
def test_read_label_studio_scales_percentages_by_the_actual_image(tmp_path, declared_size):
    result = build_bolt(original_width=declared_size[0], original_height=declared_size[1])
    assert get_objects_by_image(read_results(tmp_path, result)) == {"a.png": [("bolt", BOX)]}


def test_read_label_studio_selects_and_reports_the_latest_annotation(tmp_path):
    annotations = [
        {"result": [build_bolt()], "updated_at": "2024"},
        {"result": [], "updated_at": "2023"},
        {"result": [], "updated_at": "2025", "was_cancelled": True},
    ]
    tasks = [{"data": {"image": "a.png"}, "annotations": annotations}, {"data": {"image": "b.png"}}]
    dataset = read_dataset(write_files(tmp_path, {"export.json": tasks, **IMAGES}))
    assert get_objects_by_image(dataset) == {"a.png": [("bolt", BOX)]}
    assert get_problem_codes(dataset) == ["multiple-annotations"]
