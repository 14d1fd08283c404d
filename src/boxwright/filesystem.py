"""File discovery, directory locks, and atomic writes that leave no partial file after a crash or on a full disk.

These functions replace whatever is at the path. For a path that the user chose, use `boxwright.output_files` or
`boxwright.output_directory`, which first check that Boxwright wrote the existing file.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
MAX_DIRECTORY_DEPTH = 100
LOCK_FILE = ".lock"
TEMPORARY_NAME_PATTERN = f".{'[0-9a-f]' * 12}.partial"


def require_existing_path(path: StrPath) -> Path:
    """Return `path` as a `Path`, or raise if nothing exists there."""
    if not Path(path).exists():
        raise BoxwrightError(f"{path} does not exist. Check the path.")
    return Path(path)


def to_path_list(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """Normalize one path or an iterable of paths to a list."""
    if isinstance(paths, str | os.PathLike):
        return [Path(paths)]
    return [Path(path) for path in paths]


def escape_surrogates(text: str) -> str:
    r"""Make text that may contain a non-UTF-8 file name encodable: the byte 0xE9 becomes the characters `\udce9`.

    Applied to serialized JSON, the result is a valid escape that `json.loads` decodes to the original name.
    """
    return text.encode(errors="backslashreplace").decode()


def list_files(directory: Path) -> list[Path]:
    """List the files below `directory` in sorted order, without hidden files and `__MACOSX`. Follows symlinks."""
    paths: list[Path] = []

    def visit_directory(current: Path, ancestors: frozenset[Path]) -> None:
        resolved = current.resolve()
        if resolved in ancestors:  # symlink cycle
            return
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            raise BoxwrightError(f"{directory} nests directories over the limit of {MAX_DIRECTORY_DEPTH} levels.")
        if ancestors and not os.access(current, os.R_OK):
            log.warning("Skipped the directory %s: permission denied.", current)
            return
        for entry in sorted(os.scandir(current), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            path = current / entry.name
            # Pipes and devices are skipped, since reading one can block. The caller reports a dangling symlink.
            if entry.is_dir():
                visit_directory(path, ancestors | {resolved})
            elif entry.is_file() or not path.exists():
                paths.append(path)

    visit_directory(directory, frozenset())
    return paths


def require_outside_inputs(output_path: Path, inputs: Iterable[Path]) -> None:
    """Raise if `output_path` is an input, lies inside an input directory, or is the directory of an input file."""
    resolved_output = output_path.resolve()
    for input_path in inputs:
        resolved_input = input_path.resolve()
        is_parent_of_input = input_path.is_file() and resolved_output == resolved_input.parent
        if is_parent_of_input or resolved_output.is_relative_to(resolved_input):
            raise BoxwrightError(f"{output_path} would write into the input {input_path}. Choose a path outside it.")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it. Deletes the temporary files of a killed process."""
    from filelock import FileLock, Timeout

    remedy = f"Choose another {format_parameter('out')}."
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / LOCK_FILE, thread_local=False).acquire(blocking=False)
    except Timeout as error:
        raise BoxwrightError(f"Another run is using {directory}. {remedy}") from error
    except OSError as error:
        raise BoxwrightError(f"Cannot write to {directory}: {error.strerror}. {remedy}") from error
    with lock:
        for path in directory.glob(TEMPORARY_NAME_PATTERN):
            if path.is_file():
                path.unlink()
        yield


def _create_temporary_name() -> str:
    return f".{os.urandom(6).hex()}.partial"


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a hidden staging directory whose contents appear in `directory` when the block succeeds.

    `directory` must be new or empty. An existing one is filled in place: it may be a mount point or a shell's working
    directory, and it keeps its permissions.
    """
    require_empty_directory(directory)
    destination = directory.resolve()
    is_in_place = destination.exists()
    staging_directory = (destination if is_in_place else destination.parent) / _create_temporary_name()
    try:
        staging_directory.mkdir(parents=True)
        yield staging_directory
        require_empty_directory(directory, ignored_name=staging_directory.name)
        if is_in_place:
            for path in list(staging_directory.iterdir()):
                path.rename(destination / path.name)
        else:
            staging_directory.rename(destination)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def require_empty_directory(directory: Path, ignored_name: str = "") -> None:
    """Raise if `directory` is a file, or has any entry other than `ignored_name`."""
    if not directory.exists():
        return
    reason = "it is a file"
    if directory.is_dir():
        names = sorted(path.name for path in directory.iterdir() if path.name != ignored_name)
        if not names:
            return
        reason = f"it contains {format_truncated_list(names)}"
    raise BoxwrightError(
        f"{directory} is not an empty directory: {reason}. Nothing is overwritten; "
        f"choose another {format_parameter('out')}."
    )


@contextmanager
def create_temporary_path(directory: Path, destination: Path) -> Iterator[Path]:
    """Yield an unused hidden path in `directory` for the content of `destination`, and delete it afterwards.

    An `OSError` in the block is reported as a failure to write `destination`.
    """
    temporary_path = directory / _create_temporary_name()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise BoxwrightError(
            f"Cannot write {destination}: {error.strerror}. Earlier files are intact; "
            "free disk space or choose another directory."
        ) from error


@contextmanager
def open_for_writing(path: Path, *, durable: bool) -> Iterator[BinaryIO]:
    """Open `path` for binary writing. With `durable`, call fsync before closing it."""
    with path.open("wb") as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def open_atomic_file(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that atomically replaces `path` when the block succeeds. Caches can pass `durable=False`."""
    with create_temporary_path(path.parent, path) as temporary_path:
        with open_for_writing(temporary_path, durable=durable) as file:
            yield file
        temporary_path.replace(path)


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Replace `path` with `content` atomically."""
    with open_atomic_file(path, durable=durable) as file:
        file.write(content)
