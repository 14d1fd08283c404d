"""Decoding the samples of a TIFF page in any layout.

tifffile needs imagecodecs, which is 84 MB, for LZW, JPEG, WebP, the floating-point predictor and packed samples.
Pillow bundles libtiff, but accepts only a few sample layouts. So the compressed strips or tiles are wrapped in a plain
8-bit TIFF for Pillow to decompress, and the resulting bytes are interpreted here.
"""

import io
import math
from collections.abc import Sequence
from itertools import accumulate, batched
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PREDICTOR, TIFF, TiffPage

from boxwright.images.rasters import SAMPLE_CHUNK_SIZE

BYTE_STREAM_COMPRESSIONS = {
    COMPRESSION.NONE,
    COMPRESSION.LZW,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
}
PREDICTORS = {PREDICTOR.NONE, PREDICTOR.HORIZONTAL, PREDICTOR.FLOATINGPOINT}
# For each sample count, a photometric interpretation whose samples Pillow returns unchanged.
PASS_THROUGH_PHOTOMETRICS = {
    1: PHOTOMETRIC.MINISBLACK,
    2: PHOTOMETRIC.MINISBLACK,
    3: PHOTOMETRIC.RGB,
    4: PHOTOMETRIC.SEPARATED,
}


def decode_page(page: TiffPage) -> NDArray[Any]:
    """Return a page's samples as (height, width, channels), in native byte order."""
    if _has_builtin_codec(page):
        planes = _decode_planes(page)
    elif page.compression in TIFF.DECOMPRESSORS:
        planes = page.asarray(squeeze=False)[:, 0]
    else:
        raise ValueError(
            f"its {getattr(page.compression, 'name', page.compression)} compression needs another codec "
            "(pip install imagecodecs)"
        )
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)


def _has_builtin_codec(page: TiffPage) -> bool:
    if page.compression in (COMPRESSION.JPEG, COMPRESSION.WEBP):
        return page.bitspersample == 8 and page.shaped[-1] in PASS_THROUGH_PHOTOMETRICS
    return (
        page.compression in BYTE_STREAM_COMPRESSIONS
        and page.predictor in PREDICTORS
        and isinstance(page.bitspersample, int)
        and (page.dtype.kind in "ub" or page.bitspersample == 8 * page.dtype.itemsize)
    )


def _decode_planes(page: TiffPage) -> NDArray[Any]:
    """Return the samples as (planes, height, width, samples per plane). A segment is a strip or a tile."""
    plane_count, _, height, width, sample_count = page.shaped
    segment_height = page.tilelength or min(page.rowsperstrip, height)
    segment_width = page.tilewidth or width
    column_count = math.ceil(width / segment_width)
    segments_per_plane = math.ceil(height / segment_height) * column_count
    if len(page.dataoffsets) < plane_count * segments_per_plane:
        raise ValueError(f"it has {len(page.dataoffsets)} of {plane_count * segments_per_plane} strips or tiles")
    chunk_size = SAMPLE_CHUNK_SIZE // (segment_height * segment_width * sample_count) + 1

    planes = np.full((plane_count, height, width, sample_count), page.nodata, page.dtype)
    for plane_index, plane in enumerate(planes):
        first_index = plane_index * segments_per_plane
        # A sparse file omits segments that hold only the nodata value.
        stored_indices = [index for index in range(segments_per_plane) if page.databytecounts[first_index + index]]
        for indices in batched(stored_indices, chunk_size, strict=False):
            segments = [_read_segment(page, first_index + index) for index in indices]
            # Tiles are padded to their full size, but the last strip is not.
            last_height = page.tilelength or min(segment_height, height - indices[-1] * segment_height)
            row_count = (len(indices) - 1) * segment_height + last_height
            rows = _decode_segments(page, segments, (row_count, segment_width, sample_count), segment_height)
            for position, index in enumerate(indices):
                top = index // column_count * segment_height
                left = index % column_count * segment_width
                destination = plane[top : top + segment_height, left : left + segment_width]
                destination[:] = rows[position * segment_height :][: len(destination), : destination.shape[1]]
    return planes


def _read_segment(page: TiffPage, index: int) -> bytes:
    stream = page.parent.filehandle
    offset = page.dataoffsets[index]
    byte_count = page.databytecounts[index]
    if offset + byte_count > stream.size:
        raise ValueError("the file is truncated")
    stream.seek(offset)
    return stream.read(byte_count)


def _decode_segments(
    page: TiffPage, segments: Sequence[bytes], shape: tuple[int, int, int], segment_height: int
) -> NDArray[Any]:
    """Return the segments stacked vertically, as `shape`: (rows, width, samples)."""
    row_count, width, sample_count = shape
    if page.compression == COMPRESSION.WEBP:
        return np.vstack([_decode_webp(segment, (width, segment_height)) for segment in segments])[..., :sample_count]
    if page.compression == COMPRESSION.JPEG:
        return _decompress_with_pillow(page, segments, shape, segment_height)

    row_bytes = math.ceil(width * sample_count * page.bitspersample / 8)
    rows = _decompress_with_pillow(page, segments, (row_count, row_bytes, 1), segment_height)[..., 0]
    item_size = page.dtype.itemsize
    if page.predictor == PREDICTOR.FLOATINGPOINT:
        # Each row holds byte planes, most significant first, differenced horizontally (Adobe TIFF Technical Note 3).
        rows = rows.reshape(row_count, -1, sample_count).cumsum(1, np.uint8)
        rows = rows.reshape(row_count, item_size, -1).transpose(0, 2, 1)
        return np.ascontiguousarray(rows).view(page.dtype.newbyteorder(">")).reshape(shape)
    if page.bitspersample != 8 * item_size:
        return _unpack_samples(rows, page.bitspersample, width * sample_count).reshape(shape)
    # Horizontal differences wrap around as unsigned integers, whatever the sample type.
    words = rows.view(f"{page.parent.byteorder}u{item_size}").reshape(shape).astype(f"u{item_size}")
    if page.predictor == PREDICTOR.HORIZONTAL:
        words = words.cumsum(1, words.dtype)
    return words.view(page.dtype)


def _decode_webp(segment: bytes, max_size: tuple[int, int]) -> NDArray[np.uint8]:
    with Image.open(io.BytesIO(segment), formats=["WEBP"]) as image:
        if image.width > max_size[0] or image.height > max_size[1]:
            raise ValueError(f"a strip or tile has size {image.size}, not {max_size}")
        return np.asarray(image.convert("RGBA"))


def _unpack_samples(rows: NDArray[np.uint8], bit_depth: int, samples_per_row: int) -> NDArray[np.uint32]:
    """Unpack rows of `bit_depth`-bit unsigned integers, stored with the most significant bit first."""
    bits = np.unpackbits(rows, axis=1, count=samples_per_row * bit_depth).reshape(len(rows), -1, bit_depth)
    samples = np.zeros(bits.shape[:2], np.uint32)
    for bit_index in range(bit_depth):
        samples = samples << 1 | bits[..., bit_index]
    return samples


def _decompress_with_pillow(
    page: TiffPage, segments: Sequence[bytes], shape: tuple[int, int, int], segment_height: int
) -> NDArray[np.uint8]:
    """Decompress `segments` as the strips of an 8-bit TIFF of `shape`: (rows, width, samples)."""
    row_count, width, sample_count = shape
    byte_counts = tuple(map(len, segments))
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and sample_count == 3
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[Tag.ImageWidth] = width
    tags[Tag.ImageLength] = row_count
    tags[Tag.BitsPerSample] = (8,) * sample_count
    tags[Tag.SamplesPerPixel] = sample_count
    tags[Tag.PhotometricInterpretation] = int(page.photometric if is_ycbcr else PASS_THROUGH_PHOTOMETRICS[sample_count])
    tags[Tag.Compression] = int(page.compression)
    tags[Tag.FillOrder] = int(page.fillorder)
    tags[Tag.RowsPerStrip] = segment_height
    tags[Tag.StripByteCounts] = byte_counts
    tags[Tag.StripOffsets] = tuple(accumulate(byte_counts[:-1], initial=0))  # Pillow adds the size of the tags.
    if sample_count == 2:
        tags[Tag.ExtraSamples] = (int(EXTRASAMPLE.UNASSALPHA),)
    if page.jpegtables:
        tags[Tag.JPEGTables] = page.jpegtables
    wrapper = io.BytesIO()
    tags.save(wrapper)
    wrapper.writelines(segments)
    with Image.open(wrapper, formats=["TIFF"]) as image:
        return np.asarray(image).reshape(shape)
