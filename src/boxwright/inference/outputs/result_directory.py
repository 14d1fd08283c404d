"""The directory that `predict` or `propose` writes to: validation, resuming, and replacing earlier results."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

import msgspec

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.inference.outputs import layout
from boxwright.inference.outputs.migration import migrate_result_directory
from boxwright.inference.outputs.result_store import ResultStore, Source
from boxwright.output_directory import OutputDirectory

log = logging.getLogger(__name__)

RESULT_FILES = (layout.DETECTIONS_FILE, layout.PROPOSALS_FILE)
STATE_FILES = (layout.SETTINGS_FILE, layout.SOURCES_FILE, layout.UNFINISHED_FILE)


class JsonResult(Protocol):
    def to_json(self) -> dict[str, Any]: ...


# Yields the results of the sources, and writes their image files to the directory.
type ResultProducer[Result] = Callable[[Sequence[Source], OutputDirectory], Generator[Result]]


class ResultDirectory:
    """One JSON line per image or frame, and image files laid out like their sources.

    Results of other sources are kept. Results that replace earlier ones go to a staging directory until all of them
    are complete. An interrupted call resumes, whether it was staged or not.
    """

    def __init__(
        self,
        path: Path,
        results_name: str,
        roots: Sequence[Path],
        input_paths: Sequence[Path],
        *,
        settings: object,
        overwrite: bool,
        live_source: Source | None = None,
    ) -> None:
        """Validate the call. `input_paths` were found under `roots`; `settings` is all that determines a result.

        A `live_source` takes the place of `roots` and `input_paths`; save its results with `save_live_results`.
        """
        self._path = path
        self._results_name = results_name
        self._overwrite = overwrite
        self._settings_digest = hashlib.sha256(msgspec.json.encode(settings)).hexdigest().encode()
        migrate_result_directory(path, RESULT_FILES)
        self._directory = OutputDirectory(path)
        self._sources = [live_source] if live_source else self._describe_files(roots, input_paths)
        self._read_validated_store()

    def require_replaceable(self, list_names: Callable[[Source], Iterable[str]], tables: Iterable[str] = ()) -> None:
        """Raise if the tables, or the files that `list_names` gives for each source, would replace a user's file."""
        self._directory.require_replaceable(tables)
        for source in self._sources:
            self._directory.require_replaceable(list_names(source))

    def save_results[Result: JsonResult](
        self, produce_results: ResultProducer[Result], write_tables: Callable[[OutputDirectory], None] | None = None
    ) -> Generator[Result]:
        """Yield each result after saving it. `write_tables` is called once all results are in place."""
        with self._directory.lock():
            store = self._read_validated_store()
            pending_sources = self._sources if self._overwrite else store.select_pending(self._sources)
            if self._overwrite:
                needs_staging = any(map(self._directory.is_own_file, RESULT_FILES))
            else:
                needs_staging = any(map(store.is_complete, store.find_earlier_sources(pending_sources)))
            if needs_staging:
                is_committed = yield from self._replace_results(store, pending_sources, produce_results)
                if not is_committed:
                    return
            else:
                yield from self._append_results(store, pending_sources, produce_results)
            if write_tables is not None:
                write_tables(self._directory)
            (self._path / layout.UNFINISHED_FILE).unlink(missing_ok=True)

    def save_live_results[Result: JsonResult](
        self, produce_results: ResultProducer[Result], write_tables: Callable[[OutputDirectory], None]
    ) -> Generator[Result]:
        """Like `save_results`, for a source that never completes: nothing is staged, and any end writes the tables."""
        with self._directory.lock():
            store = self._read_validated_store()
            if self._overwrite:
                stale_names = [*store.list_output_names(store.sources), *layout.TABLE_FILES, *RESULT_FILES]
                self._directory.remove_files([*stale_names, layout.SOURCES_FILE])
                store = self._read_validated_store()
            try:
                yield from self._append_results(store, self._sources, produce_results)
            finally:
                write_tables(self._directory)
                (self._path / layout.UNFINISHED_FILE).unlink(missing_ok=True)

    def _append_results[Result: JsonResult](
        self, store: ResultStore, sources: Sequence[Source], produce_results: ResultProducer[Result]
    ) -> Generator[Result]:
        finished_count = len(self._sources) - len(sources)
        if finished_count:
            log.info("Resuming: %d of %d files are already in %s.", finished_count, len(self._sources), self._path)
        earlier_sources = store.find_earlier_sources(sources)
        store.directory.remove_files(store.list_output_names(earlier_sources))
        store.replace_sources(earlier_sources, sources, self._settings_digest)
        (store.directory.path / layout.UNFINISHED_FILE).touch()
        with (
            store.directory.append_json_lines(self._results_name) as append_record,
            closing(produce_results(sources, store.directory)) as results,
        ):
            for result in results:
                append_record(result.to_json())
                yield result

    def _replace_results[Result: JsonResult](
        self, store: ResultStore, sources: Sequence[Source], produce_results: ResultProducer[Result]
    ) -> Generator[Result, None, bool]:
        """Stage new results, then commit them. Returns False, with nothing replaced, if every source failed."""
        staging_path = self._path / layout.STAGING_DIRECTORY
        staged = ResultStore(OutputDirectory(staging_path), self._results_name)
        is_same_call = staged.settings_digest == self._settings_digest and set(staged.sources) <= set(sources)
        if staged.directory.has_manifest and not is_same_call:
            shutil.rmtree(staging_path)
        with OutputDirectory(staging_path).lock() as staging_directory:
            staged = ResultStore(staging_directory, self._results_name)
            yield from self._append_results(staged, staged.select_pending(sources), produce_results)
            staged = ResultStore(staging_directory, self._results_name)
            if staged.images:
                self._commit_staged_results(store, staged)
        shutil.rmtree(staging_path)
        return bool(staged.images)

    def _commit_staged_results(self, store: ResultStore, staged: ResultStore) -> None:
        """Move complete results into place. Repeating this after an interruption gives the same outcome."""
        # A source that could not be read has no new results, and keeps its earlier ones.
        new_sources = [source for source in staged.sources if source.image in staged.images]
        new_names = [name for name in staged.directory.names if name not in (*STATE_FILES, self._results_name)]
        if self._overwrite:
            replaced_sources = set(store.sources)
            stale_names = [*store.list_output_names(store.sources), *layout.TABLE_FILES, *RESULT_FILES]
        else:
            replaced_sources = store.find_earlier_sources(new_sources)
            stale_names = self._list_stale_names(store, new_sources, new_names)

        self._directory.require_replaceable(new_names)
        for name in new_names:
            if (staged.directory.path / name).exists():
                self._directory.move_file(staged.directory.path / name, name)
        self._directory.remove_files(set(stale_names) - {*new_names, self._results_name})
        store.replace_sources(replaced_sources, new_sources, self._settings_digest, staged.read_results())

    def _list_stale_names(self, store: ResultStore, new_sources: Sequence[Source], new_names: list[str]) -> list[str]:
        """List the earlier files that new results with the same settings may contradict."""
        new_directories = {name.rpartition("/")[0] for name in new_names}
        stale_names = []
        for source in new_sources:
            earlier = store.find_earlier_source(source)
            if earlier is None:
                continue
            if earlier.name != source.name or not source.is_unchanged_since(earlier):
                stale_names += store.list_output_names([earlier])
            elif layout.get_crop_directory_name(source.name) in new_directories:
                stale_names += layout.list_crop_names(self._path, source.name)
        return stale_names

    def _describe_files(self, roots: Sequence[Path], input_paths: Sequence[Path]) -> list[Source]:
        input_paths = self._exclude_own_outputs(roots, input_paths)
        names = layout.get_source_names(roots, input_paths)
        sources_by_name = {
            name: Source.from_path(path, name, self._path) for path, name in zip(input_paths, names, strict=True)
        }
        return list(sources_by_name.values())

    def _exclude_own_outputs(self, roots: Sequence[Path], input_paths: Sequence[Path]) -> list[Path]:
        """Where the directory is inside a source directory, drop the images that an earlier call wrote."""
        resolved_path = self._path.resolve()
        source_directories = {directory.resolve() for directory in layout.get_source_directories(roots)}
        if not (resolved_path.exists() and any(map(resolved_path.is_relative_to, source_directories))):
            return list(input_paths)
        own_paths = {resolved_path / name for name in self._directory.names}
        remaining_paths = [path for path in input_paths if path.resolve() not in own_paths]
        contains_input = any(path.resolve().is_relative_to(resolved_path) for path in remaining_paths)
        if contains_input or resolved_path in source_directories:
            raise BoxwrightError(f"{format_parameter('out', self._path)} holds input images. Choose another directory.")
        return remaining_paths

    def _read_validated_store(self) -> ResultStore:
        self._directory.require_replaceable([self._results_name, layout.SETTINGS_FILE, layout.SOURCES_FILE])
        store = ResultStore(self._directory, self._results_name)
        if not self._overwrite:
            self._require_same_settings(store)
            self._require_distinct_sources(store)
        return store

    def _require_same_settings(self, store: ResultStore) -> None:
        if store.settings_digest == self._settings_digest:
            return
        for name in RESULT_FILES:
            if self._directory.is_own_file(name) and (self._path / name).stat().st_size:
                raise BoxwrightError(
                    f"{self._path / name} holds results of another model or threshold. "
                    f"Add {format_parameter('overwrite', True)}, or choose another {format_parameter('out')}."
                )

    def _require_distinct_sources(self, store: ResultStore) -> None:
        """Raise if a source has the "image" key or the output names of a different file with results."""
        stored_sources = [source for source in store.sources if source.image in store.images]
        sources_by_image = {source.image: source for source in stored_sources}
        sources_by_drawing = {layout.get_drawing_name(source.name): source for source in stored_sources}
        for source in self._sources:
            drawing_name = layout.get_drawing_name(source.name)
            for other in (sources_by_image.get(source.image), sources_by_drawing.get(drawing_name)):
                if other is not None and other != store.find_earlier_source(source):
                    raise BoxwrightError(
                        f"The results of {source.absolute_path} would replace those of {other.absolute_path} in "
                        f"{self._path}. Choose another {format_parameter('out')}, or add "
                        f"{format_parameter('overwrite', True)} to discard all earlier results."
                    )
