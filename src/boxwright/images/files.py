"""Image files on disk or in memory, and the limits on their size."""

import io
import math
from pathlib import Path
from typing import BinaryIO, NamedTuple

from boxwright.errors import TooLargeError

MAX_PIXELS = 500_000_000
MAX_FILE_BYTES = 8 * 2**30


class EncodedImage(NamedTuple):
    """The content of an image file, with the methods of `Path` that decoding needs."""

    content: bytes
    name: str | None = None
    max_pixels: int = MAX_PIXELS

    def open(self, mode: str) -> BinaryIO:
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.name or f"<{len(self.content)} bytes>"


type ImageFile = Path | EncodedImage


def require_file_size(file: ImageFile) -> None:
    """Raise if a file on disk is over `MAX_FILE_BYTES`."""
    if isinstance(file, Path) and file.stat().st_size > MAX_FILE_BYTES:
        raise TooLargeError(f"{file} is over the limit of {MAX_FILE_BYTES // 2**30} GiB. Split it into smaller images.")


def require_pixel_count(file: ImageFile, size: tuple[int, int], channel_count: int = 3) -> None:
    """Raise if an image of `size` is over the file's limit. Every four channels count as one pixel."""
    if math.prod(size) * max(channel_count / 4, 1) > _get_max_pixels(file):
        raise create_pixel_limit_error(file)


def create_pixel_limit_error(file: ImageFile) -> TooLargeError:
    megapixels = _get_max_pixels(file) // 10**6
    return TooLargeError(f"{file} is over the limit of {megapixels} megapixels. Split it into smaller images.")


def _get_max_pixels(file: ImageFile) -> int:
    return file.max_pixels if isinstance(file, EncodedImage) else MAX_PIXELS
