"""Adding a manifest to a result directory of Boxwright 0.1, which recorded no checksums.

That version wrote each image file before the JSON line that describes it. So a file is proved to be unmodified if
its name follows from a line, and its inode last changed before the results file did.
"""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from boxwright.filesystem import list_files
from boxwright.images.video import is_video
from boxwright.inference.outputs import layout
from boxwright.inference.outputs.csv_files import generate_tables, write_rows
from boxwright.inference.outputs.result_store import INCOMPLETE_MTIME, Source, write_sources
from boxwright.output_directory import OutputDirectory, read_json_lines

# Videos were closed after the last line, and so were the images in progress at an interruption.
MAX_CLOSE_DELAY_SECONDS = 5


def migrate_result_directory(path: Path, results_names: Sequence[str]) -> None:
    """Record the files that version 0.1 provably wrote to `path`. Does nothing for any other directory."""
    settings_path = path / layout.SETTINGS_FILE
    if (path / layout.SOURCES_FILE).exists() or not settings_path.is_file():
        return
    results_path = next((path / name for name in results_names if (path / name).is_file()), None)
    if results_path is None or not re.fullmatch(rb"[0-9a-f]{64}", settings_path.read_bytes()):
        return
    with OutputDirectory(path).lock() as directory:
        sources = _infer_sources(results_path)
        directory.adopt_files([results_path.name, layout.SETTINGS_FILE])
        directory.adopt_files({*_list_unmodified_files(results_path, sources), *_list_files_in_progress(results_path)})
        directory.adopt_files(_list_unmodified_tables(results_path))
        write_sources(directory, sources)


def _get_change_time(path: Path) -> float:
    status = path.stat()
    return max(status.st_mtime, status.st_ctime)


def _infer_sources(results_path: Path) -> list[Source]:
    directory = results_path.parent
    marker_path = directory / layout.UNFINISHED_FILE
    read_time_ns = (marker_path if marker_path.exists() else results_path).stat().st_mtime_ns
    sources = []
    for image in dict.fromkeys(str(result.get("image")) for result in read_json_lines(results_path)):
        source = Source.from_path(Path(image), _infer_source_name(Path(image), directory), directory)
        if source.mtime_ns > read_time_ns:
            source = replace(source, mtime_ns=INCOMPLETE_MTIME)
        sources.append(source)
    return sources


def _infer_source_name(image_path: Path, directory: Path) -> str:
    """Return the longest trailing part of `image_path` for which the directory has an output."""
    parts = Path(layout.get_absolute_path(image_path)).parts[1:]
    for start in range(len(parts)):
        name = str(PurePosixPath(*parts[start:]))
        if any((directory / output_name).exists() for output_name in layout.list_output_names(directory, name)):
            return name
    return image_path.name


def _list_unmodified_files(results_path: Path, sources: Iterable[Source]) -> list[str]:
    directory = results_path.parent
    last_line_time = _get_change_time(results_path)
    deadlines: dict[str, float] = {}
    for source in sources:
        delay = MAX_CLOSE_DELAY_SECONDS if is_video(Path(source.name)) else 0
        deadlines |= dict.fromkeys(layout.list_output_names(directory, source.name), last_line_time + delay)
    return [
        name
        for name, deadline in deadlines.items()
        if (directory / name).is_file() and _get_change_time(directory / name) <= deadline
    ]


def _list_files_in_progress(results_path: Path) -> list[str]:
    """List the images that an interrupted call wrote ahead of their lines."""
    directory = results_path.parent
    marker_path = directory / layout.UNFINISHED_FILE
    if not marker_path.exists():
        return []
    start_time = marker_path.stat().st_mtime
    last_line_time = _get_change_time(results_path)
    return [
        path.relative_to(directory).as_posix()
        for path in list_files(directory)
        if path.suffix in (".jpg", ".png")
        and path.is_file()
        and start_time < path.stat().st_mtime
        and _get_change_time(path) <= last_line_time + MAX_CLOSE_DELAY_SECONDS
    ]


def _list_unmodified_tables(results_path: Path) -> list[str]:
    """List the CSV files that have exactly the content that the results give."""
    directory = results_path.parent
    counts_path = directory / layout.COUNTS_TABLE
    if results_path.name != layout.DETECTIONS_FILE or not counts_path.is_file():
        return []
    with counts_path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        header, *rows = [row for row in csv.reader(file) if row] or [[]]
    classes = header[3:-2]
    failures = {row[0]: row[-1] for row in rows if row[-1]}
    names = []
    for name, expected_rows in generate_tables(results_path, classes, failures).items():
        expected = io.BytesIO()
        write_rows(expected, expected_rows)
        if (directory / name).is_file() and (directory / name).read_bytes() == expected.getvalue():
            names.append(name)
    return names
