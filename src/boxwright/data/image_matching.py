"""Matching an image reference in a label file to an image file.

Images are looked up by stem, because the directories in a reference rarely survive a download. Directory names then
choose among images with the same stem, and reject an image that belongs to another part of the dataset: if
`images/dogs/1.png` is missing, `labels/dogs/1.txt` must not match `images/cats/1.png`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from boxwright.data.dataset import UNSPLIT
from boxwright.data.path_names import (
    DERIVED_IMAGE_DIRECTORY,
    count_common_suffix_parts,
    extract_content_words,
    group_by_directory,
    normalize_stem,
    parse_portable_path,
    split_reference,
)
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list

# If this many stems of a directory occur nowhere else, its file names identify images, whatever the directories say.
MIN_UNIQUE_STEM_COUNT = 20
MAX_RANKED_CANDIDATES = 8

# The names that identify a directory: {"dogs", "val"} for both `images/valid/dogs` and `val_labels/dogs`.
type DirectoryKey = frozenset[str]


class _Query(NamedTuple):
    """The evidence about which directory contains a referenced image."""

    label_directory: Path
    label_suffix: str
    is_per_image_file: bool  # The label file is named after the image.
    label_key: DirectoryKey
    reference_key: DirectoryKey
    split: str

    @property
    def declared_names(self) -> DirectoryKey:
        return self.reference_key if self.split == UNSPLIT else self.reference_key | {self.split}

    @property
    def all_names(self) -> DirectoryKey:
        return self.label_key | self.declared_names


class ImageMatcher:
    """Finds the image that a label file refers to."""

    def __init__(
        self,
        images: Iterable[Path],
        other_files: Sequence[Path],
        get_relative_parts: Callable[[Path], tuple[str, ...]],
        splits_by_directory_name: Mapping[str, str],
    ) -> None:
        self._other_files = other_files
        self._get_relative_parts = get_relative_parts
        self._splits_by_directory_name = splits_by_directory_name
        # Each of these is evaluated once per directory, and lookups run once per image.
        self._get_key = cache(self._compute_key)
        self._get_label_stems = cache(self._index_label_stems)
        self._is_mirrored_layout = cache(self._detect_mirrored_layout)
        self._get_directory_key = cache(lambda directory: self._get_key(get_relative_parts(directory)))
        self._is_rejected = cache(self._check_rejection)
        self.is_derived_directory = cache(self._detect_derived_directory)

        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._images_by_directory: dict[Path, dict[str, list[Path]]] = defaultdict(dict)
        for directory, directory_images in group_by_directory(images).items():
            for image in directory_images:
                stem = normalize_stem(image.name)
                self._images_by_stem[stem].append(image)
                self._images_by_directory[directory].setdefault(stem, []).append(image)

        self._directories_by_key: dict[DirectoryKey, list[Path]] = defaultdict(list)
        self._keys_by_name: dict[str, set[DirectoryKey]] = defaultdict(set)
        for directory in self._images_by_directory:
            if not self.is_derived_directory(directory):
                key = self._get_directory_key(directory)
                self._directories_by_key[key].append(directory)
                for name in key:
                    self._keys_by_name[name].add(key)

    def has_stem(self, name: str) -> bool:
        """Return whether any image has the stem of `name`."""
        return normalize_stem(name) in self._images_by_stem

    def match(self, reference: str, label_file: Path, split: str, hint: str = "") -> Path | None:
        """Return the image that `label_file` refers to as `reference`, or None if it is missing.

        `hint` is a less reliable path of the same image, which only breaks ties.
        """
        reference_directory, reference_name = split_reference(reference)
        stem = normalize_stem(reference_name)
        candidates = self._images_by_stem.get(stem)
        if not candidates:
            return None
        is_per_image_file = normalize_stem(label_file.stem) == stem
        if len(candidates) == 1 and len(self._images_by_directory) == 1 and not is_per_image_file:
            return candidates[0]  # Nothing can reject it, and a document may have a million references.
        label_directory = label_file.parent
        query = _Query(
            label_directory=label_directory,
            label_suffix=label_file.suffix.lower(),
            is_per_image_file=is_per_image_file,
            label_key=self._get_directory_key(label_directory),
            reference_key=self._get_key(tuple(reference_directory.split("/"))),
            split=split,
        )
        if len(candidates) > MAX_RANKED_CANDIDATES:
            # Keeps the lookup constant-time when every video's directory numbers its frames from 1.
            directories = self._directories_by_key.get(query.all_names, ())
            exact_matches = [image for key in directories for image in self._images_by_directory[key].get(stem, ())]
            candidates = exact_matches or candidates
        if len(candidates) > 1:
            ranks = {image: self._rank_candidate(image, reference, hint, query) for image in candidates}
            best_rank = max(ranks.values())
            candidates = [image for image in candidates if ranks[image] == best_rank]

        matches = [image for image in candidates if not self._is_rejected(image.parent, query)]
        if len(matches) > 1:
            raise BoxwrightError(
                f"{label_file} could mean {format_truncated_list(matches)}. "
                f"Rename one, or pass the right directory as {format_parameter('images')}."
            )
        return matches[0] if matches else None

    def _rank_candidate(self, image: Path, reference: str, hint: str, query: _Query) -> tuple[int, ...]:
        """Return the evidence for `image`, strongest first."""
        key = self._get_directory_key(image.parent)
        reference_path = parse_portable_path(reference)
        return (
            count_common_suffix_parts(image.parts, reference_path.parts),
            len(key & query.all_names),
            not self.is_derived_directory(image.parent),
            len(set(query.label_directory.parts).intersection(image.parent.parts)),
            key <= query.all_names,
            image.parent == query.label_directory,
            image.stem in (reference_path.name, reference_path.stem),
            count_common_suffix_parts(image.parts, parse_portable_path(hint).parts),
        )

    def _check_rejection(self, directory: Path, query: _Query) -> bool:
        """Return whether an image in `directory` only shares its name with the missing image that `query` means."""
        key = self._get_directory_key(directory)
        has_conflicting_names = bool(key - query.all_names) and bool(query.label_key - key)
        violates_layout = (
            query.is_per_image_file and has_conflicting_names and self._is_mirrored_layout(query.label_suffix)
        )
        if not violates_layout and not self._has_better_directory(directory, query):
            return False
        return not self._has_unique_stems(directory)

    def _has_better_directory(self, directory: Path, query: _Query) -> bool:
        key = self._get_directory_key(directory)
        names = query.all_names
        alternative_keys = {query.label_key}.union(*(self._keys_by_name.get(name, ()) for name in names - key))
        for alternative_key in alternative_keys - {key}:
            added_names = alternative_key - key
            if not added_names <= names or (key - alternative_key) & names:
                continue
            for alternative in self._directories_by_key.get(alternative_key, ()):
                if added_names & query.declared_names:
                    return True
                if added_names and not alternative.is_relative_to(query.label_directory):
                    return True
                # The remaining alternatives are next to the labels, where a stray preview image is no evidence.
                is_larger = len(self._images_by_directory[alternative]) >= len(self._images_by_directory[directory])
                if is_larger or self._has_labeled_image(alternative, query.label_directory, query.label_suffix):
                    return True
        return False

    def _has_unique_stems(self, directory: Path) -> bool:
        stems = self._images_by_directory[directory]
        return len(stems) >= MIN_UNIQUE_STEM_COUNT and all(
            image.parent == directory or self.is_derived_directory(image.parent)
            for stem in stems
            for image in self._images_by_stem[stem]
        )

    def _has_labeled_image(self, image_directory: Path, label_directory: Path, label_suffix: str) -> bool:
        label_stems = self._get_label_stems(label_suffix).get(label_directory, set())
        return not label_stems.isdisjoint(self._images_by_directory[image_directory])

    def _index_label_stems(self, suffix: str) -> dict[Path, set[str]]:
        stems_by_directory = defaultdict(set)
        for path in self._other_files:
            if path.suffix.lower() == suffix:
                stems_by_directory[path.parent].add(normalize_stem(path.stem))
        return stems_by_directory

    def _detect_mirrored_layout(self, suffix: str) -> bool:
        """Return whether some label directory labels an equally named image directory, as `labels/a` and `images/a`."""
        for label_directory in self._get_label_stems(suffix):
            key = self._get_directory_key(label_directory)
            image_directories = self._directories_by_key.get(key, []) if key else []
            if any(self._has_labeled_image(directory, label_directory, suffix) for directory in image_directories):
                return True
        return False

    def _detect_derived_directory(self, directory: Path) -> bool:
        """Return whether the name of `directory` or of a parent indicates masks or previews."""
        return any(DERIVED_IMAGE_DIRECTORY.fullmatch(part) for part in self._get_relative_parts(directory))

    def _compute_key(self, parts: tuple[str, ...]) -> DirectoryKey:
        names = (self._splits_by_directory_name.get(part) or "-".join(extract_content_words(part)) for part in parts)
        return frozenset(filter(None, names))
