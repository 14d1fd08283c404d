"""Detecting exact duplicates by content hash, and near-duplicates by locality-sensitive hashing."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.concurrency import map_with_prefetch
from boxwright.images.decode_options import DecodeOptions
from boxwright.images.decoding import decode_image

THUMBNAIL_SIZE = 16
MIN_DUPLICATE_SIMILARITY = 0.95  # Re-encoding, resizing and a change of exposure keep the correlation above this.
# With these sizes, a pair at the similarity threshold collides in some table with probability 0.999.
HASH_TABLE_COUNT = 24
HASH_BIT_COUNT = 12
COMPARISON_CHUNK_SIZE = 512


def compute_content_hash(path: Path) -> str:
    """Return a truncated SHA-256 digest of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def compute_appearance_descriptor(path: Path, options: DecodeOptions) -> NDArray[np.float32]:
    """Return a high-pass filtered grayscale thumbnail as a (256,) vector whose norm is at most 1."""
    pixels = decode_image(path, 2 * THUMBNAIL_SIZE, options).pixels
    thumbnail = cv2.resize(pixels, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    gray = thumbnail.mean(2, dtype=np.float32)
    # The filter removes the illumination that all images from one instrument have in common.
    detail = (gray - cv2.blur(gray, (5, 5))).ravel()
    return detail / max(float(np.linalg.norm(detail)), 1.0)


def find_near_duplicates(paths: Sequence[Path], options: DecodeOptions) -> Iterator[tuple[int, int]]:
    """Yield index pairs whose connected components are the sets of near-duplicates. A pair may repeat.

    Candidates come from random-hyperplane hashing (Charikar, 2002).
    """
    descriptors = np.stack(list(map_with_prefetch(lambda path: compute_appearance_descriptor(path, options), paths)))
    rng = np.random.default_rng(0)
    for hyperplanes in rng.standard_normal((HASH_TABLE_COUNT, THUMBNAIL_SIZE**2, HASH_BIT_COUNT), np.float32):
        hash_keys = (descriptors @ hyperplanes > 0) @ (1 << np.arange(HASH_BIT_COUNT))
        order = np.argsort(hash_keys, kind="stable")
        for bucket in np.split(order, np.flatnonzero(np.diff(hash_keys[order])) + 1):
            for start in range(1, len(bucket), COMPARISON_CHUNK_SIZE):
                indices = bucket[start : start + COMPARISON_CHUNK_SIZE]
                is_duplicate = descriptors[indices] @ descriptors[bucket].T >= MIN_DUPLICATE_SIMILARITY
                first_duplicates = bucket[is_duplicate.argmax(1)]
                has_duplicate = is_duplicate.any(1) & (first_duplicates != indices)
                yield from zip(indices[has_duplicate].tolist(), first_duplicates[has_duplicate].tolist(), strict=True)
