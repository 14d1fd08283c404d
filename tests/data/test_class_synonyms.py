import pytest

from boxwright.data.class_synonyms import find_equivalent_class

VOC_NAMES = ["aeroplane", "bus", "car", "motorbike", "person", "pottedplant", "tvmonitor"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Cars", "car"),
        ("buses", "bus"),
        ("motorcycle", "motorbike"),
        ("potted_plant", "pottedplant"),
        ("Pedestrians", "person"),
        ("TV", "tvmonitor"),
        ("cart", None),
        ("platelet", None),
    ],
)
def test_find_equivalent_class_matches_spelling_and_synonyms(name, expected):
    assert find_equivalent_class(name, VOC_NAMES) == expected


def test_find_equivalent_class_prefers_exact_name():
    assert find_equivalent_class("person", ["people", "person"]) == "person"
