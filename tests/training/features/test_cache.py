import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from boxwright import BoxwrightError
from boxwright.training.features import disk_store
from boxwright.training.features.cache import MAX_MEMORY_BYTES, FeatureCache, get_disk_budget_bytes
from support.white_boxes import PoolingExtractor

ENTRY_BYTES = 3500  # slightly more than the file of one 32×32 view


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_store, "RESERVATION_BYTES", 1)
    return tmp_path / "features"


def create_disk_cache(extractor=None):
    return FeatureCache(extractor or PoolingExtractor(), max_memory_bytes=0)


def store_views(cache, pixel_values):
    """Return the keys of one uniform view per value."""
    return [cache.load_or_extract(np.full((32, 32, 3), value, np.uint8))[0] for value in pixel_values]


def store_views_of_earlier_run(cache_directory, pixel_values):
    """Store views with old modification times, oldest first."""
    keys = store_views(create_disk_cache(), pixel_values)
    for seconds, key in enumerate(keys, 1000):
        os.utime(cache_directory / f"{key}.safetensors", (seconds, seconds))
    return keys


def list_keys(cache_directory):
    return {path.stem for path in cache_directory.iterdir()}


def simulate_disk(monkeypatch, cache_directory, capacity_bytes):
    def get_disk_usage(_):
        return SimpleNamespace(free=capacity_bytes - sum(path.stat().st_size for path in cache_directory.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)


def test_feature_cache_reads_entries_from_disk():
    cache = create_disk_cache()
    assert [cache.read_entry(key).features[0][0, 0, 0] for key in store_views(cache, [1, 2])] == [1, 2]


@pytest.mark.parametrize(("identity", "expected_count"), [("first", 1), ("second", 3)])
def test_feature_cache_reuses_entries_of_same_weights_and_pixels(identity, expected_count):
    store_views(FeatureCache(PoolingExtractor("first")), [1, 2])
    extractor = PoolingExtractor(identity)
    store_views(FeatureCache(extractor), [1, 2, 3])
    assert len(extractor.inputs) == expected_count


def test_feature_cache_replaces_truncated_entry(cache_directory):
    (key,) = store_views(create_disk_cache(), [7])
    os.truncate(cache_directory / f"{key}.safetensors", 100)
    cache = create_disk_cache()
    store_views(cache, [7])
    assert cache.read_entry(key).features[0][0, 0, 0] == 7


def test_feature_cache_evicts_least_recently_used_entry(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_store, "MAX_DISK_BYTES", 3 * ENTRY_BYTES)
    reused_key, _, newest_key = store_views_of_earlier_run(cache_directory, [1, 2, 3])
    _, added_key = store_views(create_disk_cache(), [1, 4])
    assert list_keys(cache_directory) == {reused_key, newest_key, added_key}


def test_feature_cache_never_evicts_entries_of_current_run(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_store, "MAX_DISK_BYTES", 3 * ENTRY_BYTES)
    cache = create_disk_cache()
    keys = store_views(cache, range(10))
    assert list_keys(cache_directory) == set(keys[:3])
    assert cache.is_full


def test_feature_cache_stays_within_limit_on_threads(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_store, "MAX_DISK_BYTES", 5 * ENTRY_BYTES)
    views = (np.full((32, 32, 3), value, np.uint8) for value in range(40))
    entries = list(create_disk_cache().stream_entries(views))
    assert [entry.features[0][0, 0, 0] for _, entry in entries] == list(range(40))
    assert len(list_keys(cache_directory)) == 5


def test_feature_cache_leaves_minimum_free_space(cache_directory, monkeypatch):
    simulate_disk(monkeypatch, cache_directory, disk_store.MIN_FREE_BYTES + 2 * ENTRY_BYTES)
    store_views(create_disk_cache(), range(5))
    assert len(list_keys(cache_directory)) == 2


def test_feature_cache_uses_memory_when_disk_is_full(cache_directory, monkeypatch):
    simulate_disk(monkeypatch, cache_directory, 0)
    cache = FeatureCache(PoolingExtractor())
    (key,) = store_views(cache, [5])
    assert cache.read_entry(key).features[0][0, 0, 0] == 5
    assert not cache.is_full


def test_feature_cache_never_evicts_foreign_file(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_store, "MAX_DISK_BYTES", 0)
    cache = create_disk_cache()
    foreign_path = cache_directory / "my-weights.safetensors"
    foreign_path.write_bytes(b"weights")
    os.utime(foreign_path, (1, 1))
    store_views(cache, [1])
    assert foreign_path.read_bytes() == b"weights"


def test_feature_cache_leaves_no_partial_file_after_write_error(cache_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", raise_disk_full)
    with pytest.raises(BoxwrightError, match="No space left"):
        store_views(create_disk_cache(), [1])
    assert list_keys(cache_directory) == set()


@pytest.mark.parametrize(
    ("capacity_bytes", "expected_bytes"),
    [(10**12, 20 * 10**9), (10 * 10**9, 8 * 10**9), (3 * 10**9, 2 * 10**9), (0, MAX_MEMORY_BYTES)],
)
def test_disk_budget_follows_available_space(cache_directory, monkeypatch, capacity_bytes, expected_bytes):
    simulate_disk(monkeypatch, cache_directory, capacity_bytes)
    assert get_disk_budget_bytes() == expected_bytes
