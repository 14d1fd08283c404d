"""Which EXIF frame a format's boxes are read in. The stored image is 300×200, and the upright one 200×300."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import boxwright
from boxwright import read_dataset
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.data.masks import compute_mask_box
from support.label_files import build_voc_xml, write_files

STORED_SIZE = (300, 200)
UPRIGHT_SIZE = (200, 300)
FITS_BOTH = [0, 40, 90, 120]
FITS_ONLY_UPRIGHT = [0, 40, 90, 280]
FITS_ONLY_STORED = [0, 40, 280, 120]


def build_coco(boxes, size, contributor="", **fields):
    """Return a document with one box on each of a.jpg, b.jpg and so on."""
    images = []
    annotations = []
    for stem, (x1, y1, x2, y2) in zip("abc", boxes, strict=False):
        images.append({"id": stem, "file_name": f"{stem}.jpg", "width": size[0], "height": size[1]})
        annotations.append({"image_id": stem, "category_id": 1, "bbox": [x1, y1, x2 - x1, y2 - y1]} | fields)
    categories = [{"id": 1, "name": "cat"}]
    return {
        "images": images,
        "categories": categories,
        "annotations": annotations,
        "info": {"contributor": contributor},
    }


def build_label_files(format_name, box, size):
    x1, y1, x2, y2 = box
    width, height = size
    shape = f'<box label="cat" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>'
    rectangle = {"label": "cat", "shape_type": "rectangle", "points": [[x1, y1], [x2, y2]]}
    coordinates = {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2, "width": x2 - x1, "height": y2 - y1}
    region = {"shape_attributes": {"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}}
    return {
        "coco": {"x.json": build_coco([box], size)},
        "voc": {"a.xml": build_voc_xml(box, size=size)},
        "cvat": {
            "x.xml": f'<annotations><image name="a.jpg" width="{width}" height="{height}">{shape}</image></annotations>'
        },
        "labelme": {"a.json": {"shapes": [rectangle], "imageWidth": width, "imageHeight": height}},
        "csv": {"x.csv": f"filename,width,height,class,x1,y1,x2,y2\na.jpg,{width},{height},cat,{x1},{y1},{x2},{y2}"},
        "createml": {"x.json": [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": coordinates}]}]},
        "via": {"x.json": {"a": {"filename": "a.jpg", "regions": [region]}}},
        "kitti": {"a.txt": f"cat 0 0 0 {x1} {y1} {x2} {y2} 0 0 0 0 0 0 0"},
    }[format_name]


def read_upright_samples(directory, files, orientation=6):
    write_files(directory, {"a.jpg": (*STORED_SIZE, orientation), **files})
    return resolve_image_sizes(read_dataset(directory).samples)


def list_problem_codes(directory):
    return [problem["code"] for problem in boxwright.check(directory)["problems"]]


def rotate_with_pillow(box, orientation):
    image = Image.new("L", STORED_SIZE)
    image.paste(255, box)
    image.getexif()[0x0112] = orientation
    return list(ImageOps.exif_transpose(image).getbbox())


@pytest.mark.parametrize("format_name", ["coco", "voc", "cvat", "labelme", "csv"])
@pytest.mark.parametrize(
    ("box", "size", "expected_box", "expected_codes"),
    [
        (FITS_BOTH, UPRIGHT_SIZE, FITS_BOTH, []),
        (FITS_BOTH, STORED_SIZE, rotate_with_pillow(FITS_BOTH, 6), ["exif-boxes-rotated"]),
        (FITS_ONLY_UPRIGHT, STORED_SIZE, FITS_ONLY_UPRIGHT, ["exif-boxes-upright"]),
    ],
)
def test_resolve_image_sizes_weighs_declared_size_against_box_fit(
    tmp_path, format_name, box, size, expected_box, expected_codes
):
    (sample,) = read_upright_samples(tmp_path, build_label_files(format_name, box, size))
    assert sample.size == UPRIGHT_SIZE
    assert sample.boxes.tolist() == [expected_box]
    assert list_problem_codes(tmp_path) == expected_codes


@pytest.mark.parametrize("format_name", ["coco", "voc", "cvat", "labelme", "csv", "createml", "via", "kitti"])
@pytest.mark.parametrize(
    ("box", "expected_box", "expected_codes"),
    [(FITS_BOTH, FITS_BOTH, []), (FITS_ONLY_STORED, rotate_with_pillow(FITS_ONLY_STORED, 6), ["exif-boxes-rotated"])],
)
def test_resolve_image_sizes_uses_box_fit_without_a_declared_size(
    tmp_path, format_name, box, expected_box, expected_codes
):
    (sample,) = read_upright_samples(tmp_path, build_label_files(format_name, box, (0, 0)))
    assert sample.boxes.tolist() == [expected_box]
    assert list_problem_codes(tmp_path) == expected_codes


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_resolve_image_sizes_rotates_boxes_and_masks_as_pillow_does(tmp_path, orientation):
    document = build_coco([[30, 40, 90, 120]], STORED_SIZE, segmentation=[[30, 40, 90, 40, 90, 120, 30, 120]])
    (sample,) = read_upright_samples(tmp_path, {"x.json": document}, orientation)
    x1, y1, x2, y2 = rotate_with_pillow([30, 40, 90, 120], orientation)
    assert sample.boxes.tolist() == [[x1, y1, x2, y2]]
    assert compute_mask_box(sample.encode_masks()[0]) == [x1, y1, x2 - x1, y2 - y1]


def test_resolve_image_sizes_logs_rotated_boxes(tmp_path, caplog):
    read_upright_samples(tmp_path, build_label_files("voc", FITS_BOTH, STORED_SIZE))
    assert "their boxes are rotated" in caplog.text


def test_resolve_image_sizes_keeps_label_studio_coco_rectangles(tmp_path):
    document = build_coco([[30, 40, 90, 120]], STORED_SIZE, "Label Studio", segmentation=[])
    (sample,) = read_upright_samples(tmp_path, {"result.json": document})
    assert sample.boxes.tolist() == [[30, 40, 90, 120]]
    assert list_problem_codes(tmp_path) == ["exif-boxes-upright"]


def test_resolve_image_sizes_rescales_label_studio_coco_polygons(tmp_path):
    # 10% to 50% of the width and 20% to 60% of the height, which the exporter multiplied by the stored size
    polygon = [30, 40, 150, 40, 150, 120, 30, 120]
    document = build_coco([[30, 40, 150, 120]], STORED_SIZE, "Label Studio", segmentation=[polygon])
    (sample,) = read_upright_samples(tmp_path, {"result.json": document})
    np.testing.assert_allclose(sample.boxes, [[20, 60, 100, 180]])
    assert compute_mask_box(sample.encode_masks()[0]) == [20, 60, 80, 120]


def test_resolve_image_sizes_applies_the_evidence_of_one_image_to_its_dataset(tmp_path):
    document = build_coco([FITS_BOTH, FITS_ONLY_UPRIGHT, FITS_ONLY_STORED], STORED_SIZE)
    files = {"x.json": document, "b.jpg": (*STORED_SIZE, 6), "c.jpg": (*STORED_SIZE, 6)}
    boxes = [sample.boxes[0].tolist() for sample in read_upright_samples(tmp_path, files)]
    assert boxes == [FITS_BOTH, FITS_ONLY_UPRIGHT, rotate_with_pillow(FITS_ONLY_STORED, 6)]


@pytest.mark.parametrize(("orientation", "is_warned"), [(6, True), (1, False)])
def test_resolve_image_sizes_warns_of_half_turns_only_if_the_tool_ignores_exif(
    tmp_path, caplog, orientation, is_warned
):
    files = {"x.json": build_coco([FITS_BOTH] * 2, STORED_SIZE), "b.jpg": (*STORED_SIZE, 3)}
    read_upright_samples(tmp_path, files, orientation)
    assert ("keeps their size" in caplog.text) == is_warned
    assert ("exif-frame-ambiguous" in list_problem_codes(tmp_path)) == is_warned


def test_resolve_image_sizes_reports_a_wrong_size_without_rotating(tmp_path):
    (sample,) = read_upright_samples(tmp_path, build_label_files("coco", FITS_BOTH, UPRIGHT_SIZE), orientation=1)
    assert sample.size == STORED_SIZE
    assert sample.boxes.tolist() == [FITS_BOTH]
    assert list_problem_codes(tmp_path) == ["image-size-mismatch"]
