"""Output directories, in which a command replaces only what Boxwright wrote and nobody has changed since.

The proof is a SHA-256 checksum of each file, in a hidden manifest that holds relative paths and so moves with the
directory. `boxwright.output_files` does the same for single files.
"""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, Self

from boxwright.filesystem import (
    create_temporary_path,
    escape_surrogates,
    lock_directory,
    open_atomic_file,
    open_for_writing,
    write_atomically,
)
from boxwright.output_files import refuse_replacement

MANIFEST_FILE = ".manifest.jsonl"
HASH_CHUNK_BYTES = 2**20


def encode_json_line(record: object) -> bytes:
    """Encode one line of a JSON Lines file. Unlike msgspec, `json` round-trips file names that are not UTF-8."""
    return escape_surrogates(json.dumps(record, ensure_ascii=False, separators=(",", ":"))).encode() + b"\n"


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a JSON Lines file, if it exists, skipping a line that an interruption truncated."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict):
                yield record


class _Checksum(NamedTuple):
    size: int  # in bytes
    sha256: str
    is_prefix: bool = False  # Lines were being appended, so the file may be longer than `size`.


def _hash_prefix(path: Path, size: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for offset in range(0, size, HASH_CHUNK_BYTES):
            digest.update(file.read(min(HASH_CHUNK_BYTES, size - offset)))
    return digest.hexdigest()


def _compute_checksum(path: Path, *, is_prefix: bool = False) -> _Checksum:
    size = path.stat().st_size
    return _Checksum(size, _hash_prefix(path, size), is_prefix)


def _matches_checksum(path: Path, checksum: _Checksum) -> bool:
    size = path.stat().st_size
    is_size_valid = size >= checksum.size if checksum.is_prefix else size == checksum.size
    return is_size_valid and _hash_prefix(path, checksum.size) == checksum.sha256


class OutputDirectory:
    """A directory that may also hold the user's files. A `name` is a relative path with forward slashes.

    Creating an instance only reads. Modify the directory while holding `lock()`; threads may write different names.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest_path = path / MANIFEST_FILE
        self._manifest_lock = threading.Lock()
        self._checksums = self._read_manifest()

    @property
    def has_manifest(self) -> bool:
        """False for a new directory, and for one written by Boxwright 0.1."""
        return self._manifest_path.exists()

    @property
    def names(self) -> list[str]:
        """The names in the manifest, including those of files that have since been modified or deleted."""
        return list(self._checksums)

    @contextmanager
    def lock(self) -> Iterator[Self]:
        """Create the directory and keep other processes out of it."""
        with lock_directory(self.path):
            self._checksums = self._read_manifest()
            self._compact_manifest()  # Also drops a truncated last line, which would corrupt the next entry.
            try:
                yield self
            finally:
                self._compact_manifest()

    def is_own_file(self, name: str) -> bool:
        """Return whether the file exists with exactly the content that Boxwright wrote."""
        path = self.path / name
        if name not in self._checksums or not path.is_file():
            return False
        return any(_matches_checksum(path, checksum) for checksum in reversed(self._checksums[name]))

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Raise if anything other than an own file exists under one of `names`. Call it early to fail early."""
        for name in names:
            if os.path.lexists(self.path / name) and not self.is_own_file(name):
                refuse_replacement(self.path / name, "out")

    def adopt_files(self, names: Iterable[str]) -> None:
        """Record existing files as own files. The caller must have other proof that Boxwright wrote them."""
        for name in names:
            if (self.path / name).is_file():
                self._record_checksum(name, _compute_checksum(self.path / name))

    def move_file(self, source: Path, name: str) -> None:
        """Move a complete file on the same file system into the directory, atomically."""
        self.require_replaceable([name])
        destination = self.path / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        checksum = _compute_checksum(source)
        # The manifest accepts both versions during the rename, so a crash cannot leave the file without proof.
        self._record_checksum(name, checksum)
        source.replace(destination)
        self._checksums[name] = [checksum]

    @contextmanager
    def open_file(self, name: str, *, durable: bool = True) -> Iterator[BinaryIO]:
        """Yield a file that atomically replaces `name` when the block succeeds."""
        with create_temporary_path(self.path, self.path / name) as temporary_path:
            with open_for_writing(temporary_path, durable=durable) as file:
                yield file
            self.move_file(temporary_path, name)

    def write_file(self, name: str, content: bytes, *, durable: bool = True) -> None:
        """Atomically replace `name` with `content`."""
        with self.open_file(name, durable=durable) as file:
            file.write(content)

    @contextmanager
    def append_to_file(self, name: str) -> Iterator[Callable[[bytes], None]]:
        """Yield a function that appends bytes to the existing own file `name`, unbuffered."""
        self.require_replaceable([name])
        path = self.path / name
        self._record_checksum(name, _compute_checksum(path, is_prefix=True))
        is_complete = False
        try:
            with path.open("ab") as file:

                def append_bytes(content: bytes) -> None:
                    file.write(content)
                    file.flush()

                yield append_bytes
            is_complete = True
        finally:
            if path.exists():
                self._checksums[name] = [_compute_checksum(path, is_prefix=not is_complete)]

    @contextmanager
    def append_json_lines(self, name: str) -> Iterator[Callable[[object], None]]:
        """Yield a function that appends a record to the existing own file `name`, unbuffered."""
        with self.append_to_file(name) as append_bytes:
            yield lambda record: append_bytes(encode_json_line(record))

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete the own files among `names`, and subdirectories that this empties. Other files stay."""
        for name in names:
            if self.is_own_file(name):
                (self.path / name).unlink()
                with suppress(OSError):  # The subdirectory is not empty.
                    for parent in PurePosixPath(name).parents[:-1]:
                        (self.path / parent).rmdir()
            self._checksums.pop(name, None)

    def _read_manifest(self) -> dict[str, list[_Checksum]]:
        checksums: dict[str, list[_Checksum]] = {}
        for entry in read_json_lines(self._manifest_path):
            with suppress(KeyError, TypeError):  # A damaged entry proves nothing.
                name = entry["name"]
                checksum = _Checksum(entry["size"], entry["sha256"], entry["is_prefix"])
                if not Path(name).anchor and ".." not in Path(name).parts:
                    checksums.setdefault(name, []).append(checksum)
        return checksums

    def _record_checksum(self, name: str, checksum: _Checksum) -> None:
        with self._manifest_lock, self._manifest_path.open("ab") as file:
            file.write(_encode_manifest_entry(name, checksum))
            self._checksums.setdefault(name, []).append(checksum)

    def _compact_manifest(self) -> None:
        if not self.has_manifest:
            return
        with self._manifest_lock, open_atomic_file(self._manifest_path) as file:
            for name, checksums in list(self._checksums.items()):
                file.writelines(_encode_manifest_entry(name, checksum) for checksum in checksums)


def _encode_manifest_entry(name: str, checksum: _Checksum) -> bytes:
    return encode_json_line({"name": name, **checksum._asdict()})


def update_file(path: Path, content: bytes) -> None:
    """Atomically replace a file that the user asked to modify. If it is an own file of its directory, it stays one."""
    directory = OutputDirectory(path.parent)
    if directory.is_own_file(path.name):
        with directory.lock():
            directory.write_file(path.name, content)
    else:
        write_atomically(path, content)
