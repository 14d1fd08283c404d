"""PASCAL VOC XML and its extensions."""

import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import build_voc_xml, get_objects_by_image, write_files


def build_elements(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


def build_attribute(name, value):
    return build_elements(attributes=build_elements(attribute=build_elements(name=name, value=value)))


BOX = build_elements(bndbox=build_elements(xmin=60, ymin=40, xmax=140, ymax=60))
DIAMOND = build_elements(x1=100, y1=10, x2=150, y2=50, x3=100, y3=90, x4=50, y4=50)
POINTS = "".join(build_elements(pt=build_elements(x=x, y=y)) for x, y in [(20, 10), (80, 10), (20, 50)])


def read_objects(directory, *contents, header=""):
    elements = "".join(f"<object><name>pen</name>{content}</object>" for content in contents)
    files = {"a.png": (200, 100), "a.xml": f"<annotation>{header}{elements}</annotation>"}
    return read_dataset(write_files(directory, files)).samples[0]


@pytest.mark.parametrize(
    ("content", "expected_box"),
    [
        (BOX, [59, 39, 140, 60]),
        (BOX + build_attribute("rotation", "90.0"), [90, 10, 110, 90]),
        (BOX + build_attribute("rotation", "0.0"), [60, 40, 140, 60]),
        (build_elements(robndbox=build_elements(cx=100, cy=50, w=80, h=20, angle=1.570796)), [90, 10, 110, 90]),
        (build_elements(bndbox=DIAMOND), [50, 10, 150, 90]),
        (build_elements(polygon=POINTS), [20, 10, 80, 50]),
        (build_elements(type="bounding_box", polygon=POINTS, attributes="a=b, rotation=90.0"), [30, 0, 70, 60]),
        (build_elements(bndbox=build_elements(xmin=0.3, ymin=0.4, xmax=0.7, ymax=0.6)), [60, 40, 140, 60]),
        (build_elements(part=build_elements(name="cap") + BOX.replace("60", "1")) + BOX, [59, 39, 140, 60]),
    ],
)
def test_read_voc_converts_each_shape_to_its_box(tmp_path, content, expected_box):
    assert read_objects(tmp_path, content).boxes.round(2).tolist() == [expected_box]


def test_read_voc_counts_label_studio_pixels_from_zero(tmp_path):
    sample = read_objects(tmp_path, BOX, header="<owner><name>Label Studio</name></owner>")
    assert sample.boxes.tolist() == [[60, 40, 140, 60]]


def test_read_voc_reads_every_box_of_an_object(tmp_path):
    assert read_objects(tmp_path, BOX + BOX.replace("140", "180")).boxes[:, 2].tolist() == [140, 180]


def test_read_voc_reads_a_polygon_beside_a_box_as_its_mask(tmp_path):
    sample = read_objects(tmp_path, BOX + build_elements(polygon=DIAMOND))
    assert sample.segmentations[0].points == [[100, 10, 150, 50, 100, 90, 50, 50]]


def test_read_voc_skips_deleted_objects(tmp_path):
    assert len(read_objects(tmp_path, BOX + "<deleted>0</deleted>", BOX + "<deleted>1</deleted>").boxes) == 1


def test_read_voc_reads_flags(tmp_path):
    sample = read_objects(tmp_path, BOX + "<difficult>True</difficult>", BOX + build_attribute("is_crowd", "True"))
    assert sample.difficult.tolist() == [True, False]
    assert sample.crowd.tolist() == [False, True]


@pytest.mark.parametrize(
    ("content", "message"),
    [(BOX + "<angle>30</angle>", "<angle> is 30"), ("", "no <bndbox>"), (BOX.replace("140", "wide"), "<xmax>.*'wide'")],
)
def test_read_voc_refuses_ambiguous_objects(tmp_path, content, message):
    with pytest.raises(BoxwrightError, match=message):
        read_objects(tmp_path, content)


def test_read_voc_prefers_the_label_file_name_to_a_stale_filename(tmp_path):
    text = build_voc_xml((11, 45.7, 30, 60)).replace("<size>", "<filename>old.jpg</filename><size>")
    dataset = read_dataset(write_files(tmp_path, {"a.JPG": None, "old.jpg": None, "a.xml": text}))
    assert get_objects_by_image(dataset) == {"a.JPG": [("cat", [10, 44.7, 30, 60])]}
