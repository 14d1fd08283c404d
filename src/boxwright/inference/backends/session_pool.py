"""A model's sessions in latency mode, where one call uses all cores, and throughput mode, where calls divide them."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from boxwright.concurrency import get_default_worker_count
from boxwright.errors import BoxwrightError
from boxwright.inference.backends.base import Session

type Sessions = Mapping[str, Session]  # by graph name

# Creating the throughput sessions takes about as long as 15 calls, so a short burst of calls does not repay it.
CONCURRENT_CALL_THRESHOLD = 24
SEQUENTIAL_CALL_THRESHOLD = 3


def get_request_thread_count() -> int:
    """Return a number of calling threads that keeps every stream of a throughput session supplied with input."""
    return get_default_worker_count() + 2


class SessionPool:
    """Selects the mode by whether calls overlap, since a server or a shared detector cannot know that in advance.

    The throughput sessions are created once `CONCURRENT_CALL_THRESHOLD` calls have overlapped another. Latency mode
    resumes whenever `SEQUENTIAL_CALL_THRESHOLD` consecutive calls have overlapped none.
    """

    def __init__(
        self, latency_sessions: Sessions, create_throughput_sessions: Callable[[], Sessions] | None = None
    ) -> None:
        self.reopen: Callable[[], SessionPool] | None = None  # picklable; set if the model came from a file
        self._latency_sessions = latency_sessions
        self._throughput_sessions = latency_sessions
        self._create_throughput_sessions = create_throughput_sessions
        self._lock = threading.Lock()
        self._active_call_count = 0
        self._concurrent_call_count = 0
        self._sequential_call_count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reopen is None:
            raise BoxwrightError("Only a detector that was loaded from a model file can be pickled.")
        return self.reopen, ()

    @contextmanager
    def acquire_sessions(self) -> Iterator[Sessions]:
        """Yield the sessions for one call."""
        create_sessions = None
        with self._lock:
            self._active_call_count += 1
            if self._active_call_count == 1:
                self._sequential_call_count += 1
            else:
                self._sequential_call_count = 0
                self._concurrent_call_count += 1
                if self._concurrent_call_count == CONCURRENT_CALL_THRESHOLD:
                    create_sessions = self._create_throughput_sessions
            is_sequential = self._sequential_call_count >= SEQUENTIAL_CALL_THRESHOLD
        try:
            if create_sessions:  # Other calls continue in latency mode meanwhile.
                self._throughput_sessions = create_sessions()
                self._create_throughput_sessions = None  # releases the graphs' bytes
            yield self._latency_sessions if is_sequential else self._throughput_sessions
        finally:
            with self._lock:
                self._active_call_count -= 1
