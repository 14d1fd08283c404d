"""Validation of arguments and optional dependencies."""

from collections.abc import Collection
from importlib.util import find_spec

from boxwright.errors import BoxwrightError, format_parameter


def require_extra(extra: str, *modules: str) -> None:
    """Raise with the install command of `extra` unless all `modules` are installed."""
    missing_modules = [module for module in modules if find_spec(module) is None]
    if missing_modules:
        raise BoxwrightError(
            f"This needs {', '.join(missing_modules)}, from the '{extra}' extra. "
            f'In your Boxwright checkout, run: pip install ".[{extra}]"'
        )


def require_choice(parameter: str, value: str, choices: Collection[str]) -> None:
    """Raise unless `value` is one of `choices`. `parameter` is the keyword in the Python API."""
    if value not in choices:
        raise BoxwrightError(f"{format_parameter(parameter, value)} is not valid. Choose from: {', '.join(choices)}.")


def require_between(parameter: str, value: float | None, minimum: float, maximum: float) -> None:
    """Raise unless `value` is None or within the inclusive range. `parameter` is the keyword in the Python API."""
    if value is not None and not minimum <= value <= maximum:
        raise BoxwrightError(
            f"{format_parameter(parameter, value)} is out of range: "
            f"it must be between {minimum:.12g} and {maximum:.12g}."
        )
