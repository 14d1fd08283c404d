"""Opening an image file of any supported format, identified by its content."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from boxwright.errors import BoxwrightError
from boxwright.images.decode_options import DecodeOptions
from boxwright.images.discovery import SUPPORTED_FORMATS_TEXT
from boxwright.images.files import (
    MAX_PIXELS,
    ImageFile,
    create_pixel_limit_error,
    require_file_size,
    require_pixel_count,
)
from boxwright.images.orientation import ImageHeader, create_image_header
from boxwright.images.rasters import Raster

if TYPE_CHECKING:
    from boxwright.images.tiff import TiffImage

# An explicit list keeps Pillow from passing a disguised file to an external program, as it would EPS.
PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
HEVC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
SIGNATURE_BYTES = 64
# What decoders raise on malformed input. AVIF, HEIC and imagecodecs raise RuntimeError.
DECODER_ERRORS = (
    *(OSError, EOFError, ValueError, SyntaxError, LookupError, TypeError, ArithmeticError, RuntimeError),
    *(struct.error, cv2.error),
)


def _raise_pillow_pixel_limit() -> None:
    """Let Pillow open large aerial images. Its limit can be set only for the whole process."""
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


_raise_pillow_pixel_limit()


@contextmanager
def translate_decoder_errors(origin: object) -> Iterator[None]:
    """Raise a decoder's exception as a `BoxwrightError` that names `origin`."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise BoxwrightError(
            f"{origin} is not an image in a supported format ({SUPPORTED_FORMATS_TEXT}). Remove or replace it."
        ) from error
    except DECODER_ERRORS as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise BoxwrightError(f"Cannot read the image {origin}: {cause}. Remove or replace it.") from error


def read_file_header(file: ImageFile, page: int | None) -> ImageHeader:
    """Return the upright size and the orientation, without decoding pixels."""
    with _open_stream(file) as stream:
        tiff = _open_tiff(file, stream, page)
        return tiff.header if tiff else get_pillow_header(_open_with_pillow(file, stream))


@contextmanager
def open_image_file(file: ImageFile, options: DecodeOptions) -> Iterator[tuple[Image.Image | Raster, ImageHeader]]:
    """Yield a lazily decoded 8-bit image or a decoded raster, and the header whose orientation is still to apply."""
    with _open_stream(file) as stream:
        tiff = _open_tiff(file, stream, options.page)
        if tiff and (raster := tiff.read_raster(options)):
            yield raster, tiff.header
            return
        image = _open_with_pillow(file, stream)
        if tiff:
            image.seek(tiff.page_index)
        header = get_pillow_header(image)
        yield _read_16_bit_color_png(image, file) or get_pillow_raster(image) or image, header


def get_pillow_header(image: Image.Image) -> ImageHeader:
    """Return the upright size of a Pillow image, and the orientation that Pillow has not applied."""
    # Pillow orients TIFFs itself. It would decode a whole PNG in search of EXIF data that is not in its header.
    has_exif = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
    return create_image_header(image.size, image.getexif().get(ExifTags.Base.Orientation, 1) if has_exif else 1)


def get_pillow_raster(image: Image.Image) -> Raster | None:
    """Return the samples of a gray Pillow image of over 8 bits, and None for any other."""
    return Raster.from_array(np.asarray(image)) if image.mode.startswith(("I", "F")) else None


@contextmanager
def _open_stream(file: ImageFile) -> Iterator[BinaryIO]:
    with translate_decoder_errors(file), file.open("rb") as stream:
        require_file_size(file)
        try:
            yield stream
        except Image.DecompressionBombError as error:
            raise create_pixel_limit_error(file) from error


def _read_signature(stream: BinaryIO) -> bytes:
    stream.seek(0)
    signature = stream.read(SIGNATURE_BYTES)
    stream.seek(0)
    return signature


def _open_tiff(file: ImageFile, stream: BinaryIO, page: int | None) -> TiffImage | None:
    if _read_signature(stream)[:4] not in TiffImagePlugin.PREFIXES:
        return None
    from boxwright.images.tiff import TiffImage  # Importing tifffile would slow down every prediction's startup.

    return TiffImage(file, stream, page)


def _open_with_pillow(file: ImageFile, stream: BinaryIO) -> Image.Image:
    if _is_heic(_read_signature(stream)):
        from pi_heif import HeifImageFile

        image = HeifImageFile(stream)  # It applies the container's rotation, and resets the EXIF orientation.
    else:
        image = Image.open(stream, formats=PILLOW_FORMATS)
    require_pixel_count(file, image.size)
    return image


def _is_heic(signature: bytes) -> bool:
    """Return whether the file type box lists an HEVC brand, as its major brand or as a compatible one."""
    box_size = int.from_bytes(signature[:4])
    brands = {signature[start : start + 4] for start in range(8, min(box_size, len(signature)), 4)}
    return signature[4:8] == b"ftyp" and not brands.isdisjoint(HEVC_BRANDS)


def _read_16_bit_color_png(image: Image.Image, file: ImageFile) -> Raster | None:
    """Decode such a file with OpenCV, since Pillow keeps only the top 8 bits. Return None for any other."""
    if image.format != "PNG" or image.mode not in ("RGB", "RGBA") or ";16" not in str(getattr(image, "tile", "")):
        return None
    bgra = cv2.imdecode(np.frombuffer(file.read_bytes(), np.uint8), cv2.IMREAD_UNCHANGED)
    if bgra is None:
        raise ValueError("its pixel data is damaged")
    return Raster.from_array(bgra[..., [2, 1, 0, 3][: len(image.mode)]])
