"""Cleanup on termination signals."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Windows has no SIGHUP.
TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise `KeyboardInterrupt`, so that they clean up as Ctrl-C does.

    The process then exits with the shell's status for the signal, 128 plus its number.
    """
    received_signal = None

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        nonlocal received_signal
        if received_signal is None:  # A closing terminal sends SIGHUP twice, which must not abort the cleanup.
            received_signal = signal_number
            raise KeyboardInterrupt

    # An ignored signal stays ignored, as `nohup` requires.
    handled_signals = [member for member in TERMINATION_SIGNALS if signal.getsignal(member) == signal.SIG_DFL]
    for member in handled_signals:
        signal.signal(member, handle_signal)
    try:
        yield
    finally:
        for member in handled_signals:
            signal.signal(member, signal.SIG_DFL)
        if received_signal is not None:
            raise SystemExit(128 + received_signal)
