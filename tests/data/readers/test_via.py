"""VGG Image Annotator projects and exports."""

import csv
import io
import json

import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import get_objects_by_image, get_problem_codes, write_files

RECTANGLE = {"name": "rect", "x": 60, "y": 40, "width": 80, "height": 20}
BOX = [60, 40, 140, 60]
CSV_HEADER = "filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes"


def build_region(shape=RECTANGLE, **attributes):
    return {"shape_attributes": shape, "region_attributes": attributes}


def build_export(regions):
    return {"a.jpg123": {"filename": "a.jpg", "size": 123, "regions": regions, "file_attributes": {}}}


def read_document(directory, document):
    return read_dataset(write_files(directory, {"a.jpg": (200, 100), "via.json": document}))


@pytest.mark.parametrize(
    "document",
    [
        build_export([build_region(animal="cat")]),
        build_export({"0": build_region(animal="cat")}),
        {
            "_via_settings": {},
            "_via_img_metadata": build_export([build_region(animal="1")]),
            "_via_attributes": {"region": {"animal": {"type": "radio", "options": {"1": "cat"}}}, "file": {}},
        },
    ],
)
def test_read_via_reads_exports_and_projects(tmp_path, document):
    dataset = read_document(tmp_path, document)
    assert dataset.format == "via"
    assert get_objects_by_image(dataset) == {"a.jpg": [("cat", BOX)]}


@pytest.mark.parametrize(("header_prefix", "delimiter"), [("", ","), ("#", ","), ("", ";")])
def test_read_via_reads_the_csv_export(tmp_path, header_prefix, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(
        [
            (header_prefix + CSV_HEADER).split(","),
            ["a.jpg", 123, "{}", 1, 0, json.dumps(RECTANGLE), json.dumps({"animal": "cat"})],
            ["b.jpg", 456, "{}", 0, 0, "{}", "{}"],
        ]
    )
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": (200, 100), "b.jpg": None, "via.csv": buffer.getvalue()}))
    assert get_objects_by_image(dataset) == {"a.jpg": [("cat", BOX)], "b.jpg": []}


@pytest.mark.parametrize(
    ("shape", "expected_box"),
    [
        ({"name": "circle", "cx": 50, "cy": 50, "r": 5}, [45, 45, 55, 55]),
        ({"name": "ellipse", "cx": 100, "cy": 50, "rx": 40, "ry": 10, "theta": 1.571}, [90, 10, 110, 90]),
        ({"name": "polygon", "all_points_x": [20, 80, 20], "all_points_y": [10, 10, 50]}, [20, 10, 80, 50]),
    ],
)
def test_read_via_converts_each_shape_to_its_box(tmp_path, shape, expected_box):
    dataset = read_document(tmp_path, build_export([build_region(shape)]))
    assert get_objects_by_image(dataset) == {"a.jpg": [("object", expected_box)]}


@pytest.mark.parametrize(
    "attributes",
    [
        {"label": "cat", "name": "Tom", "color": "gray"},
        {"animal": {"cat": True, "dog": False}, "note": ""},
        {"animal": "cat", "difficult": "0"},
    ],
)
def test_read_via_selects_the_class_attribute(tmp_path, attributes):
    assert read_document(tmp_path, build_export([build_region(**attributes)])).names == ["cat"]


def test_read_via_refuses_an_ambiguous_class_attribute(tmp_path):
    with pytest.raises(BoxwrightError, match=r"animal.*color"):
        read_document(tmp_path, build_export([build_region(animal="cat", color="gray")]))


def test_read_via_reports_skipped_regions(tmp_path):
    regions = [build_region(animal="cat"), build_region(), build_region({"name": "point", "cx": 1, "cy": 1})]
    dataset = read_document(tmp_path, build_export(regions))
    assert get_problem_codes(dataset) == ["shape-without-class", "unsupported-shape"]


def test_read_via_refuses_a_shape_without_a_coordinate(tmp_path):
    with pytest.raises(BoxwrightError, match="rect region has no 'x'"):
        read_document(tmp_path, build_export([build_region({"name": "rect", "y": 1, "width": 2, "height": 3})]))
