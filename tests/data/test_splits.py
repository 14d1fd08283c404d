import logging
import shutil

import pytest
from PIL import Image

from boxwright import read_dataset
from boxwright.data.splits import choose_split
from support.shapes import write_shapes


def get_stems(samples):
    return {sample.path.stem for sample in samples}


def test_choose_split_is_stable_when_images_are_added(tmp_path):
    before = choose_split(read_dataset(write_shapes(tmp_path, range(40))))
    after = choose_split(read_dataset(write_shapes(tmp_path, range(90))))
    assert before.val
    assert get_stems(before.val) < get_stems(after.val)
    assert get_stems(before.train) < get_stems(after.train)
    assert get_stems(after.train).isdisjoint(get_stems(after.val))


@pytest.mark.parametrize("relation", ["copy", "resized", "tile"])
def test_choose_split_keeps_related_images_together(tmp_path, relation):
    write_shapes(tmp_path, range(40))
    related_stem = "shapes{}_tile_1" if relation == "tile" else "a-longer-name{}"
    for seed in range(40):
        source_path = tmp_path / f"shapes{seed}.jpg"
        related_path = tmp_path / f"{related_stem.format(seed)}.jpg"
        related_path.with_suffix(".txt").touch()
        if relation == "copy":
            shutil.copy(source_path, related_path)
            continue
        with Image.open(source_path) as image:
            related_image = image.crop((0, 0, 99, 99)) if relation == "tile" else image.resize((200, 150))
            related_image.save(related_path, quality=60)
    val_stems = get_stems(choose_split(read_dataset(tmp_path)).val)
    source_seeds = [seed for seed in range(40) if f"shapes{seed}" in val_stems]
    assert source_seeds
    assert source_seeds == [seed for seed in range(40) if related_stem.format(seed) in val_stems]


def test_group_by_overrides_default_grouping(tmp_path):
    split = choose_split(read_dataset(write_shapes(tmp_path, range(10, 70))), group_by=r"shapes(\d)")
    assert len(split.val) in (10, 20, 30)
    assert {stem[6] for stem in get_stems(split.train)}.isdisjoint(stem[6] for stem in get_stems(split.val))


def test_choose_split_excludes_training_duplicate_from_validation(tmp_path, caplog):
    write_shapes(tmp_path / "train", range(10))
    write_shapes(tmp_path / "val", range(9, 14))
    split = choose_split(read_dataset(tmp_path))
    assert len(split.train) == 10
    assert get_stems(split.val) == {f"shapes{seed}" for seed in range(10, 14)}
    assert "shapes9.jpg" in caplog.text


@pytest.mark.parametrize(
    ("directory_name", "reason"),
    [
        ("test", "the split 'test' is reserved"),
        ("extra", "no split declaration"),
        ("trainval", "they are in the split"),
    ],
)
def test_choose_split_logs_unused_labeled_images(tmp_path, caplog, directory_name, reason):
    write_shapes(tmp_path / "train", range(4))
    write_shapes(tmp_path / directory_name, range(4, 7))
    with caplog.at_level(logging.INFO, "boxwright"):
        choose_split(read_dataset(tmp_path))
    assert f"3 labeled images are not used, because {reason}" in caplog.text


def test_choose_split_never_holds_out_previously_trained_image(shapes_dataset):
    dataset = read_dataset(shapes_dataset)
    first_split = choose_split(dataset)
    path = first_split.val[0].path
    second_split = choose_split(dataset, previously_trained_hashes={first_split.content_hashes[path]})
    assert path.stem in get_stems(second_split.train)


@pytest.mark.slow
def test_choose_split_holds_out_part_of_trainval(shared_data_directory):
    dataset = read_dataset(shared_data_directory / "bccd")
    split = choose_split(dataset, "trainval")
    assert split.val
    assert get_stems(split.train).isdisjoint(get_stems(split.val))
    assert get_stems(split.train) | get_stems(split.val) == get_stems(dataset.splits["trainval"])
