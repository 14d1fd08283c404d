from boxwright import read_dataset
from support.label_files import build_coco_json, build_voc_xml, write_files


def read_split_stems(directory):
    splits = read_dataset(directory).splits
    return {name: [sample.path.stem for sample in samples] for name, samples in splits.items()}


def write_voc_images(directory, *names):
    files = {f"{name}.jpg": None for name in names} | {f"{name}.xml": build_voc_xml() for name in names}
    return write_files(directory, files)


def test_directory_with_incidental_split_word_is_no_split(tmp_path):
    write_voc_images(tmp_path, "blood-test-march/a", "harbor/b", "train-station/c")
    assert read_split_stems(tmp_path) == {"all": ["a", "b", "c"]}


def test_document_with_incidental_split_word_is_no_split(tmp_path):
    write_files(tmp_path, {"blood-test-march.json": build_coco_json({1: "cell"})})
    assert list(read_split_stems(tmp_path)) == ["all"]


def test_documents_that_differ_by_split_word_are_splits(tmp_path):
    write_files(tmp_path, dict.fromkeys(["cells_train.json", "cells_val.json"], build_coco_json({1: "cell"})))
    assert list(read_split_stems(tmp_path)) == ["train", "val"]


def test_split_list_overrides_directory_names(tmp_path):
    write_voc_images(tmp_path, "train/a", "train/b", "train/c", "test/d")
    write_files(tmp_path, {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b"})
    assert read_split_stems(tmp_path) == {"train": ["a"], "val": ["b"], "unlisted": ["c"], "test": ["d"]}
