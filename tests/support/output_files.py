"""Helpers for the tests of what commands write."""

import csv
import json
import os
import sys
from pathlib import Path

import pytest

from support.shapes import draw_shapes

# A small model that detects the generated shapes, so that these tests need no training.
SAVED_RUN_DIRECTORY = Path(__file__).parents[1] / "saved" / "format-1"
LATIN_1_STEM = b"caf\xe9".decode(errors="surrogateescape")
requires_linux_file_names = pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
requires_posix_signals = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def write_images(directory, names, first_seed=1002):
    directory.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(names, first_seed):
        draw_shapes(seed)[0].save(directory / name)
    return directory


def read_visible_files(directory):
    """Return the content of each file that is not hidden, by its relative path."""
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    visible_paths = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    return {path.as_posix(): (directory / path).read_bytes() for path in visible_paths}


def read_results(directory):
    return [json.loads(line) for line in (directory / "detections.jsonl").read_text("utf-8").splitlines()]


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
