from pathlib import Path

import pytest
import typer.main

from boxwright.cli import app
from boxwright.cli.parameter_names import FlagFormatter


@pytest.mark.parametrize(
    ("command", "name", "value", "expected"),
    [
        ("train", "batch_size", 0, "--batch-size 0"),
        ("train", "minutes", 5.0, "--minutes 5"),
        ("train", "start_from", Path("my run"), "--from 'my run'"),
        ("train", "options", ..., "--option"),
        ("train", "resume", True, "--resume"),
        ("train", "pretrained", False, "--no-pretrained"),
        ("train", "levels", (0.0, 4095.0), "--levels 0,4095"),
        ("train", "data", ..., "DATA"),
        ("thresholds", "goal", "f2", "--for f2"),
        ("predict", "resume", True, "--resume"),
    ],
)
def test_flag_formatter_spells_keyword_as_typed(command, name, value, expected):
    assert FlagFormatter(typer.main.get_command(app).commands[command].params)(name, value) == expected
