import shutil

import numpy as np
import pytest

import boxwright
from boxwright.artifacts.bundled import resolve_model_path
from boxwright.inference.backends import session_pool
from boxwright.inference.backends.selection import list_installed_runtimes
from boxwright.inference.backends.session_pool import CONCURRENT_CALL_THRESHOLD, SEQUENTIAL_CALL_THRESHOLD, SessionPool
from support.photos import get_photo_path


def acquire_repeatedly(pool, call_count):
    modes = []
    for _ in range(call_count):
        with pool.acquire_sessions() as sessions:
            modes.append(sessions)
    return modes


def test_session_pool_uses_latency_sessions_for_sequential_calls():
    pool = SessionPool("latency", lambda: "throughput")
    assert set(acquire_repeatedly(pool, 2 * CONCURRENT_CALL_THRESHOLD)) == {"latency"}


def test_session_pool_uses_throughput_sessions_under_sustained_concurrency():
    pool = SessionPool("latency", lambda: "throughput")
    with pool.acquire_sessions():
        assert acquire_repeatedly(pool, CONCURRENT_CALL_THRESHOLD)[-2:] == ["latency", "throughput"]


def test_session_pool_returns_to_latency_sessions():
    pool = SessionPool("latency", lambda: "throughput")
    with pool.acquire_sessions():
        acquire_repeatedly(pool, CONCURRENT_CALL_THRESHOLD)
    assert acquire_repeatedly(pool, SEQUENTIAL_CALL_THRESHOLD)[-2:] == ["throughput", "latency"]


@pytest.mark.parametrize("runtime", list_installed_runtimes())
def test_throughput_sessions_give_same_boxes_after_model_file_is_deleted(tmp_path, monkeypatch, runtime):
    monkeypatch.setattr(session_pool, "CONCURRENT_CALL_THRESHOLD", 1)
    monkeypatch.setattr("boxwright.concurrency.get_cpu_count", lambda: 2)
    shutil.copy(resolve_model_path("voc-fast"), tmp_path)
    detector = boxwright.load(tmp_path, runtime=runtime, precision="float32", threads=2)
    (tmp_path / "model.boxwright").unlink()
    expected = detector(get_photo_path("chelsea.png"))
    assert len(expected)
    with detector.session_pool.acquire_sessions() as latency_sessions:  # makes the calls overlap on any machine
        for detections in detector.stream([expected.image] * 3):
            np.testing.assert_allclose(detections.boxes, expected.boxes, atol=0.01)
        assert acquire_repeatedly(detector.session_pool, 1)[0] is not latency_sessions
