"""The size-bounded directory of compiled graphs."""

import os
from contextlib import suppress

from boxwright.cache_paths import get_compiled_model_cache_directory
from boxwright.errors import BoxwrightError
from boxwright.filesystem import write_atomically

KEY_LENGTH = 32  # hexadecimal digits
ENTRY_PATTERN = "[0-9a-f]" * KEY_LENGTH  # No other file is ever evicted.
MAX_CACHE_BYTES = 256_000_000


def read_compiled_graph(key: str) -> bytes:
    """Return an entry and mark it as recently used. Raises `OSError` if it is missing."""
    path = get_compiled_model_cache_directory() / key
    with suppress(OSError):  # The file system may be read-only.
        os.utime(path)
    return path.read_bytes()


def write_compiled_graph(key: str, content: bytes) -> None:
    """Write an entry, and evict the least recently used ones beyond `MAX_CACHE_BYTES`."""
    directory = get_compiled_model_cache_directory()
    # Prediction must work on a read-only file system, and while another process evicts entries.
    with suppress(BoxwrightError, OSError):
        write_atomically(directory / key, content)
        entries = {path: path.stat() for path in directory.glob(ENTRY_PATTERN)}
        total_bytes = 0
        for path in sorted(entries, key=lambda path: entries[path].st_mtime, reverse=True):
            total_bytes += entries[path].st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink(missing_ok=True)
