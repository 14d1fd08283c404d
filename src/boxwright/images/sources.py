"""The types in which the public API accepts an image."""

import io
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxwright.errors import BoxwrightError
from boxwright.filesystem import StrPath
from boxwright.images.files import EncodedImage
from boxwright.images.opening import translate_decoder_errors

type ImageSource = (
    StrPath | Image.Image | NDArray[Any] | EncodedImage | bytes | bytearray | memoryview | io.Reader[bytes]
)


def is_single_source(value: object) -> bool:
    """Return whether `value` is one image source, as opposed to an iterable of them.

    An array is a batch if it has four axes, or three of which the last is too long to be channels.
    """
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and (value.ndim == 2 or (value.ndim == 3 and value.shape[2] <= 4))
    return isinstance(
        value, str | os.PathLike | Image.Image | EncodedImage | bytes | bytearray | memoryview | io.Reader
    )


def get_source_name(source: ImageSource) -> str | None:
    """Return the path or file name of `source`, if it has one."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.name if isinstance(source, EncodedImage) else None


def describe_pillow_image(image: Image.Image) -> str:
    """Return a name for error messages."""
    return str(getattr(image, "filename", None) or "<PIL image>")


def buffer_source(source: ImageSource) -> ImageSource:
    """Convert bytes or a binary file object to an `EncodedImage`, and return any other source unchanged."""
    if isinstance(source, io.TextIOBase):
        raise BoxwrightError("The image's file object is in text mode. Open it with mode 'rb'.")
    if isinstance(source, bytes | bytearray | memoryview):
        return EncodedImage(bytes(source))
    if isinstance(source, io.Reader):  # type: ignore[misc]  # The stubs omit that it is runtime-checkable.
        with translate_decoder_errors("<file object>"):
            return EncodedImage(source.read())
    return source


def snapshot_source(source: ImageSource) -> ImageSource:
    """Return a source that stays valid if the caller refills, seeks or closes `source` while it awaits decoding."""
    if isinstance(source, np.ndarray):
        return source.copy()
    if isinstance(source, Image.Image):
        with translate_decoder_errors(describe_pillow_image(source)):
            return source.copy()
    return buffer_source(source)
