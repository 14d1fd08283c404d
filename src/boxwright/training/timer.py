"""Measurement of the time that a run has used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic


class BudgetTimer:
    """A stopwatch that starts at construction. On Linux and macOS it stops while the machine is suspended."""

    def __init__(self) -> None:
        self._start_time = monotonic()

    @property
    def elapsed_seconds(self) -> float:
        return monotonic() - self._start_time

    def set_elapsed_seconds(self, seconds: float) -> None:
        self._start_time = monotonic() - seconds

    def create_deadline(self, seconds: float) -> Callable[..., bool]:
        """Return a predicate that becomes true `seconds` from now. It ignores its arguments."""
        deadline_seconds = self.elapsed_seconds + seconds
        return lambda *_: self.elapsed_seconds > deadline_seconds

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the time of the block, such as a download, from the budget."""
        elapsed_seconds = self.elapsed_seconds
        yield
        self.set_elapsed_seconds(elapsed_seconds)
