"""Finding image files by their suffix."""

import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from boxwright.errors import BoxwrightError, format_truncated_list
from boxwright.filesystem import StrPath, list_files, require_existing_path

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"}
    | {".tif", ".tiff", ".btf", ".tf8"}
    | {".heic", ".heif", ".hif", ".avif"}
    | {".png", ".bmp", ".gif", ".webp", ".ppm", ".pgm", ".pbm", ".pnm"}
)
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw", ".raw"}  # cameras
    | {".czi", ".nd2", ".lif", ".lsm", ".oib", ".svs", ".ndpi", ".mrxs", ".dm3", ".dm4"}  # microscopes
    | {".dcm", ".dicom", ".nii", ".fits", ".ecw", ".sid"}  # medical imaging, astronomy, remote sensing
    | {".jxl", ".jp2", ".j2k", ".jxr", ".exr", ".hdr", ".tga", ".pcx", ".qoi", ".psd", ".xcf", ".svg", ".eps"}
)
SUPPORTED_FORMATS_TEXT = "JPEG, PNG, TIFF, HEIC, AVIF, WebP, BMP, GIF and PPM"


def is_image(path: Path) -> bool:
    """Return whether the suffix is that of a supported image format."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_unsupported_image(path: Path) -> bool:
    """Return whether the suffix is that of an image format that cannot be decoded, such as camera raw or DICOM."""
    return path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES


def find_images(
    sources: Iterable[StrPath], predicate: Callable[[Path], bool] = is_image, *, natural_order: bool = False
) -> list[Path]:
    """Return the files in `sources` and the images under its directories, in a stable order without duplicates.

    Images in an unsupported format are counted in a warning. With `natural_order`, `frame2` precedes `frame10`.
    """
    paths = []
    for source in map(require_existing_path, sources):
        source_paths = _find_in_directory(source, predicate) if source.is_dir() else [source]
        paths += sorted(source_paths, key=_get_natural_sort_key) if natural_order else source_paths
    return list(dict.fromkeys(paths))


def _get_natural_sort_key(path: Path) -> list[list[str | int]]:
    """Return a key that compares runs of digits as numbers."""
    return [
        [int(text) if index % 2 else text for index, text in enumerate(re.split(r"(\d+)", part))] for part in path.parts
    ]


def _find_in_directory(directory: Path, predicate: Callable[[Path], bool]) -> list[Path]:
    file_paths = list_files(directory)
    skipped_paths = [path.relative_to(directory) for path in file_paths if is_unsupported_image(path)]
    if skipped_paths:
        log.warning(
            "Skipped %d image file(s) of an unsupported format in %s: %s. Convert them to PNG, TIFF or JPEG.",
            len(skipped_paths),
            directory,
            format_truncated_list(skipped_paths),
        )
    image_paths = list(filter(predicate, file_paths))
    if not image_paths:
        raise BoxwrightError(f"{directory} contains no images. The supported formats are {SUPPORTED_FORMATS_TEXT}.")
    return image_paths
