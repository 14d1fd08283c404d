"""Create ML JSON."""

import pytest

from boxwright import BoxwrightError, read_dataset
from support.label_files import get_objects_by_image, write_files

CAT = {"label": "cat", "coordinates": {"x": 100, "y": 50, "width": 80, "height": 20}}
NORMALIZED_CAT = {"label": "cat", "coordinates": {"x": 0.5, "y": 0.5, "width": 0.4, "height": 0.2}}


@pytest.mark.parametrize(
    "entry",
    [
        {"image": "a.jpg", "annotations": [CAT]},
        {"imagefilename": "a.jpg", "annotation": [CAT]},
        {"image": "a.jpg", "annotations": [NORMALIZED_CAT]},
    ],
)
def test_read_createml_converts_centers_to_corners(tmp_path, entry):
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": (200, 100), "annotations.json": [entry]}))
    assert dataset.format == "createml"
    assert get_objects_by_image(dataset) == {"a.jpg": [("cat", [60, 40, 140, 60])]}


def test_read_createml_reads_one_file_per_image_as_one_split(tmp_path):
    for stem in ("a", "test"):
        write_files(tmp_path, {f"{stem}.jpg": None, f"{stem}.json": [{"image": f"{stem}.jpg", "annotations": []}]})
    assert {name: len(samples) for name, samples in read_dataset(tmp_path).splits.items()} == {"all": 2}


def test_read_createml_takes_splits_from_directories(tmp_path):
    for split in ("train", "valid"):
        entries = [{"image": "a.jpg", "annotations": [CAT]}]
        write_files(tmp_path, {f"{split}/a.jpg": None, f"{split}/_annotations.createml.json": entries})
    directories = {name: samples[0].path.parent.name for name, samples in read_dataset(tmp_path).splits.items()}
    assert directories == {"train": "train", "val": "valid"}


def test_read_createml_refuses_two_entries_for_one_image(tmp_path):
    entries = [{"image": "a.jpg", "annotations": [CAT]}]
    with pytest.raises(BoxwrightError, match=r"two entries for a\.jpg"):
        read_dataset(write_files(tmp_path, {"a.jpg": None, "new.json": entries, "old.json": entries}))
