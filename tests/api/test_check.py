import json

import pytest
from PIL import Image

import boxwright
from support.label_files import build_coco_json, build_voc_xml, write_files
from support.shapes import write_shapes


@pytest.fixture(scope="module")
def defective_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("defective")
    write_shapes(directory / "train", range(6))
    write_shapes(directory / "val", [0, 50])
    truncated_path = directory / "train/shapes3.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:1500])
    class_list = "circle\nsquare\ntriangle\nCircle "
    files = {
        "train/shapes1.txt": "0 .5 .5 .2 .2\n0 .5 .5 .2 .2\n\n3 .95 .5 .3 .2\n1 .5 .5 0 .2\n1 .2 .2 .001 .2",
        "train/shapes2.txt": "0 .5 .5 .2 .2\n0 40 40 9 9",
        "train/deleted.txt": "0 .5 .5 .1 .1",
        "train/classes.txt": class_list,
        "val/classes.txt": class_list,
    }
    return write_files(directory, files)


def test_check_reports_code_file_and_line_of_each_problem(defective_dataset):
    problems = boxwright.check(defective_dataset)["problems"]
    actual = {(problem["code"], problem["file"].rpartition("/")[2], problem["line"]) for problem in problems}
    assert actual == {
        ("duplicate-box", "shapes1.txt", 2),
        ("box-outside-image", "shapes1.txt", 4),
        ("empty-box", "shapes1.txt", 5),
        ("subpixel-box", "shapes1.txt", 6),
        ("unreadable-label-file", "shapes2.txt", 2),
        ("label-without-image", "deleted.txt", None),
        ("unreadable-image", "shapes3.jpg", None),
        ("split-leakage", "shapes0.jpg", None),
        ("similar-class-names", defective_dataset.name, None),
        ("class-absent-from-split", defective_dataset.name, None),
    }


def test_check_lists_errors_first(defective_dataset):
    severities = [problem["severity"] for problem in boxwright.check(defective_dataset)["problems"]]
    assert severities[:3] == ["error", "error", "warning"]


def test_check_counts_objects_and_box_sizes(tmp_path):
    annotations = [{"category_id": 1}, {"category_id": 2, "iscrowd": 1, "bbox": [0, 0, 10, 10]}]
    files = {"1.jpg": None, "2.jpg": None, "a.json": build_coco_json({1: "cat", 2: "dog"}, *annotations)}
    result = boxwright.check(write_files(tmp_path, files))
    expected = {"images": 2, "boxes": 2, "crowds": 1, "empty_images": 1, "classes": {"cat": 1, "dog": 1}}
    assert result["splits"] == {"all": expected}
    assert [result["box_sides"][key] for key in ("smallest", "largest", "small", "medium")] == [10, 34.6, 1, 1]


def test_check_reports_missing_image_and_wrong_size(tmp_path):
    document = build_coco_json({1: "cat"}).replace('"width": 100', '"width": 50')
    problems = boxwright.check(write_files(tmp_path, {"1.jpg": None, "a.json": document}))["problems"]
    assert "2.jpg is missing" in problems[0]["message"]
    assert "50×100" in problems[1]["message"]


def test_check_reports_xml_line(tmp_path):
    document = build_voc_xml((1, 1, 9, 9), (5, 5, 5, 9)).replace("<object>", "\n<object>")
    problems = boxwright.check(write_files(tmp_path, {"a.jpg": None, "a.xml": document}))["problems"]
    assert [problem["line"] for problem in problems] == [3]


def test_check_allows_one_crowd_region_for_several_classes(tmp_path):
    crowds = [{"category_id": category_id, "iscrowd": 1} for category_id in (1, 2)]
    files = {"1.jpg": None, "2.jpg": None, "a.json": build_coco_json({1: "cat", 2: "dog"}, *crowds)}
    assert boxwright.check(write_files(tmp_path, files))["problems"] == []


def test_check_finds_no_problem_in_clean_dataset(shapes_dataset):
    assert boxwright.check(shapes_dataset)["problems"] == []


def test_check_sheet_replaces_earlier_sheet(defective_dataset, tmp_path):
    boxwright.check(defective_dataset / "val", sheet=tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet:
        two_image_width = sheet.width
    boxwright.check(defective_dataset, sheet=tmp_path / "sheet.png")
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.width > 2 * two_image_width


def test_check_sheet_does_not_replace_photo(defective_dataset, tmp_path):
    photo_path = write_files(tmp_path, {"photo.jpg": None}) / "photo.jpg"
    content = photo_path.read_bytes()
    with pytest.raises(boxwright.BoxwrightError, match=r"would replace .*photo\.jpg"):
        boxwright.check(defective_dataset, sheet=photo_path)
    assert photo_path.read_bytes() == content


def test_check_command_strict_fails_on_problems(run_cli, defective_dataset):
    process = run_cli("check", defective_dataset, "--strict", "--json")
    assert process.returncode == 1
    assert json.loads(process.stdout)["format"] == "yolo"
