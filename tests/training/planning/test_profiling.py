"""The profiler, with a cost model in place of the clock."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import boxwright
from boxwright.nn.mask_head import MASKS_PER_IMAGE
from boxwright.training.loaders.feature_loader import CROP_FRACTION
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.planning.profiling import Profiler
from support.training_runs import build_recipe

SECONDS_PER_PIXEL = 1e-7
SECONDS_PER_MASK = 2e-3


class FixedCostProfiler(Profiler):
    def _time_step(self, network, batch):
        mask_count = min(len(batch.targets.boxes), MASKS_PER_IMAGE * len(batch.images))
        return SECONDS_PER_PIXEL * batch.images[..., 0].numel() + SECONDS_PER_MASK * mask_count


class ZeroExtractor:
    workers = 1

    def __call__(self, image):
        height, width = image.shape[:2]
        return SimpleNamespace(features=[np.zeros((height // stride, width // stride, 1)) for stride in (8, 16, 32)])


@pytest.mark.parametrize("size", [160, 320, 640])
def test_profile_predicts_a_step_with_a_full_mask_batch(shapes_dataset, size):
    samples = [TrainingSample.from_sample(sample) for sample in boxwright.read_dataset(shapes_dataset).samples[:8]]
    samples = [replace(sample, mask_targets=np.ones((len(sample.boxes), 4, 4), np.uint8)) for sample in samples]
    profiler = FixedCostProfiler(
        network=build_recipe("faster-rcnn", masks=True)[1],
        frozen_backbone=SimpleNamespace(extractor=ZeroExtractor()),
        device=torch.device("cpu"),
        bfloat16=False,
        world_size=1,
    )
    latency = profiler.measure_image_latency(samples).scale_to(size)
    pixel_count = 0.75 * (CROP_FRACTION * size) ** 2
    expected = SECONDS_PER_PIXEL * pixel_count + SECONDS_PER_MASK * MASKS_PER_IMAGE
    assert latency.head_step + latency.region_step == pytest.approx(expected, rel=0.1)
