import os
import time
from itertools import count

import pytest

from boxwright import concurrency


@pytest.mark.parametrize(("quota", "process_count", "expected"), [(None, 1, 64), (2.5, 1, 3), (0.2, 1, 1), (8, 2, 4)])
def test_get_cpu_count_respects_quota(monkeypatch, quota, process_count, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(concurrency, "read_cpu_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(process_count))
    assert concurrency.get_cpu_count() == expected


def test_map_with_prefetch_reads_bounded_input():
    items = count()
    results = concurrency.map_with_prefetch(str, items, 2)
    assert [next(results), next(results)] == ["0", "1"]
    assert next(items) <= 5


def measure_read_ahead(seconds_per_item, item_count):
    """Return how many later items had been read when each result was yielded."""
    read_count = 0

    def generate_items():
        nonlocal read_count
        for index in range(item_count):
            if seconds_per_item:
                time.sleep(seconds_per_item)
            read_count += 1
            yield index

    return [read_count - index - 1 for index in concurrency.map_with_adaptive_prefetch(int, generate_items(), 4)]


def test_map_with_adaptive_prefetch_does_not_delay_live_source():
    assert measure_read_ahead(0.005, 20) == [0] * 20


def test_map_with_adaptive_prefetch_reads_ahead_of_ready_source():
    assert max(measure_read_ahead(0, 500)) == 4
