"""Selecting the page and channels of a TIFF, and interpreting its samples (TIFF 6.0, sections 3 to 6 and 16 to 19)."""

import re
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.images.decode_options import DecodeOptions
from boxwright.images.files import ImageFile, require_pixel_count
from boxwright.images.orientation import ImageHeader, create_image_header
from boxwright.images.rasters import Raster, subsample_grid
from boxwright.images.tiff_codecs import decode_page

COLOR_CHANNEL_COUNTS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
PILLOW_ONLY_PHOTOMETRICS = {PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB}
PILLOW_COMPRESSIONS = {
    COMPRESSION.NONE,
    COMPRESSION.CCITTRLE,
    COMPRESSION.CCITTFAX3,
    COMPRESSION.CCITTFAX4,
    COMPRESSION.LZW,
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG,
    COMPRESSION.ADOBE_DEFLATE,
    COMPRESSION.DEFLATE,
    COMPRESSION.PACKBITS,
    COMPRESSION.LZMA,
    COMPRESSION.ZSTD,
}
ALPHA_TYPES = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}


class TiffImage:
    """One page of an open TIFF; or all its pages, if ImageJ or OME metadata declares them the channels of one image."""

    def __init__(self, file: ImageFile, stream: BinaryIO, page_number: int | None) -> None:
        tiff = tifffile.TiffFile(stream)
        self._file = file
        self._tiff = tiff
        self._pages = [page for page in tiff.pages if not (page.is_reduced or page.is_mask)] or [tiff.pages.first]
        page_count = len(self._pages)
        if page_number and 1 < page_count < page_number:
            raise BoxwrightError(
                f"{format_parameter('page', page_number)} is out of range: {file} has only {page_count} pages."
            )
        self._page = self._pages[min(page_number or 1, page_count) - 1]
        self._has_channel_pages = not page_number and page_count > 1 and _get_declared_channel_count(tiff) == page_count
        self._channel_count = self._page.samplesperpixel * (page_count if self._has_channel_pages else 1)
        for page in self._pages if self._has_channel_pages else [self._page]:
            require_pixel_count(file, (page.imagewidth, page.imagelength), self._channel_count)
            require_pixel_count(file, (page.tilewidth, page.tilelength), self._channel_count)

    @property
    def page_index(self) -> int:
        """The index of the page among all in the file, including previews."""
        return self._page.index

    @property
    def header(self) -> ImageHeader:
        page = self._page
        return create_image_header((page.imagewidth, page.imagelength), int(page.tags.valueof("Orientation", 1)))

    def read_raster(self, options: DecodeOptions) -> Raster | None:
        """Decode the samples. Return None for a plain 8-bit page, which Pillow decodes with less memory."""
        channel_indices = self._select_channels(options)
        if channel_indices is None and not self._has_channel_pages and self._is_plain():
            return None
        self._require_supported_samples()
        page = self._page
        values = np.dstack(list(map(decode_page, self._pages))) if self._has_channel_pages else decode_page(page)
        raster = Raster(
            values=values,
            bit_depth=page.bitspersample if isinstance(page.bitspersample, int) else None,
            nodata=float(page.tags.valueof("GDAL_NODATA", "nan").replace(",", ".")),
            # tifffile also reports MinIsWhite if the tag is missing.
            is_min_white=page.tags.valueof("PhotometricInterpretation") == PHOTOMETRIC.MINISWHITE,
        )
        if channel_indices is not None:
            return replace(raster, values=values[..., channel_indices])
        if page.photometric == PHOTOMETRIC.PALETTE and not self._has_channel_pages:
            return Raster(values=(page.colormap.T >> 8).astype(np.uint8)[values[..., 0].astype(np.uint16)])
        return self._separate_extra_samples(raster)

    def _select_channels(self, options: DecodeOptions) -> list[int] | None:
        """Return the indices of the requested channels, or None to interpret the channels by the page's tags."""
        if len(self._pages) > 1 and not options.page and not self._has_channel_pages:
            raise BoxwrightError(
                f"{self._file} has {len(self._pages)} pages. "
                f"Choose one with {format_parameter('page')}, counted from 1."
            )
        if not options.channels:
            if self._channel_count > (3 if self._has_channel_pages else 4):
                raise BoxwrightError(
                    f"{self._file} has {self._channel_count} channels. "
                    f"Choose one or three, as in {format_parameter('channels', (3, 2, 1))}."
                )
            return None
        # A model that was trained on selected channels also accepts ordinary gray and RGB images.
        if self._channel_count <= 3 and self._channel_count <= self._color_channel_count + self._declares_alpha:
            return None
        if max(options.channels) > self._channel_count:
            raise BoxwrightError(
                f"{format_parameter('channels', options.channels)} is out of range: "
                f"{self._file} has only {self._channel_count} channels."
            )
        return [channel - 1 for channel in options.channels]

    @property
    def _color_channel_count(self) -> int:
        return COLOR_CHANNEL_COUNTS.get(self._page.photometric, 0)

    @property
    def _declares_alpha(self) -> bool:
        extra_samples = self._page.extrasamples
        return bool(extra_samples) and extra_samples[-1] in ALPHA_TYPES

    def _is_plain(self) -> bool:
        page = self._page
        is_single_channel = page.samplesperpixel == 1
        if page.compression not in PILLOW_COMPRESSIONS or page.imagedepth > 1:
            return False
        if page.bitspersample not in ((1, 2, 4, 8) if is_single_channel else (8,)):
            return False
        if self._tiff.is_bigtiff and self._tiff.byteorder == ">":  # Pillow cannot parse this header.
            return False
        if page.photometric in PILLOW_ONLY_PHOTOMETRICS:
            return True
        return (
            page.sampleformat == SAMPLEFORMAT.UINT
            and page.samplesperpixel == self._color_channel_count
            and (is_single_channel or page.planarconfig == PLANARCONFIG.CONTIG)
        )

    def _require_supported_samples(self) -> None:
        page = self._page
        # The codec converts JPEG's YCbCr to RGB.
        is_unconverted = page.photometric in PILLOW_ONLY_PHOTOMETRICS and page.compression != COMPRESSION.JPEG
        if page.imagedepth > 1:
            cause = f"is a volume of {page.imagedepth} slices"
        elif page.dtype is None or page.dtype.kind == "c":
            cause = f"has {page.bitspersample}-bit samples of type {SAMPLEFORMAT(page.sampleformat).name}"
        elif is_unconverted or not 0 < self._color_channel_count <= page.samplesperpixel:
            photometric = PHOTOMETRIC(page.photometric).name
            cause = f"has {page.samplesperpixel} {page.bitspersample}-bit channel(s) of type {photometric}"
        else:
            return
        raise BoxwrightError(f"{self._file} {cause}, which is not supported. Save it as a gray or RGB image.")

    def _separate_extra_samples(self, raster: Raster) -> Raster:
        """Keep the color channels, or else the first three data channels, and split off an alpha channel."""
        values = raster.values
        color_count = self._color_channel_count
        if self._declares_alpha and values.shape[2] > color_count:
            with_alpha = replace(
                raster,
                values=values[..., :-1],
                alpha=values[..., -1:],
                is_premultiplied=self._page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA,
            )
            if with_alpha.is_premultiplied or not _is_data_channel(values[..., -1], raster.default_range[1]):
                return with_alpha
        return replace(raster, values=values[..., : max(color_count, 3)])


def _is_data_channel(alpha: NDArray[Any], opaque_value: float) -> bool:
    """Return whether a channel that is tagged as alpha holds measurements, such as near infrared.

    GDAL and tifffile tag the fourth band of an RGB image as alpha by default. Real alpha is uniform, or else opaque
    in most of the pixels that are visible at all.
    """
    alpha = subsample_grid(alpha)
    visible = alpha[alpha > 0]
    return bool(visible.size and visible.min() < visible.max() and np.mean(visible != opaque_value) > 0.5)


def _get_declared_channel_count(tiff: tifffile.TiffFile) -> int | None:
    """Return the number of single-channel pages that make up one image, according to ImageJ or OME metadata."""
    if tiff.pages.first.samplesperpixel > 1:
        return None
    if tiff.is_imagej:
        return (tiff.imagej_metadata or {}).get("channels")
    match = re.search(r'\bSizeC="(\d+)"', tiff.ome_metadata or "")
    return int(match[1]) if match else None
