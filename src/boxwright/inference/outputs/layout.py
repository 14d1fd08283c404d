"""The names of the files in a result directory.

A source's name is its path relative to the common parent of a call's sources, with forward slashes.
"""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from boxwright.errors import BoxwrightError
from boxwright.filesystem import StrPath
from boxwright.images.discovery import is_image
from boxwright.images.video import is_video

DETECTIONS_FILE = "detections.jsonl"
PROPOSALS_FILE = "proposals.jsonl"
DETECTIONS_TABLE = "detections.csv"
COUNTS_TABLE = "counts.csv"
TABLE_FILES = (DETECTIONS_TABLE, COUNTS_TABLE)
LIVE_SOURCE_NAME = "live.mp4"
SETTINGS_FILE = ".settings"  # a digest of the model and thresholds
SOURCES_FILE = ".sources.jsonl"  # which file each result came from
UNFINISHED_FILE = ".unfinished"  # exists from the start of a call until it completes
STAGING_DIRECTORY = ".boxwright-replacement"  # new results, until they are complete and replace the old ones
CROP_PATTERN = "[0-9]*_*.jpg"


def get_absolute_path(path: StrPath) -> str:
    """Return a normalized absolute path. Symlinks are kept, so that outputs are named as the sources were given."""
    return os.path.abspath(path)  # noqa: PTH100


def get_source_directories(roots: Sequence[Path]) -> set[Path]:
    """Return the directories among `roots`, and the parent directories of the files among them."""
    return {root if root.is_dir() else root.parent for root in roots}


def get_source_names(roots: Sequence[Path], paths: Sequence[Path]) -> list[str]:
    """Return the name of each of `paths`, which were found under `roots`."""
    directories = get_source_directories(roots)
    if len({directory.absolute().drive.lower() for directory in directories}) > 1:
        raise BoxwrightError("The sources are on several drives. Process each drive in a separate call.")
    common_parent = os.path.commonpath(list(map(get_absolute_path, directories)))
    return [Path(os.path.relpath(path, common_parent)).as_posix() for path in paths]


def get_drawing_name(source_name: str) -> str:
    """Return the name of a source's drawing. `a.png` gives `a.png.jpg`, so that it cannot collide with `a.jpg`."""
    path = Path(source_name)
    suffix = ".mp4" if is_video(path) else ".jpg"
    has_double_suffix = is_image(Path(path.stem)) or is_video(Path(path.stem))
    if path.suffix == suffix and not has_double_suffix:
        return source_name
    return source_name + suffix


def get_object_map_name(source_name: str) -> str:
    """Return the name of a source's instance map."""
    return f"{get_drawing_name(source_name)}.objects.png"


def get_crop_directory_name(source_name: str) -> str:
    """Return the name of the directory with a source's crops."""
    return f"{source_name}.crops"


def list_crop_names(directory: Path, source_name: str) -> list[str]:
    """List the existing files in `directory` that are named like crops of the source."""
    crop_directory = PurePosixPath(get_crop_directory_name(source_name))
    return [str(crop_directory / path.name) for path in (directory / crop_directory).glob(CROP_PATTERN)]


def list_output_names(directory: Path, source_name: str) -> list[str]:
    """List every name under which `directory` may hold an image or video of the source."""
    return [get_drawing_name(source_name), get_object_map_name(source_name), *list_crop_names(directory, source_name)]
