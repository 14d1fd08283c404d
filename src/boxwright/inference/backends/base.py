"""The interface that every backend implements, and the locking that makes its first use safe."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

type Tensors = Mapping[str, NDArray[Any]]
# Takes every tensor computed so far and returns the outputs of its graph. Thread-safe.
type Session = Callable[[Tensors], Tensors]
type InputShapes = tuple[tuple[int, ...], ...]  # in the order of a graph's inputs

# The runtimes' bindings initialize C++ function-local statics on first use, and some initializers call into Python.
# If two threads reach one together, the first holds the static's guard and waits for the GIL, while the second holds
# the GIL and waits for the guard. Every first use of a runtime therefore holds this lock, which releases the GIL.
INITIALIZATION_LOCK = threading.RLock()


def get_input_shapes(tensors: Tensors, input_names: Iterable[str]) -> InputShapes:
    return tuple(tensors[name].shape for name in input_names)


def serialize_first_call(session: Session) -> Session:
    """Wrap `session` so that it runs on one thread at a time until a call has completed."""
    is_warmed_up = False

    def run_session(tensors: Tensors) -> Tensors:
        nonlocal is_warmed_up
        if is_warmed_up:
            return session(tensors)
        with INITIALIZATION_LOCK:
            outputs = session(tensors)
            is_warmed_up = True
        return outputs

    return run_session
