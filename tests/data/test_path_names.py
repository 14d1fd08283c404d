import pytest

from boxwright.data.path_names import find_split_names


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Validation", "val"),
        ("train2017", "train"),
        ("instances_val2014", "val"),
        ("obj_train_data", "train"),
        ("test_images", "test"),
        ("oidv6-train-annotations-bbox", "train"),
    ],
)
def test_find_split_names_accepts_conventional_name(name, expected):
    assert find_split_names([name]) == {name: expected}


@pytest.mark.parametrize("name", ["train-station", "blood-test-march", "test1", "contest", "valid tickets"])
def test_find_split_names_rejects_incidental_word(name):
    assert find_split_names([name, "train", "val"]) == {"train": "train", "val": "val"}


def test_find_split_names_accepts_names_that_differ_only_by_split():
    names = ["cells_train", "cells_valid", "blood_test", "urine_test"]
    assert find_split_names(names) == {"cells_train": "train", "cells_valid": "val"}
