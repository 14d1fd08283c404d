"""Orientations, with NumPy's rotations and flips as the oracle."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from boxwright.data.dataset import Sample
from boxwright.training.loaders.cached_views import ViewRenderer
from boxwright.training.loaders.device_loader import DeviceImageLoader
from boxwright.training.loaders.image_loader import ImageLoader
from boxwright.training.loaders.sample import TrainingSample

SIZE = 32
BOX = (4, 8, 12, 16)
VIEW_COUNT = 64
PIXELS = np.random.default_rng(0).integers(256, size=(SIZE, SIZE, 3), dtype=np.uint8)
ROTATED_PIXELS = [np.rot90(PIXELS, count) for count in range(4)]


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    path = tmp_path_factory.mktemp("noise") / "noise.png"
    Image.fromarray(PIXELS).save(path)
    return TrainingSample.from_sample(Sample.from_boxes(path, (SIZE, SIZE), [BOX], [0]))


def load_batch(loader_type, sample, augmentations, **options):
    options |= {"input_size": SIZE, "canvas_size": (SIZE, SIZE), "batch_size": VIEW_COUNT, "seed": 0}
    return loader_type([sample], augmentations=augmentations, **options).load_batch(0, 0)


def render_views(loader_name, sample, augmentations):
    if loader_name == "cached":
        renderer = ViewRenderer([sample], SIZE, 16, augmentations)
        return [renderer.render_view(index)[1] for index in range(VIEW_COUNT)]
    if loader_name == "device":
        return load_batch(DeviceImageLoader, sample, augmentations, device=torch.device("cpu")).images.numpy()
    return load_batch(ImageLoader, sample, augmentations).images.numpy()


@pytest.mark.parametrize("loader_name", ["image", "cached", "device"])
@pytest.mark.parametrize(
    ("augmentations", "expected_views"),
    [
        (["vertical_flip"], [PIXELS, np.flipud(PIXELS)]),
        (["rotate90"], ROTATED_PIXELS),
        (["rotate90", "flip"], [*ROTATED_PIXELS, *map(np.fliplr, ROTATED_PIXELS)]),
    ],
)
def test_loader_renders_exactly_the_enabled_orientations(sample, loader_name, augmentations, expected_views):
    views = render_views(loader_name, sample, augmentations)
    assert {view.tobytes() for view in views} == {view.tobytes() for view in expected_views}


def test_masks_and_proposals_follow_the_orientation(sample):
    left, top, right, bottom = BOX
    annotated = replace(sample, mask_targets=PIXELS[None, top:bottom, left:right, 0], proposals=sample.boxes)
    batch = load_batch(ImageLoader, annotated, ["rotate90", "flip", "vertical_flip"])
    boxes = batch.targets.mask_boxes.long()
    crops = [image[y1:y2, x1:x2, 0] for image, (x1, y1, x2, y2) in zip(batch.images, boxes, strict=True)]
    assert batch.targets.masks.equal(torch.stack(crops))
    assert batch.targets.proposals.equal(batch.targets.boxes)
