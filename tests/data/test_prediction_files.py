import json
import os
import shutil

import pytest
from PIL import Image

import boxwright
from boxwright import BoxwrightError
from support.label_files import build_coco_json, write_files

BOLT_BOX = [20, 20, 40, 40]  # xywh
NUT_BOX = [120, 20, 40, 40]


@pytest.fixture
def dataset_directory(tmp_path):
    """Two validation images, each with a bolt and a nut. The last class has no objects."""
    files = {"data.yaml": "val: images/val\nnames: [bolt, nut, washer]"}
    for stem in ("a", "b"):
        files[f"images/val/{stem}.png"] = (200, 100)
        files[f"labels/val/{stem}.txt"] = "0 0.2 0.4 0.2 0.4\n1 0.7 0.4 0.2 0.4"
    return write_files(tmp_path / "data", files)


def evaluate_text(dataset_directory, text):
    path = dataset_directory.parent / "predictions.json"
    path.write_text(text)
    return boxwright.evaluate(dataset_directory, predictions=path)


def build_results(bolt_id=0, nut_id=1, image_ids=("a", "b"), **fields):
    rows = [(bolt_id, BOLT_BOX, 0.9), (nut_id, NUT_BOX, 0.8), (bolt_id, [0, 80, 10, 10], 0.01)]
    return json.dumps(
        [
            {"image_id": image_id, "category_id": category_id, "bbox": box, "score": score, **fields}
            for image_id in image_ids
            for category_id, box, score in rows
        ]
    )


def build_lines(directory, names=("a.png", "b.png"), size=(200, 100), score=0.9):
    detections = [
        {"label": "bolt", "score": score, "box": [20, 20, 60, 60]},
        {"label": "nut", "score": score, "box": [120, 20, 160, 60]},
    ]
    records = [
        {"image": f"{directory}{name}", "width": size[0], "height": size[1], "detections": detections} for name in names
    ]
    return "".join(json.dumps(record) + "\n" for record in records)


def test_results_with_dataset_ids_are_read_without_warning(dataset_directory, caplog):
    assert evaluate_text(dataset_directory, build_results())["AP"] == 1
    assert caplog.text == ""


def test_results_with_ids_from_one_are_renumbered(dataset_directory, caplog):
    metrics = evaluate_text(dataset_directory, build_results(1, 2))
    assert metrics["AP"] == 1
    assert metrics["category_numbering"] == "the dataset's ids plus 1"
    assert "look shifted" in caplog.text


@pytest.mark.parametrize(
    ("dataset_ids", "result_ids"), [((1, 2), (0, 1)), ((3, 90), (0, 1)), ((1, 90), (1, 2)), ((90, 3), (1, 0))]
)
def test_results_with_class_indices_are_renumbered(tmp_path, dataset_ids, result_ids):
    annotations = [{"category_id": n, "bbox": box} for n, box in zip(dataset_ids, (BOLT_BOX, NUT_BOX), strict=True)]
    categories = dict(zip(dataset_ids, ("bolt", "nut"), strict=True))
    directory = write_files(tmp_path / "data", {"labels.json": build_coco_json(categories, *annotations)})
    assert evaluate_text(directory, build_results(*result_ids, image_ids=[1]))["AP"] == 1


@pytest.mark.parametrize(("result_ids", "expected_ap"), [((1, 0), 0), ((0, 2), 0.5)], ids=["swapped", "one-confused"])
def test_results_with_wrong_classes_are_not_renumbered(dataset_directory, result_ids, expected_ap):
    assert evaluate_text(dataset_directory, build_results(*result_ids))["AP"] == expected_ap


def test_partial_results_report_missing_images(dataset_directory, caplog):
    metrics = evaluate_text(dataset_directory, build_results(image_ids=["a"]))
    assert metrics["images_without_predictions"] == 1
    assert "no predictions for 1 of the 2 images (b.png)" in caplog.text


def test_empty_results_give_zero_ap(dataset_directory):
    assert evaluate_text(dataset_directory, "[]")["AP"] == 0


def test_results_for_other_image_ids_are_rejected(dataset_directory):
    with pytest.raises(BoxwrightError, match=r"other images \(x\)"):
        evaluate_text(dataset_directory, build_results(image_ids=["x"]))


def test_results_with_same_ids_but_other_file_names_are_rejected(tmp_path):
    directory = write_files(tmp_path / "data", {"labels.json": build_coco_json({0: "bolt"}, {"category_id": 0})})
    with pytest.raises(BoxwrightError, match=r"image_id 1 is other\.jpg"):
        evaluate_text(directory, build_results(image_ids=[1], file_name="other.jpg"))


def test_results_that_overlap_no_object_are_reported(dataset_directory, caplog):
    evaluate_text(dataset_directory, build_results(bbox=[70, 70, 20, 20]))
    assert "may be for other images with the same ids" in caplog.text


def test_results_of_unknown_classes_are_rejected(dataset_directory):
    with pytest.raises(BoxwrightError, match="only 50, 60"):
        evaluate_text(dataset_directory, build_results(50, 60))


@pytest.mark.parametrize("directory", ["", "images/val/", "images\\val\\", "../data/images/val/"])
def test_lines_with_relative_paths_match_without_warning(dataset_directory, caplog, directory):
    assert evaluate_text(dataset_directory, build_lines(directory))["AP"] == 1
    assert caplog.text == ""


def test_lines_for_identical_copies_match_without_warning(dataset_directory, tmp_path, caplog):
    shutil.copytree(dataset_directory / "images/val", tmp_path / "copy")
    assert evaluate_text(dataset_directory, build_lines(f"{tmp_path}/copy/"))["AP"] == 1
    assert caplog.text == ""


def test_lines_for_unavailable_directory_match_with_warning(dataset_directory, tmp_path, caplog):
    assert evaluate_text(dataset_directory, build_lines(f"{tmp_path}/moved/"))["AP"] == 1
    assert "matched by file name" in caplog.text


def test_lines_for_different_images_with_same_names_are_rejected(dataset_directory, tmp_path):
    (tmp_path / "day2").mkdir()
    for name in ("a.png", "b.png"):
        Image.new("RGB", (200, 100), "red").save(tmp_path / "day2" / name)
    with pytest.raises(BoxwrightError, match="other images"):
        evaluate_text(dataset_directory, build_lines(f"{tmp_path}/day2/"))


@pytest.mark.parametrize(
    "lines", [build_lines("images/train/"), build_lines("", size=(640, 480))], ids=["split", "size"]
)
def test_lines_that_contradict_the_image_are_rejected(dataset_directory, lines):
    with pytest.raises(BoxwrightError, match="other images"):
        evaluate_text(dataset_directory, lines)


def test_lines_for_another_split_do_not_replace_those_of_the_split(dataset_directory):
    lines = build_lines("images/train/", score=0.5) + build_lines("images/val/")
    assert evaluate_text(dataset_directory, lines)["best_f1"]["threshold"] == pytest.approx(0.45)


def test_partial_lines_are_rejected(dataset_directory):
    with pytest.raises(BoxwrightError, match="no line for 1 of the 2 images"):
        evaluate_text(dataset_directory, build_lines("", ["a.png"]))


def test_conflicting_lines_for_one_image_are_rejected(dataset_directory):
    with pytest.raises(BoxwrightError, match="2 lines with different detections"):
        evaluate_text(dataset_directory, build_lines("") + build_lines("", score=0.5))


def test_line_that_fits_several_images_is_rejected(dataset_directory):
    for directory in ("images", "labels"):
        shutil.copytree(dataset_directory / directory / "val", dataset_directory / directory / "val/day2")
    with pytest.raises(BoxwrightError, match="could be any of"):
        evaluate_text(dataset_directory, build_lines(""))


@pytest.mark.parametrize("stem", [os.fsdecode(b"caf\xe9"), "\N{ROCKET}\U0001f480"], ids=["latin-1", "surrogate-pairs"])
def test_lines_match_escaped_file_names(dataset_directory, stem):
    for path in list(dataset_directory.rglob("b.*")):
        path.rename(path.with_stem(stem))
    assert evaluate_text(dataset_directory, build_lines("", ["a.png", f"{stem}.png"]))["AP"] == 1
