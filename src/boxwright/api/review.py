"""`boxwright.review`"""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypedDict

from msgspec.structs import replace

from boxwright.data.loading import read_dataset
from boxwright.data.review_status import (
    MARKER_FILE_NAME,
    list_unreviewed_images,
    read_review_marker,
    write_review_marker,
)
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list
from boxwright.filesystem import StrPath, require_existing_path, to_path_list


class ReviewStatus(TypedDict):
    reviewed: list[str]
    unreviewed: list[str]  # in review order


def review(
    data: StrPath,
    names: StrPath | Iterable[StrPath] = (),
    *,
    all_images: bool = False,
    undo: bool = False,
    format: str | None = None,
) -> ReviewStatus:
    """Mark images in a directory from `label` as reviewed. Return the paths of its reviewed and unreviewed images.

    An image whose boxes were edited counts as reviewed without a mark. `names` are names or paths of images or of
    their label files; with none, and without `all_images`, nothing changes. `undo` removes the marks instead.
    """
    directory = require_existing_path(data)
    marker_path = directory / MARKER_FILE_NAME
    if not marker_path.is_file():
        raise BoxwrightError(
            f"{directory} contains no {MARKER_FILE_NAME}. Give a directory that 'boxwright label' wrote."
        )
    requested_paths = to_path_list(names)
    if requested_paths and all_images:
        raise BoxwrightError(f"Give either image names or {format_parameter('all_images', True)}, not both.")
    if undo and not (requested_paths or all_images):
        raise BoxwrightError(
            f"{format_parameter('undo', True)} requires image names or {format_parameter('all_images', True)}."
        )

    marker = read_review_marker(marker_path)
    selected_names = set(marker.digests) if all_images else _resolve_names(requested_paths, marker.digests, directory)
    if selected_names:
        accepted_names = set(marker.accepted) - selected_names if undo else set(marker.accepted) | selected_names
        write_review_marker(directory, replace(marker, accepted=sorted(accepted_names)))

    dataset = read_dataset(directory, format=format, lenient=True)
    for problem in dataset.problems:
        if problem.severity == "error":
            raise BoxwrightError(problem.message)
    unreviewed_paths = list_unreviewed_images(dataset)
    reviewed_paths = {sample.path for sample in dataset.samples}.difference(unreviewed_paths)
    return {"reviewed": sorted(map(str, reviewed_paths)), "unreviewed": list(map(str, unreviewed_paths))}


def _resolve_names(paths: Collection[Path], image_names: Collection[str], directory: Path) -> set[str]:
    """Return the image name that each path refers to. `label` makes the stems unique."""
    names_by_key = {Path(name).stem: name for name in image_names} | {name: name for name in image_names}
    names = {path: names_by_key.get(path.name) or names_by_key.get(path.stem) for path in paths}
    unknown_paths = [path for path, name in names.items() if name is None]
    if unknown_paths:
        raise BoxwrightError(
            f"{directory} has no pseudo-labeled image {format_truncated_list(unknown_paths)}, so nothing was marked."
        )
    return set(filter(None, names.values()))
