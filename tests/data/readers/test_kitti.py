"""KITTI object labels."""

import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import get_objects_by_image, write_files

VALUES = "0.00 0 -1.58 60.5 40 140 60 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59"
BOX = [60.5, 40, 140, 60]


def read_rows(directory, text):
    return read_dataset(write_files(directory, {"images/a.png": (200, 100), "labels/a.txt": text}))


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [(f"Car {VALUES}", "Car"), (f"Car {VALUES} 0.93\r\n\r\n", "Car"), (f"traffic light {VALUES}", "traffic light")],
)
def test_read_kitti_reads_the_class_and_2d_box(tmp_path, text, expected_name):
    dataset = read_rows(tmp_path, text)
    assert dataset.format == "kitti"
    assert get_objects_by_image(dataset) == {"a.png": [(expected_name, BOX)]}


def test_read_kitti_reads_dont_care_as_a_crowd_of_every_class(tmp_path):
    dataset = read_rows(
        tmp_path, f"Car {VALUES}\nDontCare -1 -1 -10 5 6 7 8 -1 -1 -1 -1000 -1000 -1000 -10\nVan {VALUES}"
    )
    (sample,) = dataset.samples
    assert dataset.names == ["Car", "Van"]
    assert sample.labels[sample.crowd].tolist() == [0, 1]
    assert sample.boxes[sample.crowd].tolist() == [[5, 6, 7, 8]] * 2


def test_read_kitti_matches_the_official_layout(tmp_path):
    files = {"ImageSets/train.txt": "000000", "ImageSets/val.txt": "000001", "ImageSets/test.txt": "000000\n000001"}
    for stem in ("000000", "000001"):
        files |= {
            f"{directory}/{stem}.png": None for directory in ("training/image_2", "training/image_3", "testing/image_2")
        }
        files |= {f"training/label_2/{stem}.txt": f"Car {VALUES}", f"training/calib/{stem}.txt": "P0:" + " 1.0" * 12}
    dataset = read_dataset(write_files(tmp_path, files))
    assert {name: [sample.path for sample in samples] for name, samples in dataset.splits.items()} == {
        "train": [tmp_path / "training/image_2/000000.png"],
        "val": [tmp_path / "training/image_2/000001.png"],
    }


def test_find_kitti_files_skips_a_yolo_polygon_of_the_same_length(tmp_path):
    assert read_rows(tmp_path, "0" + " 0.1 0.2 0.5 0.6" * 3 + " 0.1 0.6").format == "yolo"


@pytest.mark.parametrize(
    ("text", "message"),
    [(f"Car {VALUES}\nCar 1 2 3", "line 2.*14 or 15 numbers"), (f"type 2 {VALUES}", "'type 2' may be a class name")],
)
def test_read_kitti_refuses_ambiguous_rows(tmp_path, text, message):
    with pytest.raises(BoxwrightError, match=message):
        read_rows(tmp_path, text)
