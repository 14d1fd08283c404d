from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import boxwright
from boxwright.data.dataset import Sample
from boxwright.images.decode_options import DecodeOptions
from boxwright.training.config import TrainingConfig
from boxwright.training.loaders.preparation import compute_data_digest, matches_data_digest, split_dataset
from support.shapes import CLASS_NAMES, write_shapes

# Written by release 0.1.0 for the levels (0, 200), (0.0, 200.0) and (0, 200.0)
RELEASED_LEVEL_DIGESTS = [
    "016dd75e758add19f8b25f7d6993fbfe1260564779afa093852340918c556ce9",
    "70e1995aeb14aa3eb8bb740c5a9a09ec8d65b36b4d8cfb9fecb419388ec90ed4",
    "edd6ba1e2cc29e7399ec7f4998d20ff6ea76ee4b6b65bddc445b536f5727bdb8",
]


def create_split(options):
    sample = replace(Sample.from_boxes(Path("a.tif"), (9, 9), [[1, 2, 5, 7]], [3]), imaging=options)
    return SimpleNamespace(train=[sample], val=[sample], content_hashes={sample.path: "0123"})


@pytest.mark.parametrize(
    ("options", "released_digest"),
    [
        (DecodeOptions(), "2036ad4d194f4217d650ba619e7cd6db2eeedf8b37d2e45c9adc22e205889c73"),
        (
            DecodeOptions(page=2, channels=(3, 1, 2), levels=(0.0, 4095.5)),
            "f52b0817fd23f4bb1c36ffe407e3400685c0c88e8cb201d081dd6564a477bba2",
        ),
    ],
)
def test_data_digest_equals_that_of_run_format_1(options, released_digest):
    assert compute_data_digest(create_split(options)) == released_digest


@pytest.mark.parametrize("stored_digest", RELEASED_LEVEL_DIGESTS)
@pytest.mark.parametrize(("levels", "expected"), [((0, 200), True), ((0.0, 200.0), True), ((0.0, 200.5), False)])
def test_data_digest_compares_levels_by_value(stored_digest, levels, expected):
    assert matches_data_digest(create_split(DecodeOptions(levels=levels)), stored_digest) == expected


def test_split_dataset_maps_labels_and_unlabeled_classes_to_model_classes(tmp_path):
    dataset = boxwright.read_dataset(write_shapes(tmp_path, range(6)))
    dataset = dataset.map_samples(lambda sample: replace(sample, unlabeled_classes=(0,)))
    _, train_samples, _ = split_dataset(dataset, TrainingConfig(), ["inherited", *CLASS_NAMES], ())
    original = next(sample for sample in dataset.samples if sample.path == train_samples[0].path)
    assert train_samples[0].labels.tolist() == (original.labels + 1).tolist()
    assert train_samples[0].unlabeled_classes == (1,)
