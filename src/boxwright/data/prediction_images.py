"""Matching the image paths in `predict` output to a dataset's samples.

The predictions may come from another working directory or machine, so equal paths cannot be required. Equal file
names are not sufficient either, because cameras and exporters reuse them in every directory.
"""

import filecmp
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from boxwright.data.dataset import SPLIT_NAMES, Sample
from boxwright.data.path_names import count_common_suffix_parts, parse_portable_path
from boxwright.errors import BoxwrightError, format_truncated_list

log = logging.getLogger(__name__)


class ImageReference(NamedTuple):
    path: str
    size: tuple[int, int]  # (width, height); 0 if unknown


class _Evidence(NamedTuple):
    """Evidence that a reference denotes a sample. Stronger evidence compares greater."""

    is_same_file: bool
    is_verified: bool  # by the file's content, or because one path is a suffix of the other
    common_part_count: int


def match_image_references(
    predictions_path: Path, references: Sequence[ImageReference], samples: Sequence[Sample]
) -> dict[int, list[int]]:
    """Return, by sample index, the indices of the references that denote the sample with the strongest evidence."""
    indices_by_filename = defaultdict(list)
    for sample_index, sample in enumerate(samples):
        indices_by_filename[_normalize_path(sample.path.name).name].append(sample_index)
    references_by_sample: dict[int, dict[int, _Evidence]] = defaultdict(dict)
    for reference_index, reference in enumerate(references):
        candidates = {
            sample_index: evidence
            for sample_index in indices_by_filename[_normalize_path(reference.path).name]
            if (evidence := _compare_reference(reference, samples[sample_index]))
        }
        best_indices = _select_strongest(candidates)
        image_paths = list(dict.fromkeys(samples[index].path for index in best_indices))
        if len(image_paths) > 1:
            raise BoxwrightError(
                f"{predictions_path} names the image {reference.path}, which could be any of "
                f"{format_truncated_list(image_paths)}. Run predict on the dataset's directory."
            )
        for sample_index in best_indices:
            references_by_sample[sample_index][reference_index] = candidates[sample_index]

    unverified = [index for index, evidence in references_by_sample.items() if not max(evidence.values()).is_verified]
    matches = {index: _select_strongest(evidence) for index, evidence in references_by_sample.items()}
    if unverified:
        log.warning(
            "%s is for images in another directory, which is not available to compare. %d were matched by file name, "
            "such as %s to %s. If those are different images, the metrics are wrong.",
            predictions_path,
            len(unverified),
            references[matches[unverified[0]][0]].path,
            samples[unverified[0]].path,
        )
    return matches


def _select_strongest(evidence_by_index: dict[int, _Evidence]) -> list[int]:
    strongest = max(evidence_by_index.values(), default=None)
    return [index for index, evidence in evidence_by_index.items() if evidence == strongest]


def _normalize_path(path: str) -> PurePosixPath:
    return parse_portable_path(unicodedata.normalize("NFC", path))


def _compare_reference(reference: ImageReference, sample: Sample) -> _Evidence | None:
    """Return None if the reference denotes another image, although it has the sample's file name."""
    reference_parts = _normalize_path(reference.path).parts
    sample_parts = _normalize_path(str(sample.path.absolute())).parts
    common_part_count = count_common_suffix_parts(reference_parts, sample_parts)
    referenced_file = Path(reference.path)
    if referenced_file.is_file() and sample.path.is_file():
        is_same_file = referenced_file.samefile(sample.path)
        if is_same_file or filecmp.cmp(referenced_file, sample.path, shallow=False):
            return _Evidence(is_same_file, True, common_part_count)
        return None
    # The size of a missing image may be declared before its EXIF rotation.
    if min(*reference.size, *sample.size) > 0 and sorted(reference.size) != sorted(sample.size):
        return None
    split_names = {_find_split_name(reference_parts), _find_split_name(sample_parts)} - {None}
    if len(split_names) > 1:
        return None
    is_suffix = common_part_count == len([part for part in reference_parts if part != ".."])
    return _Evidence(False, is_suffix, common_part_count)


def _find_split_name(path_parts: Sequence[str]) -> str | None:
    """Return the split that an image's parent or grandparent directory names."""
    directories = [part.lower() for part in reversed(path_parts[-3:-1])]
    return next((SPLIT_NAMES[directory] for directory in directories if directory in SPLIT_NAMES), None)
