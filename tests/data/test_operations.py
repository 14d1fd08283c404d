import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import build_coco_json, build_voc_xml, get_objects_by_image, write_files


def write_dataset(directory, *class_names):
    """Write one image, named after `directory`, with a box of each class."""
    rows = [f"{directory.name}.jpg,{name},{index},0,9,9" for index, name in enumerate(class_names)]
    table = "\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows])
    return write_files(directory, {f"{directory.name}.jpg": None, "labels.csv": table})


def get_unlabeled_names(dataset):
    return {
        sample.path.stem: [dataset.names[label] for label in sample.unlabeled_classes] for sample in dataset.samples
    }


@pytest.fixture
def sources(tmp_path):
    return [write_dataset(tmp_path / "a", "cat", "dog"), write_dataset(tmp_path / "b", "dog", "fox")]


def test_single_dataset_has_no_unlabeled_classes(sources):
    assert get_unlabeled_names(read_dataset(sources[0])) == {"a": []}


def test_merge_marks_classes_that_a_source_lacks(sources):
    assert get_unlabeled_names(read_dataset(sources)) == {"a": ["fox"], "b": ["cat"]}


def test_merge_keeps_unlabeled_classes_of_earlier_merge(sources, tmp_path):
    dataset = read_dataset([write_dataset(tmp_path / "c", "owl"), read_dataset(sources)])
    assert get_unlabeled_names(dataset) == {"c": ["cat", "dog", "fox"], "a": ["owl", "fox"], "b": ["owl", "cat"]}


def test_merge_treats_source_without_classes_as_negatives(sources, tmp_path):
    negatives = write_files(tmp_path / "c", {"c.jpg": None, "c.xml": build_voc_xml()})
    assert get_unlabeled_names(read_dataset([*sources, negatives]))["c"] == []


def test_merge_combines_annotations_of_shared_image(tmp_path):
    files = {
        "1.jpg": None,
        "2.jpg": None,
        "a.json": build_coco_json({1: "cat", 2: "owl"}, {"category_id": 1}),
        "b.json": build_coco_json({1: "dog", 2: "cat"}, {"category_id": 1}, {"category_id": 2}),
    }
    write_files(tmp_path, files)
    dataset = read_dataset([tmp_path / "a.json", tmp_path / "b.json"])
    assert [name for name, _ in get_objects_by_image(dataset)["1.jpg"]] == ["cat", "dog"]
    assert [category.id for category in dataset.classes] == [1, 2, 3]
    assert get_unlabeled_names(dataset) == {"1": [], "2": []}


def test_negatives_are_background_for_every_class(sources, tmp_path):
    dataset = read_dataset(sources, negatives=write_files(tmp_path / "sky", {"sky.jpg": None}))
    assert get_objects_by_image(dataset)["sky.jpg"] == []
    assert get_unlabeled_names(dataset)["sky"] == []


def test_negatives_with_objects_are_refused(sources):
    with pytest.raises(BoxwrightError, match=r"a\.jpg is in negatives"):
        read_dataset(sources, negatives=sources[0])


def test_rename_to_labeled_class_clears_unlabeled_class(sources):
    assert get_unlabeled_names(read_dataset(sources, rename={"fox": "cat"})) == {"a": [], "b": []}


def test_drop_renumbers_unlabeled_classes(sources):
    assert get_unlabeled_names(read_dataset(sources, drop="cat")) == {"a": ["fox"], "b": []}


def test_rename_merges_classes(tmp_path):
    dataset = read_dataset(write_dataset(tmp_path / "a", "Cat", "cat", "tree"), rename={"Cat": "cat", "tree": "oak"})
    assert dataset.names == ["cat", "oak"]
    assert dataset.samples[0].labels.tolist() == [0, 0, 1]


def test_drop_removes_objects(sources):
    assert get_objects_by_image(read_dataset(sources[0], drop=["cat"])) == {"a.jpg": [("dog", [1, 0, 9, 9])]}


def test_drop_refuses_unknown_class(sources):
    with pytest.raises(BoxwrightError, match="drop='cow'"):
        read_dataset(sources, drop="cow")
