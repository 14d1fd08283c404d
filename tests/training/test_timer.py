from types import SimpleNamespace

import pytest

from boxwright.training.timer import BudgetTimer


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=100.0)
    monkeypatch.setattr("boxwright.training.timer.monotonic", lambda: clock.seconds)
    return clock


def test_timer_excludes_a_pause(clock):
    timer = BudgetTimer()
    clock.seconds += 3
    with timer.pause():
        clock.seconds += 60
    assert timer.elapsed_seconds == 3


def test_timer_continues_from_restored_seconds(clock):
    timer = BudgetTimer()
    timer.set_elapsed_seconds(40)
    clock.seconds += 2
    assert timer.elapsed_seconds == 42


@pytest.mark.parametrize(("seconds", "expected"), [(4, False), (6, True)])
def test_deadline_is_relative_to_its_creation(clock, seconds, expected):
    timer = BudgetTimer()
    clock.seconds += 10
    is_deadline_exceeded = timer.create_deadline(5)
    clock.seconds += seconds
    assert is_deadline_exceeded() is expected
