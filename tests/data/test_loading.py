import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import build_coco_json, build_voc_xml, get_objects_by_image, get_problem_codes, write_files

BOX_ROW = "0 .5 .5 .2 .2"


def test_read_dataset_keeps_empty_label_file_as_negative(tmp_path):
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": "", "classes.txt": "cat"}))
    assert get_objects_by_image(dataset) == {"a.jpg": []}


def test_read_dataset_skips_and_counts_unlabeled_image(tmp_path, caplog):
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": BOX_ROW, "b.jpg": None}))
    assert list(get_objects_by_image(dataset)) == ["a.jpg"]
    assert "1 images without labels" in caplog.text


@pytest.fixture
def directory_with_same_stem_negative(tmp_path):
    files = {"images/dogs/1.png": None, "images/no_dogs/1.png": None, "labels/dogs/1.txt": BOX_ROW}
    return write_files(tmp_path, files)


def test_read_dataset_counts_unlabeled_image_with_labeled_stem(directory_with_same_stem_negative):
    (problem,) = read_dataset(directory_with_same_stem_negative).problems
    assert (problem.problem_type.code, problem.file.parent.name) == ("image-without-label", "no_dogs")


def test_missing_labels_empty_adds_image_with_labeled_stem(directory_with_same_stem_negative):
    dataset = read_dataset(directory_with_same_stem_negative, missing_labels="empty")
    assert {sample.path.parent.name: len(sample.boxes) for sample in dataset.samples} == {"dogs": 1, "no_dogs": 0}


@pytest.mark.parametrize("directory_name", ["SegmentationClass", "masks", "train_masks", "previews"])
def test_missing_labels_empty_does_not_add_masks(tmp_path, directory_name):
    files = {"images/1.png": None, f"{directory_name}/1.png": None, "labels/1.txt": BOX_ROW}
    dataset = read_dataset(write_files(tmp_path, files), missing_labels="empty")
    assert [sample.path for sample in dataset.samples] == [tmp_path / "images/1.png"]


def test_missing_labels_empty_follows_declared_splits(tmp_path):
    files = {"a.jpg": None, "a.txt": BOX_ROW, "b.jpg": None, "train.txt": "a.jpg", "val.txt": "b.jpg"}
    dataset = read_dataset(write_files(tmp_path, files), missing_labels="empty")
    assert [sample.path.name for sample in dataset.splits["val"]] == ["b.jpg"]


def test_read_dataset_counts_unsupported_images(tmp_path):
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": None, "a.txt": BOX_ROW, "b.dng": "raw", "c.JXL": "raw"}))
    assert get_problem_codes(dataset) == ["unsupported-image-format"] * 2


@pytest.fixture
def directory_with_two_formats(tmp_path):
    files = {
        "1.jpg": None,
        "2.jpg": None,
        "a.json": build_coco_json({1: "cat"}, {"category_id": 1}),
        "1.xml": build_voc_xml((1, 1, 9, 9)),
    }
    return write_files(tmp_path, files)


def test_read_dataset_warns_about_second_format(directory_with_two_formats, caplog):
    assert read_dataset(directory_with_two_formats).format == "coco"
    assert "also contains voc labels" in caplog.text


def test_format_selects_among_several(directory_with_two_formats):
    assert read_dataset(directory_with_two_formats, format="voc").format == "voc"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "contains no labels"),
        ({"a.xml": build_voc_xml()}, "pass the image directory as images"),
        ({"a.xml": build_voc_xml(), "a.dng": "raw"}, r"unsupported format: .*a\.dng"),
        ({"a.jpg": None, "a.xml": "<annotation><object>"}, r"a\.xml is not valid XML"),
        ({"a.json": build_coco_json({1: "cat"})[:-5]}, r"a\.json is not valid"),
        ({"a.json": build_coco_json({1: "cat"}), "b.json": build_coco_json({1: "dog"})}, r"a\.json.*b\.json"),
    ],
)
def test_read_dataset_error_names_cause(tmp_path, files, message):
    with pytest.raises(BoxwrightError, match=message):
        read_dataset(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("name", "class_count", "image_counts"),
    [
        ("bccd", 3, {"train": 205, "val": 87, "trainval": 292, "test": 72}),
        ("aquarium", 7, {"train": 448, "val": 127}),
        pytest.param("voc07", 20, {"train": 2500, "val": 500}, marks=pytest.mark.slow),
        ("coco-person", 1, {"train": 160, "val": 50}),
    ],
)
def test_read_dataset_loads_public_dataset(shared_data_directory, name, class_count, image_counts):
    dataset = read_dataset(shared_data_directory / name)
    assert len(dataset.classes) == class_count
    assert {split: len(samples) for split, samples in dataset.splits.items()} == image_counts
    assert all(sample.path.is_file() for sample in dataset.samples)


@pytest.mark.parametrize(
    "export_name",
    ["coco_format_v2", "pascalvoc_format", "yolo_format", "cvat_format", "openimages_format", "labelme_format"],
)
def test_read_dataset_agrees_across_formats(shared_data_directory, export_name):
    directory = shared_data_directory / "formats/one-set"
    expected = get_objects_by_image(read_dataset(directory / "gts/coco_format_v1", images=directory / "images"))
    actual = get_objects_by_image(read_dataset(directory / "gts" / export_name, images=directory / "images"))
    assert sum(map(len, actual.values())) == (19 if export_name == "labelme_format" else 273)
    for image_name, objects in actual.items():
        for class_name, box in objects:
            assert (class_name, pytest.approx(box, abs=1.01)) in expected[image_name]
