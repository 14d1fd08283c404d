"""A runtime's first inference initializes C++ statics that need the GIL, so concurrent first calls can deadlock."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from boxwright.inference.backends.base import serialize_first_call
from boxwright.inference.backends.selection import list_installed_runtimes

# The race exists once per process. The watchdog runs without the GIL, so it can end a deadlocked process.
CONCURRENT_FIRST_CALLS = """
import faulthandler, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from boxwright.artifacts.bundled import resolve_model_path
from boxwright.inference.backends.selection import Backend
from boxwright.inference.loading import create_graph_session, read_model

model = read_model(resolve_model_path("voc-fast"))
session = create_graph_session(model.graphs, model.card.graphs[0], Backend(sys.argv[1], "float32"), 4, stream_count=4)
inputs = {"image": np.zeros((1, 64, 64, 3), np.uint8)}
barrier = threading.Barrier(4)

def run_inference(_):
    barrier.wait()
    return session(inputs)

sys.setswitchinterval(1e-6)
faulthandler.dump_traceback_later(30, exit=True)
with ThreadPoolExecutor(4) as executor:
    list(executor.map(run_inference, range(4)))
"""
PROCESS_COUNTS = {"openvino": 4, "onnxruntime": 1}


@pytest.mark.slow
@pytest.mark.parametrize("runtime", list_installed_runtimes())
def test_session_survives_concurrent_first_calls_in_fresh_processes(runtime):
    for _ in range(PROCESS_COUNTS[runtime]):
        result = subprocess.run([sys.executable, "-c", CONCURRENT_FIRST_CALLS, runtime], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


def test_serialize_first_call_blocks_other_calls_until_it_returns():
    barrier = threading.Barrier(2)

    def wait_for_other_call(tensors):
        barrier.wait(timeout=0.2)

    session = serialize_first_call(wait_for_other_call)
    with ThreadPoolExecutor(2) as executor, pytest.raises(threading.BrokenBarrierError):
        list(executor.map(session, [{}, {}]))


def test_serialize_first_call_lets_later_calls_overlap():
    barrier = threading.Barrier(2)
    session = serialize_first_call(lambda should_wait: barrier.wait(timeout=30) if should_wait else None)
    session(False)
    with ThreadPoolExecutor(2) as executor:
        assert sorted(executor.map(session, [True, True])) == [0, 1]
