"""An index of a dataset's files: which image a label file refers to, and which split a file is in."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path

from boxwright.data.dataset import UNSPLIT, Sample, normalize_split_name
from boxwright.data.image_matching import ImageMatcher
from boxwright.data.parsing import read_lines
from boxwright.data.path_names import (
    count_common_suffix_parts,
    find_split_names,
    group_by_directory,
    normalize_stem,
    parse_portable_path,
)
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import list_files
from boxwright.images.discovery import is_image

UNLISTED = "unlisted"  # The split of labeled images that are in none of the declared splits.


class FileIndex:
    """The files of one dataset.

    `source` is its directory or one of its label files. `image_directory` replaces the images found there. `scope`
    limits the dataset to some directories, which may be outside `source`.
    """

    def __init__(self, source: Path, image_directory: Path | None = None, scope: Sequence[Path] = ()) -> None:
        self.source = source
        self.image_directory = image_directory
        self.scope = scope
        self.root = source if source.is_dir() else source.parent
        if source.is_file() and self.root.resolve().name.lower() == "annotations":
            self.root = Path(os.path.normpath(self.root / ".."))
        self.external_directories = [
            directory for directory in scope if not directory.absolute().is_relative_to(self.root.absolute())
        ]
        self._get_relative_parts = cache(self._compute_relative_parts)

        self.files: list[Path] = []  # Everything but images.
        self.images_under_root: list[Path] = []
        paths = (path for directory in (self.root, *self.external_directories) for path in list_files(directory))
        for path in dict.fromkeys(paths):
            if not is_image(path):
                self.files.append(path)
            elif self.is_in_scope(path):
                self.images_under_root.append(path)
        self.images = self.images_under_root
        self.files_beside_images = self.files
        if image_directory:
            paths_beside_images = list_files(image_directory)
            self.images = [path for path in paths_beside_images if is_image(path)]
            self.files_beside_images = [path for path in paths_beside_images if not is_image(path)]

        directories = group_by_directory([*self.files, *self.images])
        directory_names = {name for directory in directories for name in self._get_relative_parts(directory)}
        self._splits_by_directory_name = find_split_names(directory_names)
        self.matcher = ImageMatcher(self.images, self.files, self._get_relative_parts, self._splits_by_directory_name)
        # Filled by `assign_splits`, for unlabeled images too.
        self._declared_splits: dict[Path, list[str]] = defaultdict(list)
        self._declared_split_names: set[str] = set()

    def _compute_relative_parts(self, directory: Path) -> tuple[str, ...]:
        """Return the components of `directory` below the dataset's root. The names above it carry no meaning."""
        if self.image_directory and directory.is_relative_to(self.image_directory):
            return directory.relative_to(self.image_directory).parts
        if any(map(directory.is_relative_to, self.external_directories)):
            return directory.relative_to(os.path.commonpath(self.external_directories)).parts
        return directory.relative_to(self.root).parts if directory.is_relative_to(self.root) else ()

    def is_in_scope(self, path: Path) -> bool:
        """Return whether `path` belongs to the dataset."""
        return not self.scope or any(map(path.is_relative_to, self.scope))

    def list_label_files(self, *suffixes: str) -> list[Path]:
        """Return the files with one of `suffixes`: among all files, or just `source` if that is a file."""
        candidates = self.files if self.source.is_dir() else [self.source]
        return [path for path in candidates if path.suffix.lower() in suffixes]

    def find_image(self, reference: str, label_file: Path, split: str | None = None) -> Path | None:
        """Return the image that `label_file` refers to as `reference`, or None if it is missing."""
        return self.matcher.match(reference, label_file, split or self.infer_split(label_file))

    def find_image_for_label_file(self, label_file: Path, declared_path: str) -> Path | None:
        """Return the image of a per-image label file, or None if it is missing.

        The label file's own stem takes precedence, because `declared_path` is stale after a rename.
        """
        split = self.infer_split(label_file)
        declared = parse_portable_path(declared_path)
        for name in (label_file.stem + declared.suffix, label_file.stem):
            if image := self.matcher.match(name, label_file, split, hint=declared_path):
                return image
        if normalize_stem(declared.name) == normalize_stem(label_file.stem):
            return None
        image = self.matcher.match(declared_path, label_file, split)
        if image is None or label_file.with_stem(image.stem).exists():  # That image has a label file of its own.
            return None
        return image

    def resolve_image_path(self, reference: str, label_file: Path, split: str | None = None) -> Path:
        """Like `find_image`, but return the expected path of a missing image: evaluating a results file needs none."""
        return self.find_image(reference, label_file, split) or self._get_literal_path(reference)

    def resolve_image_paths(self, references: Sequence[str], label_file: Path, split: str | None = None) -> list[Path]:
        """Resolve all references of one document. Of different references to one image, only the closest gets it."""
        split = split or self.infer_split(label_file)
        images = {reference: self.matcher.match(reference, label_file, split) for reference in references}
        references_by_image = defaultdict(list)
        for reference, image in images.items():
            if image:
                references_by_image[image].append(reference)
        for image, competing_references in references_by_image.items():
            if len(competing_references) == 1:
                continue
            paths = [parse_portable_path(reference) for reference in competing_references]
            match_lengths = [count_common_suffix_parts(image.parts, path.parts) for path in paths]
            closest_path = paths[match_lengths.index(max(match_lengths))]
            for reference, path in zip(competing_references, paths, strict=True):
                if path != closest_path:
                    images[reference] = None
        return [images[reference] or self._get_literal_path(reference) for reference in references]

    def _get_literal_path(self, reference: str) -> Path:
        return self.root / reference.replace("\\", "/")

    def infer_split(self, path: Path) -> str:
        """Return the split that the innermost split-named directory of `path` denotes, or `UNSPLIT`."""
        for name in reversed(self._get_relative_parts(path.parent)):
            if name in self._splits_by_directory_name:
                return self._splits_by_directory_name[name]
        return UNSPLIT

    def infer_document_split(self, path: Path) -> str:
        """Return the split of a file that labels many images: from its own name, or else from its directories."""
        return self._splits_by_file_stem.get(path.stem) or self.infer_split(path)

    @cached_property
    def _splits_by_file_stem(self) -> dict[str, str]:
        return find_split_names({path.stem for path in (self.source, *self.files)})

    def is_declared(self, image: Path) -> bool:
        """Return whether a split declaration that was passed to `assign_splits` includes `image`."""
        return image in self._declared_splits

    def get_image_splits(self, image: Path) -> list[str]:
        """Return the splits that `image` is declared in. Its directory decides only for a split that is undeclared."""
        if self.is_declared(image):
            return self._declared_splits[image]
        split = self.infer_split(image)
        if self._declared_split_names and (split == UNSPLIT or split in self._declared_split_names):
            return [UNLISTED]
        return [split]

    def assign_splits(
        self, samples: Iterable[Sample], declarations: Iterable[tuple[str, Path]]
    ) -> dict[str, Sequence[Sample]]:
        """Group samples by split. `declarations` pairs a split name with an image directory or a list file."""
        samples_by_path: dict[Path, Sample] = {}
        for sample in samples:
            other = samples_by_path.setdefault(sample.path, sample)
            if other is not sample:
                raise BoxwrightError(
                    f"{other.label_path} and {sample.label_path} both label {sample.path.name}. Pass one of the "
                    f"label directories as the dataset, and the image directory as {format_parameter('images')}."
                )

        splits: dict[str, dict[Path, Sample]] = defaultdict(dict)
        for name, location in declarations:
            split = normalize_split_name(name)
            for image in self._list_declared_images(location, split, samples_by_path):
                self._declared_split_names.add(split)
                if split not in self._declared_splits[image]:
                    self._declared_splits[image].append(split)
                if image in samples_by_path:
                    splits[split][image] = samples_by_path[image]
        for path, sample in samples_by_path.items():
            for split in self.get_image_splits(path):
                splits[split].setdefault(path, sample)
        return {name: list(members.values()) for name, members in splits.items()}

    def _list_declared_images(self, location: Path, split: str, labeled_images: Iterable[Path]) -> list[Path]:
        if location.is_dir():
            images = dict.fromkeys([*labeled_images, *self.images])
            return [image for image in images if image.is_relative_to(location)]
        matches = (self.find_image(line, location, split) for line in read_lines(location))
        return [image for image in matches if image]
