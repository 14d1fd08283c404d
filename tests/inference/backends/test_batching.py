import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import boxwright
from boxwright.inference.backends import onnxruntime_backend
from boxwright.inference.backends.batching import BatchingSession
from support.photos import get_photo_path


def run_queued_calls(session, calls):
    """Run the first call, and the others once all of them are queued. Return the futures and the batch sizes."""
    batch_sizes = []
    first_call_started = threading.Event()

    def run_session(tensors):
        if not first_call_started.is_set():
            first_call_started.set()
            while len(batching_session._pending) < len(calls) - 1:
                time.sleep(0.001)
        batch_sizes.append(len(tensors["image"]))
        return session(tensors)

    batching_session = BatchingSession(run_session, ["image"])
    with ThreadPoolExecutor(len(calls)) as executor:
        futures = [executor.submit(batching_session, calls[0])]
        first_call_started.wait()
        futures += [executor.submit(batching_session, tensors) for tensors in calls[1:]]
    return futures, batch_sizes


def create_calls(widths):
    return [{"image": np.full((1, width), index)} for index, width in enumerate(widths)]


def double_image(tensors):
    return {"output": 2 * tensors["image"]}


def test_batching_session_batches_queued_calls_by_shape():
    _, batch_sizes = run_queued_calls(double_image, create_calls([2, 2, 3, 2, 3, 2]))
    assert sorted(batch_sizes) == [1, 2, 3]


@pytest.mark.parametrize(
    "session",
    [
        double_image,
        lambda tensors: {"output": 2 * tensors["image"].reshape(1, 2)},
        lambda tensors: {"output": 2 * tensors["image"].reshape(1, -1)},
    ],
    ids=["dynamic-batch", "raises-on-batch", "flattens-batch"],
)
def test_batching_session_returns_each_call_its_own_output(session):
    futures, _ = run_queued_calls(session, create_calls([2] * 5))
    assert [future.result()["output"].tolist() for future in futures] == [[[2 * index] * 2] for index in range(5)]


def test_batching_session_shares_vector_outputs():
    futures, _ = run_queued_calls(lambda tensors: {"image_size": np.array([64, 48])}, create_calls([2] * 3))
    assert [future.result()["image_size"].tolist() for future in futures] == [[64, 48]] * 3


def test_batching_session_raises_only_in_the_failing_call():
    def reject_twos(tensors):
        if (tensors["image"] == 2).any():
            raise RuntimeError("invalid input")
        return double_image(tensors)

    futures, _ = run_queued_calls(reject_twos, create_calls([2] * 4))
    assert [future.exception() is not None for future in futures] == [False, False, True, False]


def test_gpu_detector_gives_same_boxes_in_batches(monkeypatch):
    create_session = onnxruntime_backend.create_session
    monkeypatch.setattr(
        onnxruntime_backend, "create_session", lambda graph, source, *_: create_session(graph, source, "cpu", 1, 1)
    )
    detector = boxwright.load("voc-fast", device="cuda")
    pixels = detector.preprocess(get_photo_path("chelsea.png"), size=128).view.pixels
    calls = [{"image": np.roll(pixels, shift, 1)[None]} for shift in range(4)]
    with detector.session_pool.acquire_sessions() as sessions:
        futures, batch_sizes = run_queued_calls(sessions["network"]._session, calls)
        expected = [sessions["network"](tensors)["raw0"] for tensors in calls]
    assert batch_sizes == [1, 3]
    np.testing.assert_allclose([future.result()["raw0"] for future in futures], expected, atol=1e-3)
