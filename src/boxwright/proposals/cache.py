"""Proposals for many images, computed in parallel and cached on disk."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from boxwright.cache_paths import get_proposal_cache_directory
from boxwright.concurrency import get_cpu_count, map_with_prefetch
from boxwright.data.dataset import Sample
from boxwright.data.duplicates import compute_content_hash
from boxwright.filesystem import write_atomically
from boxwright.progress import track_progress
from boxwright.proposals.modes import MAX_SEARCH_SIZE, MODES
from boxwright.proposals.selective_search import selective_search

REVISION = 1  # Increment when a change to the search changes its output.


def load_or_compute_proposals(
    samples: Sequence[Sample], mode: str, seed: int = 0, threads: int | None = None
) -> Iterator[NDArray[np.float32]]:
    """Yield the (N, 4) proposals of each sample. The cache is keyed by file content, mode, seed and decode options."""

    def load_or_compute(sample: Sample) -> NDArray[np.float32]:
        key = f"{compute_content_hash(sample.path)} {MODES[mode]} {seed} {REVISION} {sample.imaging}"
        path = get_proposal_cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"
        with suppress(FileNotFoundError, ValueError, EOFError):  # A power failure can truncate an entry.
            return np.load(path, allow_pickle=False)
        boxes = selective_search(sample.decode_image(MAX_SEARCH_SIZE), mode, seed)
        buffer = io.BytesIO()
        np.save(buffer, boxes, allow_pickle=False)
        write_atomically(path, buffer.getvalue(), durable=False)
        return boxes

    return track_progress(
        map_with_prefetch(load_or_compute, samples, threads or get_cpu_count()), "Selective search", len(samples)
    )
