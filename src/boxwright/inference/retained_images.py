"""Keeping the in-memory images of recent results for drawing, within a process-wide memory budget."""

import threading
import weakref

import numpy as np
from PIL import Image

from boxwright.images.files import EncodedImage
from boxwright.images.sources import ImageSource

MAX_RETAINED_BYTES = 128 * 2**20
MAX_RETAINED_IMAGES = 512

_lock = threading.Lock()
_byte_counts: weakref.WeakKeyDictionary[RetainedImage, int] = weakref.WeakKeyDictionary()  # oldest first


class RetainedImage:
    """A reference to an image that is strong until newer images exceed the budget, and weak from then on.

    Only images of live results count toward the budget, and the newest image is retained whatever its size.
    """

    def __init__(self, image: ImageSource) -> None:
        self._image: ImageSource | None = image
        self._weak_reference = weakref.ref(image) if isinstance(image, np.ndarray | Image.Image) else None
        with _lock:
            _byte_counts[self] = _get_byte_count(image)
            _evict_oldest_images()

    def get_image(self) -> ImageSource | None:
        """Return the image, or None if it was evicted and nothing else refers to it."""
        return self._weak_reference() if self._weak_reference else self._image


def _evict_oldest_images() -> None:
    entries = list(_byte_counts.items())
    total_bytes = sum(byte_count for _, byte_count in entries)
    for reference, byte_count in entries[:-1]:
        if total_bytes <= MAX_RETAINED_BYTES and len(_byte_counts) <= MAX_RETAINED_IMAGES:
            return
        reference._image = None
        del _byte_counts[reference]
        total_bytes -= byte_count


def _get_byte_count(image: ImageSource) -> int:
    if isinstance(image, np.ndarray):
        return image.nbytes
    if isinstance(image, Image.Image):
        return 4 * image.width * image.height  # Pillow pads RGB to four bytes.
    return len(image.content) if isinstance(image, EncodedImage) else 0
