"""Collects the names that users' programs rely on: flags, signatures and JSON keys."""

import inspect
import json

import typer
from typer.testing import CliRunner

import boxwright
from boxwright.cli import app

DOCUMENTED_METHODS = {
    "Detector": ("__call__", "stream", "candidates", "proposals", "grid", "score_maps"),
    "Detections": ("object_map", "class_map", "summary", "to_json", "to_pandas", "draw"),
}
# Run in a directory that holds `data`, and the runs `yolo` and `faster-rcnn`.
JSON_COMMANDS = (
    "check data",
    "convert data --to voc --out converted",
    "predict data/shapes0.jpg --model faster-rcnn --score 0",
    "evaluate data --model yolo",
    "evaluate data --model faster-rcnn --masks",
    "evaluate data --proposals single",
    "thresholds data --model yolo --out thresholds.boxwright",
    "label data --model yolo --to coco --out labeled",
    "propose data/shapes0.jpg --mode single",
    "inspect unpadded",
    "benchmark --model yolo --runs 1",
    "cache",
    "train data --out new-run --from yolo --epochs 1 --size 96 --device cpu",
)


def collect_flags():
    """Return each command's flags."""
    flags = {}
    for name, command in typer.main.get_command(app).commands.items():
        spellings = (flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts))
        flags[name] = sorted(flag for flag in spellings if flag.startswith("-"))
    return flags


def collect_signatures():
    """Return the positional and keyword parameters of each public function and documented method."""
    functions = {name: getattr(boxwright, name) for name in dir(boxwright)}
    functions |= {f"geometry.{name}": getattr(boxwright.geometry, name) for name in boxwright.geometry.__all__}
    for class_name, method_names in DOCUMENTED_METHODS.items():
        functions |= {f"{class_name}.{name}": getattr(functions[class_name], name) for name in method_names}

    signatures = {}
    for name, function in functions.items():
        if inspect.isfunction(function):
            code = inspect.unwrap(function).__code__
            names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            signatures[name] = {
                "positional": list(names[: code.co_argcount]),
                "keyword": list(names[code.co_argcount :]),
            }
    return signatures


def collect_key_paths(value, prefix=""):
    """Return the dotted path of every key in a JSON value. The elements of a list share their paths."""
    paths = set()
    if isinstance(value, dict):
        for key, child in value.items():
            paths |= {prefix + key} | collect_key_paths(child, f"{prefix}{key}.")
    elif isinstance(value, list):
        for child in value:
            paths |= collect_key_paths(child, prefix)
    return paths


def collect_json_keys(command):
    """Return the key paths of the first JSON value that a command prints."""
    result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return sorted(collect_key_paths(json.JSONDecoder().raw_decode(result.stdout)[0]))
