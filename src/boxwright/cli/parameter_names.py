"""Spelling of the Python API's parameters as command-line flags, for messages."""

import os
import shlex
from collections.abc import Iterable
from typing import Any

# Keywords whose flag has another name.
RENAMED_KEYWORDS = {"options": "option", "start_from": "from", "goal": "for"}


class FlagFormatter:
    """A formatter for `errors.use_parameter_formatter`, built from the Click parameters of the running command."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        self._parameters = {parameter.name: parameter for parameter in parameters}

    def __call__(self, name: str, value: object) -> str:
        flag = self._get_flag(RENAMED_KEYWORDS.get(name, name))
        if value is ... or value is True:
            return flag
        if value is False and flag.startswith("--"):
            return f"--no-{flag.removeprefix('--')}"
        return f"{flag} {_format_value(value)}"

    def _get_flag(self, name: str) -> str:
        parameter = self._parameters.get(name)
        if parameter is not None:
            return parameter.opts[0] if parameter.param_type_name == "option" else name.upper()
        # A message may name another command's flag, or describe a value that has no flag.
        return f"--{name.replace('_', '-')}" if name.isidentifier() else name


def _format_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_format_value, value))
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, str | os.PathLike):
        return shlex.quote(str(value))
    return str(value)
