"""The directory that `track` writes to."""

import io
import json
import os
import shutil
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.images.video import Frame
from boxwright.inference.detections import Detections
from boxwright.inference.outputs.csv_files import Row, write_rows
from boxwright.inference.outputs.image_files import open_video_file
from boxwright.inference.outputs.layout import get_absolute_path
from boxwright.output_directory import OutputDirectory, encode_json_line
from boxwright.tracking.counting import Event
from boxwright.tracking.mot_format import MotEncoder
from boxwright.tracking.tracker import Tracker

MOT_FILE = "tracks.txt"
RESULTS_FILE = "tracks.jsonl"
VIDEO_FILE = "tracks.mp4"
EVENTS_FILE = "events.csv"
SUMMARY_FILE = "summary.json"
SOURCE_FILE = ".tracked-source"  # identifies the file or directory that the results came from; empty for a live source
OUTPUT_FILES = (MOT_FILE, RESULTS_FILE, VIDEO_FILE, EVENTS_FILE, SUMMARY_FILE, SOURCE_FILE)
STAGING_DIRECTORY = ".boxwright-tracks"


class TrackDirectory:
    """The results of one source. Tracking the same file again replaces them; anything else needs `overwrite`."""

    def __init__(self, path: Path, source_path: Path | None, *, draw: bool, overwrite: bool) -> None:
        """Validate the call. `source_path` is None for a live source."""
        self._directory = OutputDirectory(path)
        self._source_path = source_path
        self._draw = draw
        self._overwrite = overwrite
        self._require_replaceable()

    def save_results(self, tracker: Tracker, results: Iterable[tuple[Frame, Detections]]) -> Generator[Detections]:
        """Yield the tracked detections of each frame after saving them."""
        with self._directory.lock():
            self._require_replaceable()
            # A live source never completes, so its results cannot wait for that.
            if self._source_path is not None and self._directory.is_own_file(MOT_FILE):
                with self._stage_files() as staging_directory:
                    yield from self._write_files(staging_directory, tracker, results)
            else:
                self._directory.remove_files(OUTPUT_FILES)
                yield from self._write_files(self._directory, tracker, results)

    @contextmanager
    def _stage_files(self) -> Iterator[OutputDirectory]:
        """Yield a hidden directory whose files replace the earlier results if the block succeeds."""
        path = self._directory.path / STAGING_DIRECTORY
        try:
            with OutputDirectory(path).lock() as staging_directory:
                staging_directory.remove_files(OUTPUT_FILES)  # of a killed process
                yield staging_directory
            names = staging_directory.names
            self._directory.require_replaceable(names)
            for name in names:
                self._directory.move_file(path / name, name)
            self._directory.remove_files(set(OUTPUT_FILES) - set(names))
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def _write_files(
        self, directory: OutputDirectory, tracker: Tracker, results: Iterable[tuple[Frame, Detections]]
    ) -> Generator[Detections]:
        directory.write_file(SOURCE_FILE, encode_json_line(self._get_source_keys()))
        directory.write_file(MOT_FILE, b"")
        directory.write_file(RESULTS_FILE, b"")
        directory.write_file(EVENTS_FILE, _encode_csv_rows([Event._fields], "utf-8-sig"))
        mot_encoder = MotEncoder()
        with (
            directory.append_to_file(MOT_FILE) as append_mot_rows,
            directory.append_to_file(EVENTS_FILE) as append_events,
            directory.append_json_lines(RESULTS_FILE) as append_record,
            open_video_file(directory, VIDEO_FILE) as write_frame,
        ):
            try:
                for frame, detections in results:
                    append_events(_encode_csv_rows(tracker.events))
                    append_mot_rows(mot_encoder.add_frame(frame.frame_index, frame.time, detections))
                    append_record(detections.to_json() | tracker.get_counts())
                    if self._draw:
                        write_frame(frame._replace(pixels=np.asarray(tracker.draw(detections, frame.pixels))))
                    yield detections
            finally:
                tracker.finish()
                append_mot_rows(mot_encoder.flush_frames())
                append_events(_encode_csv_rows(tracker.events))
                directory.write_file(SUMMARY_FILE, json.dumps(tracker.get_summary(), indent=1).encode() + b"\n")

    def _get_source_keys(self) -> list[str]:
        """Return the source's absolute path, and the relative one that identifies it after both have moved together."""
        if self._source_path is None:
            return []
        keys = [get_absolute_path(self._source_path)]
        if Path(keys[0]).drive == self._directory.path.absolute().drive:
            keys.append(os.path.relpath(self._source_path, self._directory.path))
        return keys

    def _require_replaceable(self) -> None:
        directory = self._directory
        directory.require_replaceable(name for name in OUTPUT_FILES if self._draw or name != VIDEO_FILE)
        if self._overwrite or not directory.is_own_file(SOURCE_FILE):
            return
        earlier_keys = json.loads((directory.path / SOURCE_FILE).read_bytes())
        if set(earlier_keys).isdisjoint(self._get_source_keys()):
            raise BoxwrightError(
                f"{directory.path} already holds the tracks of another source or an earlier recording. "
                f"Add {format_parameter('overwrite', True)}, or choose another {format_parameter('out')}."
            )


def _encode_csv_rows(rows: Iterable[Row], encoding: str = "utf-8") -> bytes:
    buffer = io.BytesIO()
    write_rows(buffer, rows, encoding)
    return buffer.getvalue()
