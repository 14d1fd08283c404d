"""Interpreting the file and directory names of a dataset."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from boxwright.data.dataset import SPLIT_NAMES
from boxwright.images.discovery import IMAGE_SUFFIXES

# Words that describe a file's role or format, as opposed to which images it belongs to.
ROLE_WORD = re.compile(
    r"(jpeg)?images?|imgs?|photos?|pictures?|pics|labels?|annotations?|anns?|annots?|instances|b?box(es)?|obj|data"
    r"|(data|image)?sets?|(auto)?splits?|main|dev|gts?|coco|voc|yolo|cvat|xmls?|jsons?|txts?|csv|jpe?gs?|pngs?"
)
WORD = re.compile(r"[^\W\d_]+|\d+")
YEAR_OR_VERSION = re.compile(r"(?<!\d)(19|20)\d\d(?!\d)|(?<![a-z])(oid)?v\d+")
# Directories whose images are derived from the dataset's images, and are named after them.
DERIVED_IMAGE_DIRECTORY = re.compile(
    r"segmentation\w*|segs?|(\w+[_ -])?(masks|labels|annotations)|mask|label|trimaps?|panoptic\w*|stuffthingmaps\w*"
    r"|depth|gts?|ground.?truth|vis|visuali[sz]\w+|previews?|thumb(nail)?s?|overlays?",
    re.IGNORECASE,
)


def parse_portable_path(reference: str) -> PurePosixPath:
    """Parse a path from a label file, which may use Windows separators."""
    return PurePosixPath(reference.replace("\\", "/"))


def normalize_stem(name: str) -> str:
    """Return a file name without its image suffix, case-folded and in NFC, since macOS stores names in NFD."""
    stem, dot, suffix = name.rpartition(".")
    has_image_suffix = dot + suffix.lower() in IMAGE_SUFFIXES
    return unicodedata.normalize("NFC", stem if has_image_suffix else name).casefold()


def split_reference(reference: str) -> tuple[str, str]:
    """Split a path from a label file into its directory and file name, without the cost of creating a path object."""
    directory, _, name = reference.replace("\\", "/").rpartition("/")
    return directory, name


def group_by_directory(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """Group `paths` by parent directory. Comparing strings is several times faster than using `Path.parent`."""
    groups = defaultdict(list)
    for path in paths:
        groups[str(path).rpartition(os.sep)[0]].append(path)
    return {group[0].parent: group for group in groups.values()}


def count_common_suffix_parts(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of trailing components that two paths have in common."""
    count = 0
    for first_part, second_part in zip(reversed(first), reversed(second), strict=False):
        if first_part != second_part:
            break
        count += 1
    return count


def extract_content_words(name: str) -> list[str]:
    """Return the case-folded words and numbers of `name`, without role words such as `images` and `labels`."""
    words = WORD.findall(unicodedata.normalize("NFC", name).casefold())
    return [word for word in words if not ROLE_WORD.fullmatch(word)]


def find_split_names(names: Iterable[str]) -> dict[str, str]:
    """Return the split that each of `names` denotes, for those that denote one.

    A name does if it is a split word with only role words, a year or a version (`val2017`, `obj_train_data`), or if
    another name differs from it only in the split word (`cells_train` and `cells_val`). `train-station` does not.
    """
    splits_by_remainder: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        lowercase_name = name.lower()
        if not any(word in lowercase_name for word in SPLIT_NAMES):
            continue
        words = extract_content_words(YEAR_OR_VERSION.sub(" ", lowercase_name))
        for index, word in enumerate(words):
            if word in SPLIT_NAMES:
                remainder = (*words[:index], *words[index + 1 :])
                splits_by_remainder[remainder][name] = SPLIT_NAMES[word]

    result: dict[str, str] = {}
    for remainder, splits in splits_by_remainder.items():
        if not remainder or len(set(splits.values())) > 1:
            result |= splits
    return result
