"""The exceptions that users see, and helpers for their messages."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager


class BoxwrightError(Exception):
    """An error that the user can fix. The message names the file or parameter, the cause and the remedy."""


class TooLargeError(BoxwrightError):
    """The input exceeds a documented size limit."""


def format_truncated_list(items: Sequence[object], max_count: int = 3) -> str:
    """Join the first `max_count` items for a message: 'a, b, c and 4 more'."""
    text = ", ".join(map(str, items[:max_count]))
    if len(items) > max_count:
        text += f" and {len(items) - max_count} more"
    return text


type ParameterFormatter = Callable[[str, object], str]


def _format_keyword(name: str, value: object) -> str:
    if value is ...:
        return name
    return f"{name}={os.fspath(value) if isinstance(value, os.PathLike) else value!r}"


_parameter_formatter: ParameterFormatter = _format_keyword


def format_parameter(name: str, value: object = ...) -> str:
    """Spell a parameter of the public API for a message: `minutes=0` in Python, `--minutes 0` on the command line."""
    return _parameter_formatter(name, value)


@contextmanager
def use_parameter_formatter(formatter: ParameterFormatter) -> Iterator[None]:
    """Make `format_parameter` call `formatter(name, value)`, in every thread. `value` is `...` if there is none."""
    global _parameter_formatter
    previous_formatter = _parameter_formatter
    _parameter_formatter = formatter
    try:
        yield
    finally:
        _parameter_formatter = previous_formatter
