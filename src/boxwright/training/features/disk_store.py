"""The size-bounded directory behind the feature cache."""

import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from boxwright.cache_paths import get_feature_cache_directory
from boxwright.errors import BoxwrightError
from boxwright.filesystem import write_atomically
from boxwright.training.features.extractor import ViewFeatures

KEY_LENGTH = 32  # hexadecimal digits
ENTRY_PATTERN = "[0-9a-f]" * KEY_LENGTH + ".safetensors"  # No other file is ever evicted.

MAX_DISK_BYTES = 20_000_000_000
MAX_DISK_FRACTION = 0.8  # of the available space: the free space plus the entries' own size
MIN_FREE_BYTES = 1_000_000_000  # left for the run's checkpoints and model
# The directory is scanned once per this many written bytes. Each concurrent writer can exceed the limit by as much.
RESERVATION_BYTES = 200_000_000


class DiskStore:
    """Stores one file per entry, and evicts the least recently used entries to stay within the size limit.

    Entries that any process has used since the store was opened are never evicted. Once they alone reach the limit,
    the store is full and writes nothing more. It is thread-safe, and several processes may share the directory.
    """

    def __init__(self) -> None:
        self._directory = get_feature_cache_directory()
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BoxwrightError(
                f"Cannot create the cache directory {self._directory}: {error.strerror}. "
                "Set BOXWRIGHT_CACHE to another directory."
            ) from error
        self._open_time = time.time()
        self._used_paths: set[Path] = set()  # Modification times alone may be too coarse to identify these.
        self._reserved_bytes = 0
        self._is_full = False
        self._lock = threading.Lock()

    def __contains__(self, key: str) -> bool:
        return self._get_path(key).exists()

    def read_entry(self, key: str) -> ViewFeatures | None:
        """Return the entry and mark it as recently used, or return None if it is missing or truncated."""
        path = self._get_path(key)
        try:
            tensors = safetensors.numpy.load_file(path)
            os.utime(path)
        except FileNotFoundError, SafetensorError:  # Entries are written without fsync, so a power cut truncates them.
            return None
        self._used_paths.add(path)
        pixels = tensors.pop("pixels")
        return ViewFeatures(pixels, [tensors[str(level)] for level in range(len(tensors))])

    def write_entry(self, key: str, entry: ViewFeatures) -> bool:
        """Write the entry if there is space for it, and return whether there was."""
        tensors: dict[str, NDArray[Any]] = {str(level): features for level, features in enumerate(entry.features)}
        tensors["pixels"] = np.ascontiguousarray(entry.pixels)
        content = safetensors.numpy.save(tensors)
        path = self._get_path(key)
        # The lock covers the write, so that a scan of the directory counts every entry that has been given space.
        with self._lock:
            if self._reserved_bytes < len(content) and not self._is_full:
                self._reserved_bytes = self._reserve_space(max(len(content), RESERVATION_BYTES))
                self._is_full = self._reserved_bytes < len(content)
            if self._is_full:
                return False
            self._reserved_bytes -= len(content)
            self._used_paths.add(path)
            write_atomically(path, content, durable=False)
        return True

    def compute_limit_bytes(self) -> int:
        """Return the largest total size that the entries may have, given the current free space."""
        return self._compute_limit_bytes(sum(status.st_size for status in self._scan_entries().values()))

    def _compute_limit_bytes(self, used_bytes: int) -> int:
        available_bytes = shutil.disk_usage(self._directory).free + used_bytes
        return max(min(MAX_DISK_BYTES, int(MAX_DISK_FRACTION * available_bytes), available_bytes - MIN_FREE_BYTES), 0)

    def _reserve_space(self, requested_bytes: int) -> int:
        """Evict entries until `requested_bytes` fit under the limit, and return how many of those bytes do fit."""
        entries = self._scan_entries()
        used_bytes = sum(status.st_size for status in entries.values())
        remaining_bytes = self._compute_limit_bytes(used_bytes) - used_bytes
        for path, status in sorted(entries.items(), key=lambda item: item[1].st_mtime):
            if remaining_bytes >= requested_bytes or status.st_mtime >= self._open_time:
                break
            if path not in self._used_paths:
                path.unlink(missing_ok=True)
                remaining_bytes += status.st_size
        return min(remaining_bytes, requested_bytes)

    def _scan_entries(self) -> dict[Path, os.stat_result]:
        self._directory.mkdir(parents=True, exist_ok=True)  # The user may have deleted it since.
        entries = {}
        for path in self._directory.glob(ENTRY_PATTERN):
            with suppress(FileNotFoundError):  # Another process has evicted it.
                entries[path] = path.stat()
        return entries

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{key}.safetensors"
