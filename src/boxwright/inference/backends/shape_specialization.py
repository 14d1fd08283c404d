"""Sessions that are dedicated to frequent input shapes.

Whenever its input shape changes, an OpenVINO session infers every tensor's shape and selects every kernel again, which
can take more than half as long as a small network itself.
"""

import logging
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence

from boxwright.errors import BoxwrightError
from boxwright.inference.backends.base import InputShapes, Session, Tensors, get_input_shapes

log = logging.getLogger(__name__)

# Compilation takes about as long as this many calls, so a short job never starts one.
REPEAT_THRESHOLD = 32
# Each session has its own weights and activations. These limits bound their memory.
MAX_SPECIALIZED_SESSIONS = 6
MAX_INPUT_ELEMENTS = 4_000_000
MAX_COUNTED_SHAPES = 1000

_compilation_lock = threading.Lock()  # held by the process's one compilation thread
if sys.platform != "win32":
    # A child that is forked during a compilation would inherit locks that no thread releases.
    os.register_at_fork(
        before=_compilation_lock.acquire,
        after_in_parent=_compilation_lock.release,
        after_in_child=_compilation_lock.release,
    )


class ShapeSpecializedSession:
    """Runs `general_session` until a session for the input shapes has been created on a background thread.

    No call waits for a compilation. The thread is not a daemon, because a runtime can crash if the process exits inside
    it. The process therefore waits at exit for the rest of at most one compilation.
    """

    def __init__(
        self,
        general_session: Session,
        input_names: Sequence[str],
        create_session: Callable[[InputShapes], Session],
        stream_count: int,
    ) -> None:
        self._general_session = general_session
        self._input_names = input_names
        self._create_session = create_session
        self._sessions: dict[InputShapes, Session] = {}
        self._call_counts: Counter[InputShapes] = Counter()
        self._concurrency_limit = threading.Semaphore(stream_count)  # All sessions share one thread budget.

    def __call__(self, tensors: Tensors) -> Tensors:
        shapes = get_input_shapes(tensors, self._input_names)
        session = self._sessions.get(shapes)
        with self._concurrency_limit:
            outputs = (session or self._general_session)(tensors)
        if session is None:
            self._count_call(shapes, tensors)
        return outputs

    def _count_call(self, shapes: InputShapes, tensors: Tensors) -> None:
        element_count = sum(tensors[name].size for name in self._input_names)
        if len(self._sessions) >= MAX_SPECIALIZED_SESSIONS or element_count > MAX_INPUT_ELEMENTS:
            return
        if len(self._call_counts) >= MAX_COUNTED_SHAPES:
            self._call_counts.clear()
        self._call_counts[shapes] += 1
        if self._call_counts[shapes] >= REPEAT_THRESHOLD and _compilation_lock.acquire(blocking=False):
            self._call_counts.pop(shapes, None)
            try:
                threading.Thread(target=self._add_session, args=(shapes, tensors), daemon=False).start()
            except RuntimeError:  # The interpreter is exiting, or the process has reached its thread limit.
                _compilation_lock.release()

    def _add_session(self, shapes: InputShapes, warm_up_tensors: Tensors) -> None:
        try:
            session = self._create_session(shapes)
            session(warm_up_tensors)
            self._sessions[shapes] = session
        except (BoxwrightError, RuntimeError) as error:
            log.debug("Cannot specialize a session for the input shapes %s: %s", shapes, error)
            self._sessions[shapes] = self._general_session
        finally:
            _compilation_lock.release()
