"""Grouping related images, so that a train/validation split never separates them."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from boxwright.data.duplicates import find_near_duplicates
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS, DecodeOptions

log = logging.getLogger(__name__)

COPY_SUFFIX = re.compile(r"((_(jpe?g|png|bmp|tiff?))*\.rf\.[0-9a-z]+|[ _-]+(copy|aug|flip(ped)?)[ _]?\d*)+$", re.I)
TILE_SUFFIX = re.compile(
    r"""([_-](tile|patch|crop|slice|chip)([_-]?\d+)+   # scene_tile_3
        |[_-](x|r|row)\d+[_-]?(y|c|col)\d+             # scene_x512_y0, scene_r2c3
        |(_+\d{1,5}){2,4}                              # scene_0_512, scene_0_0_512_512
        )$""",
    re.I | re.X,
)
# A larger group, as from a fixed camera, would leave too few images for training or for validation.
MAX_GROUP_FRACTION = 0.6
ALWAYS_ALLOWED_GROUP_SIZE = 4


def get_source_image_name(path: Path) -> str:
    """Return a file's stem without the suffixes that export and tiling tools append."""
    return TILE_SUFFIX.sub("", COPY_SUFFIX.sub("", path.stem))


def find_groups(
    paths: Sequence[Path],
    content_hashes: Sequence[str],
    group_by: str | None = None,
    options: DecodeOptions = DEFAULT_DECODE_OPTIONS,
) -> list[str]:
    """Return the name of each image's group. Exact duplicates are always in one group.

    By default, near-duplicates and tiles of one source image are too. `group_by` replaces those two rules: it is
    "folder", "none", or a regular expression whose first group, or whole match, in the file name is the key.
    """
    duplicate_groups = _merge_groups(list(range(len(paths))), _pair_equal_keys(content_hashes))
    if group_by is not None:
        keys = [_get_group_key(path, group_by) for path in paths]
        return _name_groups(_merge_groups(duplicate_groups, _pair_equal_keys(keys)), keys)

    keys = [get_source_image_name(path) for path in paths]
    # Cameras restart their numbering, so equal names in two directories have one source only if a tool added a suffix.
    suffixed_keys = {key for key, path in zip(keys, paths, strict=True) if key != path.stem}
    sources = [key if key in suffixed_keys else path for key, path in zip(keys, paths, strict=True)]
    name_groups = _merge_groups(duplicate_groups, _pair_equal_keys(sources))
    if _has_dominant_group(name_groups):
        name_groups = duplicate_groups
        keys = [path.stem for path in paths]
        message = "Most images are named like tiles of one source, so they are not grouped by name. See %s."
        log.warning(message, format_parameter("group_by"))

    appearance_groups = _merge_groups(name_groups, find_near_duplicates(paths, options))
    if _has_dominant_group(appearance_groups):
        message = "Most images are near-duplicates, so validation metrics may be optimistically biased. See %s."
        log.warning(message, format_parameter("group_by"))
        return _name_groups(name_groups, keys)
    return _name_groups(appearance_groups, keys)


def _get_group_key(path: Path, group_by: str) -> str:
    if group_by == "folder":
        return path.parent.name
    if group_by == "none":
        return f"{path.parent.name}/{path.name}"
    try:
        match = re.search(group_by, path.name)
    except re.error as error:
        raise BoxwrightError(
            f"{format_parameter('group_by', group_by)} is not 'folder', 'none' or a regular expression: {error}."
        ) from error
    if match is None:
        raise BoxwrightError(f"{format_parameter('group_by', group_by)} does not match the file name {path.name}.")
    return match[1 if match.lastindex else 0] or ""


def _pair_equal_keys(keys: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Pair each index with the first index that has the same key."""
    first_indices: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        yield index, first_indices.setdefault(key, index)


def _merge_groups(groups: list[int], pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Join the groups of each pair by union-find. `groups` and the result hold each item's representative."""
    parents = list(groups)

    def find_root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for first, second in pairs:
        parents[find_root(first)] = find_root(second)
    return [find_root(item) for item in range(len(parents))]


def _has_dominant_group(groups: list[int]) -> bool:
    return max(Counter(groups).values()) > max(len(groups) * MAX_GROUP_FRACTION, ALWAYS_ALLOWED_GROUP_SIZE)


def _name_groups(groups: list[int], keys: Sequence[str]) -> list[str]:
    """Name each group by its shortest, then alphabetically first, key, which later copies and frames rarely change."""
    names: dict[int, str] = {}
    for group, key in sorted(zip(groups, keys, strict=True), key=lambda pair: (len(pair[1]), pair[1])):
        names.setdefault(group, key)
    return [names[group] for group in groups]
