import logging
import shutil
from unittest.mock import Mock

import pytest
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from boxwright.images.transforms import PADDING_VALUE
from boxwright.training.distributed.process_group import DistributedContext
from boxwright.training.features import disk_store
from boxwright.training.features.cache import FeatureCache
from boxwright.training.loaders.cached_views import extract_views
from boxwright.training.loaders.feature_loader import CHANNEL_DROPOUT_PROBABILITY, FeatureLoader
from support.white_boxes import (
    FEATURE_STRIDE,
    GEOMETRIC_AUGMENTATIONS,
    PoolingExtractor,
    compute_box_mismatch,
    mark_unlabeled,
    rasterize_boxes,
)


def extract_six_views(samples, cache=None, **options):
    return extract_views(
        cache or FeatureCache(PoolingExtractor()),
        samples,
        view_count=6,
        input_size=256,
        size_divisor=FEATURE_STRIDE,
        augmentations=GEOMETRIC_AUGMENTATIONS,
        **options,
    )


def load_batch(views, samples, step=0, **options):
    loader = FeatureLoader(views, samples, size_divisor=FEATURE_STRIDE, batch_size=4, seed=0, **options)
    return loader.load_batch(step, 0)


@pytest.fixture(scope="module")
def views(samples):
    return extract_six_views(samples)


@given(step=st.integers(0, 1000), has_fixed_grid=st.booleans())
def test_feature_loader_keeps_boxes_on_objects(views, samples, step, has_fixed_grid):
    assert compute_box_mismatch(load_batch(views, samples, step, has_fixed_grid=has_fixed_grid)) < 0.01


@given(step=st.integers(0, 1000))
def test_feature_loader_aligns_features_with_pixels(views, samples, step):
    batch = load_batch(views, samples, step)
    features = batch.features[0]
    expected = F.avg_pool2d(batch.images.permute(0, 3, 1, 2).float(), FEATURE_STRIDE)
    is_padding = (expected == PADDING_VALUE) & (features == 0)
    is_dropped = ~features.any((2, 3), keepdim=True)
    is_equal = (features * (1 - CHANNEL_DROPOUT_PROBABILITY) - expected).abs() < 0.2
    assert (is_equal | is_padding | is_dropped).all()
    assert not is_dropped.all()


def test_feature_loader_slices_global_batch_by_rank(views, samples):
    local_batch = load_batch(views, samples, distributed=DistributedContext(rank=1, world_size=2))
    assert local_batch.features[0].equal(load_batch(views, samples).features[0][2:])


def test_feature_loader_marks_unlabeled_class_over_its_image(samples):
    samples = [samples[0], mark_unlabeled(samples[1], (3,))]
    views = extract_six_views(samples)
    labels = set()
    for step in range(4):
        batch = load_batch(views, samples, step)
        targets = batch.targets
        labels.update(targets.unlabeled_labels.tolist())
        is_unlabeled = rasterize_boxes(batch.images, targets.unlabeled_batch_indices, targets.unlabeled_boxes)
        for mask, image, sample_index in zip(is_unlabeled, batch.images[..., 0], batch.sample_indices, strict=True):
            shows_image = (image == 0) | (image == 255)
            assert (mask[shows_image] == (sample_index == 1)).all()
    assert labels == {3}


def test_feature_loader_extracts_deleted_entries_again(samples, tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(tmp_path / "cache"))
    views = extract_six_views(samples, FeatureCache(PoolingExtractor(), max_memory_bytes=0))
    expected = load_batch(views, samples).features[0]
    shutil.rmtree(tmp_path / "cache")
    assert load_batch(views, samples).features[0].equal(expected)


def test_extract_views_covers_every_sample_before_repeating_one(views):
    assert [view.sample_index for view in views] == [0, 1, 0, 1, 0, 1]


def test_extract_views_stops_at_deadline_with_warning(samples, caplog):
    with caplog.at_level(logging.WARNING, "boxwright"):
        views = extract_six_views(samples, is_deadline_exceeded=lambda: True)
    assert len(views) == 1
    assert "only 1 of the 2 images" in caplog.text


def test_extract_views_stops_when_cache_is_full(samples, monkeypatch):
    monkeypatch.setattr(disk_store, "MAX_DISK_BYTES", 0)
    cache = FeatureCache(PoolingExtractor("uncached"), max_memory_bytes=0)
    assert len(extract_six_views(samples, cache)) == 1


@pytest.mark.parametrize(("max_resident_bytes", "is_read_again"), [(0, True), (1e9, False)])
def test_resident_views_are_read_once(views, samples, monkeypatch, max_resident_bytes, is_read_again):
    options = {"size_divisor": FEATURE_STRIDE, "batch_size": 4, "seed": 0, "max_resident_bytes": max_resident_bytes}
    loader = FeatureLoader(views, samples, **options)
    expected = loader.load_batch(0, 0)
    monkeypatch.setattr(views, "load_features", Mock(wraps=views.load_features))
    assert loader.load_batch(0, 0).features[0].equal(expected.features[0])
    assert views.load_features.called == is_read_again
