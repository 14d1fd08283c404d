import subprocess
import sys
import threading

import numpy as np
import pytest

import boxwright
from boxwright.errors import BoxwrightError
from boxwright.inference.backends import shape_specialization
from boxwright.inference.backends.selection import list_installed_runtimes
from boxwright.inference.backends.shape_specialization import (
    MAX_INPUT_ELEMENTS,
    MAX_SPECIALIZED_SESSIONS,
    REPEAT_THRESHOLD,
    ShapeSpecializedSession,
)
from support.photos import get_photo_path


def wait_for_compilation():
    with shape_specialization._compilation_lock:
        pass


def create_session(create_specialized=lambda shapes: lambda tensors: shapes):
    wait_for_compilation()
    return ShapeSpecializedSession(lambda tensors: "general", ["image"], create_specialized, stream_count=1)


def call_repeatedly(session, length, call_count=REPEAT_THRESHOLD):
    """Return the result of one more call, after any compilation has finished."""
    tensors = {"image": np.zeros(length, np.uint8)}
    for _ in range(call_count):
        session(tensors)
    wait_for_compilation()
    return session(tensors)


def test_session_specializes_repeated_shape():
    assert call_repeatedly(create_session(), 5) == ((5,),)


def test_session_keeps_general_session_for_other_shapes():
    session = create_session()
    call_repeatedly(session, 5)
    assert call_repeatedly(session, 6, REPEAT_THRESHOLD - 2) == "general"


def test_session_does_not_specialize_large_inputs():
    assert call_repeatedly(create_session(), MAX_INPUT_ELEMENTS + 1) == "general"


def test_session_limits_specialized_session_count():
    session = create_session()
    results = [call_repeatedly(session, length) for length in range(MAX_SPECIALIZED_SESSIONS + 2)]
    assert results.count("general") == 2


def test_session_does_not_wait_for_compilation():
    may_finish = threading.Event()
    session = create_session(lambda shapes: may_finish.wait(30) and (lambda tensors: shapes))
    results = {session({"image": np.zeros(5)}) for _ in range(2 * REPEAT_THRESHOLD)}
    may_finish.set()
    assert results == {"general"}


def test_session_does_not_retry_failed_compilation():
    attempts = []

    def fail_to_compile(shapes):
        attempts.append(shapes)
        raise BoxwrightError("cannot compile")

    session = create_session(fail_to_compile)
    assert [call_repeatedly(session, 5) for _ in range(2)] == ["general"] * 2
    assert len(attempts) == 1


@pytest.mark.slow
@pytest.mark.skipif("openvino" not in list_installed_runtimes(), reason="needs OpenVINO")
def test_detector_gives_same_candidates_after_specialization(monkeypatch):
    monkeypatch.setattr(shape_specialization, "REPEAT_THRESHOLD", 1)
    detector = boxwright.load("voc-fast")
    expected_boxes, expected_scores = detector.candidates(get_photo_path("chelsea.png"))
    for _ in detector.card.graphs:
        wait_for_compilation()
        boxes, scores = detector.candidates(get_photo_path("chelsea.png"))
    with detector.session_pool.acquire_sessions() as sessions:
        assert all(set(session._sessions.values()) - {session._general_session} for session in sessions.values())
    np.testing.assert_allclose(boxes, expected_boxes, atol=1e-3)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-5)


EXIT_DURING_COMPILATION = """
import numpy as np
import boxwright
from boxwright.inference.backends import shape_specialization

shape_specialization.REPEAT_THRESHOLD = 1
boxwright.load("voc-fast")(np.zeros((64, 64, 3), np.uint8))
"""


@pytest.mark.slow
def test_process_exits_cleanly_during_compilation():
    process = subprocess.run([sys.executable, "-c", EXIT_DURING_COMPILATION], capture_output=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, b"")
