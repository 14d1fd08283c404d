"""The loader is meant for a GPU, but runs on any device."""

import numpy as np
import pytest
import torch
from PIL import Image

from boxwright.data.dataset import Sample
from boxwright.images.transforms import PADDING_VALUE
from boxwright.training.distributed.process_group import DistributedContext
from boxwright.training.loaders.device_loader import DeviceImageLoader, can_load_on_device
from boxwright.training.loaders.sample import TrainingSample

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]
GEOMETRIC_AUGMENTATIONS = ("mosaic", "scale", "flip", "vertical_flip", "rotate90")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Black images of several shapes. Each has one rectangle, whose label is the channel that is 255 inside it."""
    directory = tmp_path_factory.mktemp("rectangles")
    result = []
    for index, (width, height) in enumerate([(96, 64), (60, 96), (400, 300), (48, 48), (96, 96), (80, 50)]):
        x1, y1, x2, y2 = width // 8, height // 4, width // 2, height * 7 // 8
        pixels = np.zeros((height, width, 3), np.uint8)
        pixels[y1:y2, x1:x2, index % 3] = 255
        path = directory / f"{index}.png"
        Image.fromarray(pixels).save(path)
        result.append(
            TrainingSample.from_sample(Sample.from_boxes(path, (width, height), [[x1, y1, x2, y2]], [index % 3]))
        )
    return result


def create_loader(samples, augmentations, device="cpu", **options):
    options = {"input_size": 96, "canvas_size": (96, 80), "batch_size": 12, "seed": 0} | options
    return DeviceImageLoader(samples, device=torch.device(device), augmentations=augmentations, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_device_loader_boxes_match_rendered_objects(samples, device):
    batch = create_loader(samples, GEOMETRIC_AUGMENTATIONS, device).load_batch(0, 0.0)
    targets = batch.targets
    is_certain = np.zeros(batch.images.shape, bool)
    is_possible = np.zeros(batch.images.shape, bool)
    for view_index, box, label in zip(targets.batch_indices, targets.boxes.tolist(), targets.labels, strict=True):
        x1, y1, x2, y2 = map(round, box)
        is_certain[view_index, y1 + 1 : max(y2 - 1, 0), x1 + 1 : max(x2 - 1, 0), label] = True
        is_possible[view_index, max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1, label] = True
    is_object = batch.images.cpu().numpy() > 150
    assert len(targets.boxes) > len(batch.images)
    assert is_object[is_certain].all()
    assert not is_object[~is_possible].any()


@pytest.mark.parametrize("device", DEVICES)
def test_device_loader_copies_unaugmented_image_and_pads(samples, device):
    batch = create_loader(samples[:1], (), device, batch_size=1).load_batch(0, 0.0)
    top = round(float(batch.targets.boxes[0, 1] - samples[0].boxes[0, 1]))
    expected = np.full((80, 96, 3), PADDING_VALUE, np.uint8)
    expected[top : top + 64] = Image.open(samples[0].path)
    np.testing.assert_array_equal(batch.images[0].cpu(), expected)


def test_device_loader_final_phase_has_one_image_per_view(samples):
    batch = create_loader(samples, GEOMETRIC_AUGMENTATIONS, final_canvas_size=(128, 96)).load_batch(0, 0.9)
    assert batch.images.shape == (12, 96, 128, 3)
    assert len(batch.sample_indices) == 12


def test_device_loader_ranks_divide_single_process_batch(samples):
    augmentations = (*GEOMETRIC_AUGMENTATIONS, "colour")
    expected = create_loader(samples, augmentations).load_batch(3, 0.5).images
    loaders = [
        create_loader(samples, augmentations, distributed=DistributedContext(rank=rank, world_size=2))
        for rank in range(2)
    ]
    assert torch.equal(torch.cat([loader.load_batch(3, 0.5).images for loader in loaders]), expected)


def test_can_load_on_device_excludes_cpu(samples):
    assert not can_load_on_device(samples, 96, torch.device("cpu"))
