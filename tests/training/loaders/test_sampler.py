from collections import Counter
from pathlib import Path

import numpy as np

from boxwright.data.dataset import Sample
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.loaders.sampler import RepeatFactorSampler, compute_repeat_factors


def create_sample(label, is_ignored=False):
    sample = Sample.from_boxes(Path("a.jpg"), (9, 9), [[0, 0, 5, 5]], [label])
    return TrainingSample(sample=sample, ignore=np.array([is_ignored]))


def test_sampler_repeats_images_of_rare_classes():
    samples = [create_sample(1), *[create_sample(0)] * 99]
    sampler = RepeatFactorSampler(compute_repeat_factors(samples), seed=0)
    ten_epochs = Counter(sampler[position] for position in range(1030))
    assert ten_epochs == {0: 40} | dict.fromkeys(range(1, 100), 10)


def test_sampler_reshuffles_each_epoch():
    sampler = RepeatFactorSampler(np.ones(20), seed=0)
    assert [sampler[position] for position in range(20)] != [sampler[position] for position in range(20, 40)]


def test_repeat_factors_exclude_ignored_objects():
    samples = [create_sample(1, is_ignored=True), *[create_sample(0)] * 99]
    assert compute_repeat_factors(samples)[0] == 1
