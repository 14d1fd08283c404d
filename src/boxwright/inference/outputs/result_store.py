"""The state on disk of one set of results: JSON lines, their sources and settings, and their image files."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from boxwright.images.video import is_video
from boxwright.inference.outputs.layout import (
    LIVE_SOURCE_NAME,
    SETTINGS_FILE,
    SOURCES_FILE,
    UNFINISHED_FILE,
    get_absolute_path,
    list_output_names,
)
from boxwright.output_directory import OutputDirectory, encode_json_line, read_json_lines

INCOMPLETE_MTIME = -1  # Never equals a file's modification time, so the source is processed again.


@dataclass(frozen=True, kw_only=True)
class Source:
    """An input file. The field names are stored in `SOURCES_FILE`."""

    image: str  # the path as given, which is the "image" key of its results and depends on the working directory
    name: str  # see `layout`
    absolute_path: str
    relative_path: str  # from the result directory, which identifies the file after both have moved together
    size: int
    mtime_ns: int

    @classmethod
    def from_path(cls, path: Path, name: str, result_directory: Path) -> Self:
        """Describe the file as it is now. A missing file is described too, and reported when it is read."""
        absolute_path = get_absolute_path(path)
        is_same_drive = Path(absolute_path).drive == result_directory.absolute().drive
        status = path.stat() if path.exists() else None
        return cls(
            image=str(path),
            name=name,
            absolute_path=absolute_path,
            relative_path=os.path.relpath(path, result_directory) if is_same_drive else absolute_path,
            size=status.st_size if status else 0,
            mtime_ns=status.st_mtime_ns if status else INCOMPLETE_MTIME,
        )

    @classmethod
    def from_live_source(cls, source_name: str) -> Self:
        """Describe a recording that starts now. It cannot be repeated, so it never equals an earlier one."""
        identity = f"{source_name} ({datetime.now().isoformat(' ', 'milliseconds')})"
        return cls(
            image=source_name, name=LIVE_SOURCE_NAME, absolute_path=identity, relative_path=identity, size=0, mtime_ns=0
        )

    def is_unchanged_since(self, earlier: Source) -> bool:
        """Return whether the file has the size and modification time that it had in `earlier`."""
        return (self.size, self.mtime_ns) == (earlier.size, earlier.mtime_ns)


class ResultStore:
    """A snapshot of the results in a directory. Create another after modifying them."""

    def __init__(self, directory: OutputDirectory, results_name: str) -> None:
        self.directory = directory
        self.results_name = results_name
        self.is_interrupted = (directory.path / UNFINISHED_FILE).exists()
        settings_path = directory.path / SETTINGS_FILE
        self.settings_digest = settings_path.read_bytes() if settings_path.is_file() else None
        self.sources = self._read_sources()  # includes those that an interrupted call did not reach
        self._sources_by_absolute_path = {source.absolute_path: source for source in self.sources}
        self._sources_by_relative_path = {source.relative_path: source for source in self.sources}
        # Each "image" that has results, in the order of the file.
        self.images = dict.fromkeys(result.get("image") for result in self.read_results())

    def read_results(self) -> Iterator[dict[str, Any]]:
        """Yield the JSON object of each image or video frame."""
        return read_json_lines(self.directory.path / self.results_name)

    def find_earlier_source(self, source: Source) -> Source | None:
        """Return the stored record of the same file, however its path was spelled."""
        if source.absolute_path in self._sources_by_absolute_path:
            return self._sources_by_absolute_path[source.absolute_path]
        moved_source = self._sources_by_relative_path.get(source.relative_path)
        return moved_source if moved_source and moved_source.size == source.size else None

    def find_earlier_sources(self, sources: Iterable[Source]) -> set[Source]:
        """Return the stored records of those `sources` that have one."""
        return set(filter(None, map(self.find_earlier_source, sources)))

    def is_complete(self, stored_source: Source) -> bool:
        """Return whether all results of the source were written."""
        if stored_source.image not in self.images or stored_source.mtime_ns == INCOMPLETE_MTIME:
            return False
        # An interruption can stop a video at any frame, unless the results of another source follow.
        is_last = stored_source.image == next(reversed(self.images))
        return not (self.is_interrupted and is_last and is_video(Path(stored_source.image)))

    def select_pending(self, sources: Sequence[Source]) -> list[Source]:
        """Return the sources to process: after an interruption, only those without complete, current results."""

        def is_finished(source: Source) -> bool:
            earlier = self.find_earlier_source(source)
            return earlier is not None and self.is_complete(earlier) and source.is_unchanged_since(earlier)

        return [source for source in sources if not (self.is_interrupted and is_finished(source))]

    def list_output_names(self, sources: Iterable[Source]) -> list[str]:
        """List the names of the image and video files that may belong to `sources`."""
        return [name for source in sources for name in list_output_names(self.directory.path, source.name)]

    def replace_sources(
        self,
        removed: Collection[Source],
        added: Collection[Source],
        settings_digest: bytes,
        added_results: Iterable[dict[str, Any]] = (),
    ) -> None:
        """Drop the records and results of `removed`, then add the new ones. Image files are left to the caller."""
        # A source that an interrupted call never reached gives up its "image" key and its name to another file.
        added_images = {source.image for source in added}
        added_names = {source.name for source in added}
        kept_sources = [
            source if self.is_complete(source) else replace(source, mtime_ns=INCOMPLETE_MTIME)
            for source in self.sources
            if not (source in removed or source.image in added_images or source.name in added_names)
        ]
        kept_images = {source.image for source in kept_sources}
        with self.directory.open_file(self.results_name) as file:
            file.writelines(
                encode_json_line(result) for result in self.read_results() if result.get("image") in kept_images
            )
            file.writelines(map(encode_json_line, added_results))
        write_sources(self.directory, [*kept_sources, *added])
        self.directory.write_file(SETTINGS_FILE, settings_digest)

    def _read_sources(self) -> list[Source]:
        if not self.directory.is_own_file(SOURCES_FILE):
            return []
        return [Source(**record) for record in read_json_lines(self.directory.path / SOURCES_FILE)]


def write_sources(directory: OutputDirectory, sources: Iterable[Source]) -> None:
    """Replace the directory's list of sources."""
    with directory.open_file(SOURCES_FILE) as file:
        file.writelines(encode_json_line(asdict(source)) for source in sources)
