"""YOLO's configuration files and class lists."""

import shutil

import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import get_objects_by_image, get_problem_codes, write_files

BOX_ROW = "0 .5 .5 .2 .2"


def write_images(directory, *names):
    """Write `images/<name>.jpg` and `labels/<name>.txt`, with one object of class 0."""
    files = {f"images/{name}.jpg": None for name in names} | {f"labels/{name}.txt": BOX_ROW for name in names}
    return write_files(directory, files)


def read_split_stems(source):
    return {name: [sample.path.stem for sample in samples] for name, samples in read_dataset(source).splits.items()}


def read_class_names(source):
    return {name: objects[0][0] for name, objects in get_objects_by_image(read_dataset(source)).items()}


@pytest.mark.parametrize(
    "files",
    [
        {"data.yaml": "path: /home/x/set\ntrain: /home/x/set/images/one\nval: C:\\x\\images\\two\nnames: [cat]"},
        {"data.yaml": "path: ../datasets/set\ntrain: images/one\nval: ./images/two/\ntest:\nnames: {0: cat}"},
        {"data.yaml": "train: ../images/one\nval: ../images/two\nnc: 1", "classes.txt": "cat"},
        {
            "obj.data": "train = data/first.txt\nvalid = data/test.txt\nnames = data/obj.names",
            "obj.names": "cat",
            "all.names": "dog",
            "first.txt": "x/a.jpg",
            "test.txt": "x/b.jpg",
        },
    ],
)
def test_config_from_another_machine_resolves_locally(tmp_path, files):
    write_files(write_images(tmp_path, "one/a", "two/b"), files)
    assert read_split_stems(tmp_path) == {"train": ["a"], "val": ["b"]}
    assert read_dataset(tmp_path).names == ["cat"]


def test_path_key_locates_list_files(tmp_path):
    write_images(tmp_path / "parts", "a", "b", "c")
    files = {
        "data.yaml": "path: parts\ntrain: autosplit_train.txt\nval: autosplit_val.txt\nnames: [bolt]",
        "parts/autosplit_train.txt": "./images/a.jpg\n./images/b.jpg",
        "parts/autosplit_val.txt": "./images/c.jpg",
    }
    assert read_split_stems(write_files(tmp_path, files)) == {"train": ["a", "b"], "val": ["c"]}


@pytest.mark.parametrize("is_relative_source", [False, True])
@pytest.mark.parametrize(
    ("source", "config_path", "declarations"),
    [
        ("data.yaml", "data.yaml", "path: fruit\ntrain: images/train\nval: images/val"),
        (".", "data.yaml", "path: fruit\ntrain: images/train\nval: images/val"),
        (".", "data.yaml", "train: fruit/images/train\nval: fruit/images/val"),
        (".", "config/data.yaml", "path: ../fruit\ntrain: images/train\nval: images/val"),
        ("config/data.yaml", "config/data.yaml", "path: ../fruit\ntrain: images/train\nval: images/val"),
        ("config/data.yaml", "config/data.yaml", "path: {root}/fruit\ntrain: images/train\nval: images/val"),
        ("config/data.yaml", "config/data.yaml", "train: {root}/fruit/images/train\nval: ../fruit/images/val"),
    ],
)
def test_config_excludes_sibling_dataset(tmp_path, monkeypatch, is_relative_source, source, config_path, declarations):
    write_images(tmp_path / "fruit", "train/a", "val/b")
    write_images(tmp_path / "tools", "train/a", "val/c", "test/d")
    write_files(tmp_path, {config_path: declarations.format(root=tmp_path) + "\nnames: [apple]"})
    monkeypatch.chdir(tmp_path)
    assert read_split_stems(source if is_relative_source else tmp_path / source) == {"train": ["a"], "val": ["b"]}


def test_labels_outside_declared_directories_are_counted(tmp_path):
    write_images(tmp_path / "fruit", "train/a")
    write_images(tmp_path / "tools", "train/b", "train/c")
    write_files(tmp_path, {"data.yaml": "path: fruit\ntrain: images/train\nnames: [apple]"})
    assert get_problem_codes(read_dataset(tmp_path)) == ["outside-declared-dataset"] * 2


def test_copied_directory_ignores_absolute_path_of_original(tmp_path):
    original = write_images(tmp_path / "original", "train/a")
    write_files(original, {"data.yaml": f"path: {original}\ntrain: images/train\nnames: [cat]"})
    copy = shutil.copytree(original, tmp_path / "copy")
    assert read_dataset(copy).samples[0].path == copy / "images/train/a.jpg"


@pytest.mark.parametrize(
    ("declarations", "expected"),
    [
        ("train: [images/train, images/val]\nval: images/test", {"train": ["a", "b"], "val": ["c"]}),
        ("train: images/test\nval: images/val\ntest: images/val", {"train": ["c"], "val": ["b"], "unlisted": ["a"]}),
        ("train: images\nval: images", {"train": ["c", "a", "b"]}),
    ],
)
def test_declared_splits_override_directory_names(tmp_path, declarations, expected):
    write_images(tmp_path, "train/a", "val/b", "test/c")
    assert read_split_stems(write_files(tmp_path, {"data.yaml": f"{declarations}\nnames: [cat]"})) == expected


def test_missing_split_path_is_reported(tmp_path):
    write_images(tmp_path, "train/a")
    write_files(tmp_path, {"data.yaml": "train: images/train\nval: lists/holdout.txt\nnames: [cat]"})
    assert get_problem_codes(read_dataset(tmp_path)) == ["missing-split-path"]


@pytest.mark.parametrize(
    ("name", "template"), [("classes.txt", "{}\n{}"), ("obj.names", "{}\n{}"), ("data.yaml", "names: [{}, {}]")]
)
def test_each_directory_uses_its_own_class_list(tmp_path, name, template):
    write_files(write_images(tmp_path / "monday", "a"), {name: template.format("bolt", "nut")})
    write_files(write_images(tmp_path / "tuesday", "b"), {name: template.format("nut", "bolt")})
    assert read_class_names(tmp_path) == {"a.jpg": "bolt", "b.jpg": "nut"}


def test_class_absent_from_directory_list_is_unlabeled(tmp_path):
    write_files(write_images(tmp_path / "monday", "a"), {"classes.txt": "bolt"})
    write_files(write_images(tmp_path / "tuesday", "b"), {"classes.txt": "bolt\nnut"})
    assert [sample.unlabeled_classes for sample in read_dataset(tmp_path).samples] == [(1,), ()]


def test_nested_dataset_keeps_its_own_classes(tmp_path):
    write_files(write_images(tmp_path, "train/a"), {"data.yaml": "train: images/train\nnames: [apple]"})
    write_files(write_images(tmp_path / "tools", "train/b"), {"data.yaml": "train: images/train\nnames: [saw]"})
    assert read_class_names(tmp_path) == {"a.jpg": "apple", "b.jpg": "saw"}


def test_class_without_name_is_named_by_index(tmp_path):
    write_files(write_images(tmp_path, "a"), {"data.yaml": "names:\n  0:\n  1: nut"})
    assert read_dataset(tmp_path).names == ["0", "nut"]


def test_config_may_rename_classes_of_class_list(tmp_path):
    write_files(write_images(tmp_path, "a"), {"data.yaml": "names: [hard hat]", "labels/classes.txt": "helmet"})
    assert read_class_names(tmp_path) == {"a.jpg": "hard hat"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.yaml": "names: [bolt, nut]", "labels/classes.txt": "nut\nbolt"}, r"data\.yaml.*classes\.txt"),
        ({"x/classes.txt": "bolt", "y/classes.txt": "nut"}, "list different classes"),
        ({"fruit.yaml": "names: [apple]", "tools.yaml": "names: [saw]"}, r"fruit\.yaml and .*tools\.yaml"),
        ({"classes.txt": "bolt\nbolt"}, "two classes the same name"),
    ],
)
def test_conflicting_class_lists_are_refused(tmp_path, files, message):
    with pytest.raises(BoxwrightError, match=message):
        read_dataset(write_files(write_images(tmp_path, "a"), files))


@pytest.mark.parametrize("image_name", ["0a1b2c3d-a.jpg", "a.jpg"])
def test_label_studio_yolo_export_is_read(tmp_path, image_name):
    files = {
        f"images/{image_name}": None,
        "labels/0a1b2c3d-a.txt": BOX_ROW,
        "classes.txt": "cat\n",
        "notes.json": {"categories": [{"id": 0, "name": "cat"}], "info": {"contributor": "Label Studio"}},
    }
    assert read_class_names(write_files(tmp_path, files)) == {image_name: "cat"}
