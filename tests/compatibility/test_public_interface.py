"""Released names keep their spelling. New ones may be added."""

import pytest

from boxwright.inference.backends.selection import has_bfloat16
from support.public_interface import JSON_COMMANDS, collect_flags, collect_json_keys, collect_signatures


def test_commands_keep_released_flags(released_interface):
    flags = collect_flags()
    missing = {name: set(released) - set(flags[name]) for name, released in released_interface["flags"].items()}
    assert missing == {name: set() for name in missing}


def test_functions_keep_released_positional_parameters(released_interface):
    signatures = collect_signatures()
    expected = {name: released["positional"] for name, released in released_interface["signatures"].items()}
    assert {name: signatures[name]["positional"][: len(expected[name])] for name in expected} == expected


def test_functions_keep_released_keyword_parameters(released_interface):
    signatures = collect_signatures()
    missing = {
        name: set(released["keyword"]) - {*signatures[name]["keyword"], *signatures[name]["positional"]}
        for name, released in released_interface["signatures"].items()
    }
    assert missing == {name: set() for name in missing}


@pytest.mark.slow
@pytest.mark.parametrize("command", JSON_COMMANDS)
def test_json_output_keeps_released_keys(released_interface, released_directory, monkeypatch, command):
    monkeypatch.chdir(released_directory)
    # A run can check only the precisions that its processor has.
    expected_keys = {key for key in released_interface["json_keys"][command] if has_bfloat16() or "bfloat16" not in key}
    assert expected_keys - set(collect_json_keys(command)) == set()
