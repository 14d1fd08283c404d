import numpy as np
import pytest
from PIL import Image

from boxwright.training.loaders.tiling import MIN_OBJECT_SIZE, split_into_tiles
from support.white_boxes import mark_unlabeled, write_white_box_sample


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    boxes = [(40, 40, 50, 50), (300, 200, 400, 290)]
    sample = write_white_box_sample(tmp_path_factory.mktemp("tiling") / "large.png", (640, 480), boxes)
    return split_into_tiles([mark_unlabeled(sample, (1,))], 128)


def test_split_into_tiles_keeps_small_image_whole(samples):
    assert split_into_tiles(samples[:1], 256) == samples[:1]


def test_split_into_tiles_keeps_boxes_on_objects(tiles):
    assert len(tiles) > 2
    for tile in tiles:
        is_white = np.asarray(Image.open(tile.path).convert("L")) > 127
        is_in_box = np.zeros_like(is_white)
        for x1, y1, x2, y2 in tile.boxes.round().clip(min=0).astype(int):
            is_in_box[y1:y2, x1:x2] = True
        assert (is_white != is_in_box).mean() < 0.02


def test_split_into_tiles_ignores_tiny_objects_without_marking_crowds(tiles):
    ignored_boxes = np.concatenate([tile.boxes[tile.ignore] for tile in tiles])
    assert len(ignored_boxes) > 0
    assert (ignored_boxes[:, 2:] - ignored_boxes[:, :2]).max() < MIN_OBJECT_SIZE
    assert not any(tile.sample.crowd.any() for tile in tiles)


def test_split_into_tiles_preserves_unlabeled_classes(tiles):
    assert {tile.unlabeled_classes for tile in tiles} == {(1,)}
