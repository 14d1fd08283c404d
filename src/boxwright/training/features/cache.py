"""A frozen backbone's features, computed once and cached in memory and on disk, each within a size limit."""

import hashlib
import threading
from collections.abc import Iterable, Iterator

from boxwright.concurrency import map_with_prefetch
from boxwright.images.decoding import Pixels
from boxwright.training.features.disk_store import KEY_LENGTH, DiskStore
from boxwright.training.features.extractor import FeatureExtractor, ViewFeatures

MAX_MEMORY_BYTES = 1_000_000_000  # Training at the largest input size needs most of the rest of 6 GB.


def get_disk_budget_bytes() -> int:
    """Return how many bytes of features a run may plan for. On a full disk, that is what fits in memory."""
    return max(DiskStore().compute_limit_bytes(), MAX_MEMORY_BYTES)


class FeatureCache:
    """Maps a view's pixels to its features. Entries on disk outlive the run. It is thread-safe."""

    def __init__(self, extractor: FeatureExtractor, max_memory_bytes: int = MAX_MEMORY_BYTES) -> None:
        self.is_full = False  # whether an entry has fitted neither in memory nor on disk
        self._extractor = extractor
        self._disk_store = DiskStore()
        self._memory_entries: dict[str, ViewFeatures] = {}
        self._remaining_memory_bytes = max_memory_bytes
        self._memory_lock = threading.Lock()

    def __contains__(self, key: str) -> bool:
        return key in self._memory_entries or key in self._disk_store

    def read_entry(self, key: str) -> ViewFeatures | None:
        """Return the cached entry for `key`, or None."""
        return self._memory_entries.get(key) or self._disk_store.read_entry(key)

    def load_or_extract(self, pixels: Pixels) -> tuple[str, ViewFeatures]:
        """Return the key and features of a view, running the extractor only on a cache miss."""
        # The pixels identify both the source image and its augmentation.
        header = f"{self._extractor.identity} {pixels.shape}".encode()
        key = hashlib.sha256(header + pixels.tobytes()).hexdigest()[:KEY_LENGTH]
        entry = self.read_entry(key)
        is_cached = entry is not None
        if entry is None:
            entry = self._extractor(pixels)
            is_cached = self._disk_store.write_entry(key, entry)
        if not self._store_in_memory(key, entry) and not is_cached:
            self.is_full = True
        return key, entry

    def stream_entries(self, views: Iterable[Pixels]) -> Iterator[tuple[str, ViewFeatures]]:
        """Apply `load_or_extract` to the views in parallel, and yield the results in order."""
        thread_count = 2 * self._extractor.workers  # Some threads wait for the disk.
        return map_with_prefetch(self.load_or_extract, views, thread_count)

    def _store_in_memory(self, key: str, entry: ViewFeatures) -> bool:
        """Keep the entry in memory if it fits, and return whether it is there."""
        with self._memory_lock:
            if key not in self._memory_entries and entry.size_bytes <= self._remaining_memory_bytes:
                self._memory_entries[key] = entry
                self._remaining_memory_bytes -= entry.size_bytes
            return key in self._memory_entries
