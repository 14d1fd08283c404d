import os

import pytest

from boxwright.cache_paths import get_compiled_model_cache_directory
from boxwright.inference.backends import compiled_cache
from boxwright.inference.backends.compiled_cache import KEY_LENGTH, read_compiled_graph, write_compiled_graph


@pytest.fixture
def full_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiled_cache, "MAX_CACHE_BYTES", 20)
    directory = get_compiled_model_cache_directory()
    for timestamp, digit in enumerate("ab"):
        write_compiled_graph(digit * KEY_LENGTH, bytes(10))
        os.utime(directory / (digit * KEY_LENGTH), (timestamp, timestamp))
    return directory


def test_write_compiled_graph_evicts_least_recently_used_entry(full_cache_directory):
    read_compiled_graph("a" * KEY_LENGTH)
    write_compiled_graph("c" * KEY_LENGTH, bytes(10))
    assert sorted(path.name[0] for path in full_cache_directory.iterdir()) == ["a", "c"]


def test_write_compiled_graph_keeps_other_files(full_cache_directory):
    (full_cache_directory / "notes.txt").write_bytes(bytes(100))
    write_compiled_graph("c" * KEY_LENGTH, bytes(10))
    assert (full_cache_directory / "notes.txt").exists()
