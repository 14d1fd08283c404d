"""CSV tables of detections and counts that are safe to open in a spreadsheet."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from boxwright.filesystem import open_atomic_file
from boxwright.inference.outputs.layout import COUNTS_TABLE, DETECTIONS_TABLE
from boxwright.output_directory import read_json_lines

FORMULA_PREFIXES = tuple("=+-@\t\r")

type Row = Sequence[object]


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def write_rows(file: BinaryIO, rows: Iterable[Row], encoding: str = "utf-8-sig") -> None:
    """Write CSV with a byte order mark, which Excel needs. Text that would run as a formula gets an apostrophe."""
    text_file = io.TextIOWrapper(file, encoding, "backslashreplace", newline="")
    csv.writer(text_file).writerows(map(_escape_formula, row) for row in rows)
    text_file.detach()


def write_csv(path: Path, rows: Iterable[Row]) -> None:
    """Atomically write `rows` to `path`, as `write_rows` formats them."""
    with open_atomic_file(path) as file:
        write_rows(file, rows)


def generate_detection_rows(results: Iterable[Mapping[str, Any]]) -> Iterator[Row]:
    """Yield a header and one row per detection. `results` are the objects of `Detections.to_json`."""
    yield "image", "frame", "time", "label", "score", "x1", "y1", "x2", "y2"
    for result in results:
        location = result["image"], result.get("frame"), result.get("time")
        for detection in result["detections"]:
            yield *location, detection["label"], detection["score"], *detection["box"]


def generate_count_rows(
    results: Iterable[Mapping[str, Any]], classes: Sequence[str], failures: Mapping[str, str]
) -> Iterator[Row]:
    """Yield a header and one row per image or frame. An unreadable file has empty counts, not zeros."""
    header = ("image", "frame", "time", *classes, "total", "error")
    yield header
    for result in results:
        counts = Counter(detection["label"] for detection in result["detections"])
        class_counts = [counts[name] for name in classes]
        yield result["image"], result.get("frame"), result.get("time"), *class_counts, counts.total(), None
    empty_cells = [None] * (len(header) - 2)
    for image, message in failures.items():
        yield image, *empty_cells, message


def generate_tables(
    results_path: Path, classes: Sequence[str], failures: Mapping[str, str]
) -> dict[str, Iterator[Row]]:
    """Return the lazy rows of each table by file name. `failures` maps an unreadable file to its error message."""
    return {
        DETECTIONS_TABLE: generate_detection_rows(read_json_lines(results_path)),
        COUNTS_TABLE: generate_count_rows(read_json_lines(results_path), classes, failures),
    }
