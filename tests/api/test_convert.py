import json
import logging
import os
from xml.etree import ElementTree

import globox
import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

import boxwright
from boxwright.data.writers import WRITERS
from support.label_files import build_coco_json, get_objects_by_image, write_files
from support.shapes import write_shapes

GLOBOX_READERS = {
    "coco": lambda path: globox.AnnotationSet.from_coco(path / "annotations/instances_all.json"),
    "voc": lambda path: globox.AnnotationSet.from_pascal_voc(path / "Annotations"),
    "yolo": lambda path: globox.AnnotationSet.from_yolo_v5(path / "labels/all", image_folder=path / "images/all"),
    "cvat": lambda path: globox.AnnotationSet.from_cvat(path / "annotations.xml"),
    "labelme": lambda path: globox.AnnotationSet.from_labelme(path / "images"),
}
TWO_PART_POLYGONS = [[10, 20, 20, 20, 20, 30], [30, 50, 40, 50, 40, 60]]


@pytest.fixture
def source(tmp_path):
    return write_shapes(tmp_path / "source", range(4))


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


def write_coco_source(tmp_path, *annotations):
    files = {"1.jpg": None, "2.jpg": None, "a.json": build_coco_json({7: "cat", 90: "dog"}, *annotations)}
    return write_files(tmp_path / "coco", files)


@pytest.mark.parametrize("format_name", GLOBOX_READERS)
def test_convert_output_is_read_by_globox(source, output_directory, format_name):
    boxwright.convert(source, format_name, output_directory)
    dataset = boxwright.read_dataset(source)
    annotations = GLOBOX_READERS[format_name](output_directory)
    class_names = ["0", "1", "2"] if format_name == "yolo" else dataset.names
    offset = (1, 1, 0, 0) if format_name == "voc" else 0
    for sample in dataset.samples:
        boxes = annotations[sample.path.name].boxes
        assert [box.label for box in boxes] == [class_names[label] for label in sample.labels]
        np.testing.assert_allclose([box.ltrb for box in boxes], sample.boxes + offset, atol=0.01)


@pytest.mark.parametrize("format_name", WRITERS)
def test_convert_round_trip_keeps_objects(source, output_directory, format_name):
    boxwright.convert(source, format_name, output_directory)
    dataset = boxwright.read_dataset(output_directory)
    assert (dataset.format, list(dataset.splits)) == (format_name, ["all"])
    assert get_objects_by_image(dataset) == get_objects_by_image(boxwright.read_dataset(source))


@pytest.mark.parametrize("format_name", GLOBOX_READERS)
@pytest.mark.parametrize("splits", [["train", "val", "test"], ["train"], ["val"], ["train", "test"]])
def test_convert_round_trip_keeps_splits(tmp_path, output_directory, format_name, splits):
    for seed, split in enumerate(splits):
        write_shapes(tmp_path / "source" / split, [seed])
    boxwright.convert(tmp_path / "source", format_name, output_directory)
    dataset = boxwright.read_dataset(output_directory)
    actual = {split: [sample.path.stem for sample in samples] for split, samples in dataset.splits.items()}
    assert actual == {split: [f"shapes{seed}"] for seed, split in enumerate(splits)}


@pytest.mark.parametrize("format_name", GLOBOX_READERS)
def test_convert_round_trip_keeps_two_part_mask(tmp_path, output_directory, format_name):
    source = write_coco_source(tmp_path, {"category_id": 7, "segmentation": TWO_PART_POLYGONS})
    boxwright.convert(source, format_name, output_directory, masks=True)
    expected = boxwright.read_dataset(source).samples[0].encode_masks()
    assert boxwright.read_dataset(output_directory).samples[0].encode_masks() == expected


@pytest.mark.parametrize("format_name", ["coco", "cvat", "labelme"])
def test_convert_round_trip_keeps_crowd_flag(tmp_path, output_directory, format_name):
    source = write_coco_source(tmp_path, {"category_id": 7, "iscrowd": 1}, {"category_id": 90})
    boxwright.convert(source, format_name, output_directory)
    assert boxwright.read_dataset(output_directory).samples[0].crowd.tolist() == [True, False]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"iscrowd": 1}, "1 crowds were left out"), ({"segmentation": TWO_PART_POLYGONS}, "1 masks were left out")],
)
def test_convert_reports_omitted_information(tmp_path, output_directory, fields, expected):
    source = write_coco_source(tmp_path, {"category_id": 7, **fields})
    assert expected in " ".join(boxwright.convert(source, "yolo", output_directory))


def test_coco_output_keeps_ids_of_coco_source(tmp_path, output_directory):
    boxwright.convert(write_coco_source(tmp_path, {"category_id": 90}), "coco", output_directory)
    assert COCO(output_directory / "annotations/instances_all.json").anns[1]["category_id"] == 90


def test_coco_output_has_fields_that_datumaro_requires(source, output_directory):
    boxwright.convert(source, "coco", output_directory)
    document = json.loads((output_directory / "annotations/instances_all.json").read_text())
    assert document["annotations"][0]["segmentation"] == []
    assert [category["id"] for category in document["categories"]] == [1, 2, 3]


def test_coco_output_keeps_unlabeled_classes(source, tmp_path, output_directory):
    warnings = boxwright.convert([source, write_coco_source(tmp_path)], "coco", output_directory)
    assert "6 images come from a dataset that lacks some classes" in " ".join(warnings)
    dataset = boxwright.read_dataset(output_directory)
    assert [dataset.names[label] for label in dataset.samples[0].unlabeled_classes] == ["cat", "dog"]


def test_voc_output_has_fields_that_strict_readers_require(source, output_directory):
    boxwright.convert(source, "voc", output_directory)
    element = ElementTree.parse(output_directory / "Annotations/shapes0.xml").find("object")
    assert [child.tag for child in element] == ["name", "pose", "truncated", "difficult", "bndbox"]
    lines = (output_directory / "labelmap.txt").read_text().splitlines()
    assert [line.split(":")[0] for line in lines] == ["background", "circle", "square", "triangle"]


def test_yolo_output_declares_train_and_val(source, output_directory):
    boxwright.convert(source, "yolo", output_directory)
    config = yaml.safe_load((output_directory / "data.yaml").read_text())
    assert (config["train"], config["val"]) == ("images/all", "images/all")


def test_yolo_output_with_masks_has_only_polygon_rows(tmp_path, output_directory):
    source = write_coco_source(tmp_path, {"category_id": 7, "segmentation": TWO_PART_POLYGONS[:1]}, {"category_id": 7})
    boxwright.convert(source, "yolo", output_directory, masks=True)
    lines = (output_directory / "labels/all/1.txt").read_text().splitlines()
    assert [len(line.split()) for line in lines] == [7, 9]


def test_convert_flattens_and_deduplicates_image_names(tmp_path, output_directory):
    document = build_coco_json({1: "cat"}).replace('"2.jpg"', '"../../x/1.png"')
    source = write_files(tmp_path / "source", {"1.jpg": None, "x/1.png": None, "a.json": document})
    boxwright.convert(source, "yolo", output_directory)
    assert sorted(path.name for path in (output_directory / "images/all").iterdir()) == ["1-2.png", "1.jpg"]


@pytest.mark.parametrize("format_name", WRITERS)
def test_convert_renames_image_with_undecodable_name(tmp_path, output_directory, format_name):
    stem = os.fsdecode(b"caf\xe9")
    try:
        source = write_files(tmp_path / "source", {f"{stem}.jpg": None, f"{stem}.txt": "0 .5 .5 .2 .2"})
    except OSError:
        pytest.skip("the file system requires UTF-8 names")
    boxwright.convert(source, format_name, output_directory)
    assert get_objects_by_image(boxwright.read_dataset(output_directory)) == {"caf_.jpg": [("0", [40, 40, 60, 60])]}


def test_convert_logs_progress(source, output_directory, monkeypatch, caplog):
    monkeypatch.setattr("boxwright.progress.LOG_INTERVAL_SECONDS", -1)
    with caplog.at_level(logging.INFO, "boxwright"):
        boxwright.convert(source, "coco", output_directory)
    assert "Writing all  50%" in caplog.text


def test_convert_fills_working_directory_in_place(source, output_directory, monkeypatch):
    output_directory.mkdir()
    monkeypatch.chdir(output_directory)
    inode = output_directory.stat().st_ino
    boxwright.convert(source, "coco", ".")
    assert output_directory.stat().st_ino == inode
    assert sorted(path.name for path in output_directory.iterdir()) == ["annotations", "images"]


def test_convert_refuses_nonempty_directory(source, output_directory):
    write_files(output_directory, {"notes.txt": "text"})
    with pytest.raises(boxwright.BoxwrightError, match="not an empty directory"):
        boxwright.convert(source, "coco", output_directory)


def test_convert_refuses_directory_inside_input(source):
    with pytest.raises(boxwright.BoxwrightError, match="the input"):
        boxwright.convert(source, "coco", source / "converted")
