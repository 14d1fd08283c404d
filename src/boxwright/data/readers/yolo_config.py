"""The configuration of a YOLO dataset: Ultralytics' YAML file or Darknet's `.data` file."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from boxwright.data.dataset import SPLIT_NAMES, UNSPLIT, normalize_split_name
from boxwright.data.file_index import FileIndex
from boxwright.data.parsing import MAX_CONFIG_FILE_BYTES, read_lines, read_text
from boxwright.data.path_names import extract_content_words, find_split_names, parse_portable_path
from boxwright.errors import BoxwrightError, format_truncated_list

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")


@dataclass(frozen=True)
class YoloConfig:
    """What a configuration file, or a plain list of class names, declares."""

    path: Path
    class_names: tuple[str, ...] = ()
    keypoint_value_count: int | None = None  # The product of `kpt_shape`; 0 if the task has no keypoints.
    # Each split's image directories and list files.
    split_locations: dict[str, list[Path]] = field(default_factory=dict)
    missing_locations: tuple[tuple[str, str], ...] = ()  # (split, path as written)
    directories: tuple[Path, ...] = ()  # Those that contain the dataset's images and labels.


def read_configs(index: FileIndex) -> list[YoloConfig]:
    """Return the configuration of each directory that has one, the outermost first. A given file precedes all."""
    paths_by_directory = defaultdict(list)
    for path in sorted(index.files, key=lambda path: (path != index.source, len(path.parts))):
        if path.suffix.lower() in CONFIG_SUFFIXES:
            paths_by_directory[path.parent].append(path)

    configs = []
    for paths in paths_by_directory.values():
        # The first tier that declares a dataset is used.
        tiers = (
            [path for path in paths if path == index.source],
            [path for path in paths if path.name.lower() == "data.yaml"],
            [path for path in paths if path.suffix.lower() != ".data"],
            [path for path in paths if path.suffix.lower() == ".data"],
        )
        for tier in tiers:
            candidates = [config for path in tier if (config := _read_config(index, path))]
            if candidates:
                _require_agreement(candidates)
                configs.append(candidates[0])
                break
    return configs


def select_top_level_configs(index: FileIndex, configs: list[YoloConfig]) -> list[YoloConfig]:
    """Return the given configuration file, or else those that are not below another one's directory."""
    if configs and configs[0].path == index.source:
        return configs[:1]
    directories = {config.path.parent for config in configs}
    return [config for config in configs if directories.isdisjoint(config.path.parents[1:])]


def _require_agreement(configs: list[YoloConfig]) -> None:
    first = configs[0]
    for other in configs[1:]:
        if (other.class_names, other.split_locations) != (first.class_names, first.split_locations):
            raise BoxwrightError(
                f"{first.path} and {other.path} declare different classes or splits. Pass one of them as the dataset."
            )


def _read_config(index: FileIndex, path: Path) -> YoloConfig | None:
    """Return None for a file that does not describe a dataset."""
    entries = _parse_entries(path)
    references = {key: _get_strings(entries[key]) for key in SPLIT_NAMES if key in entries}
    has_splits = bool(references.get("train")) and not entries.keys().isdisjoint(("nc", "path", "val"))
    if not entries.get("names") and not has_splits:
        return None

    is_source = path == index.source
    all_references = [reference for split_references in references.values() for reference in split_references]
    base_directory = _resolve_base_directory(path, entries.get("path"), all_references, is_source)
    split_locations = defaultdict(list)
    missing_locations = []
    directories = []
    for split, split_references in references.items():
        for reference in split_references:
            if location := _resolve_reference(base_directory, reference, is_source):
                split_locations[normalize_split_name(split)].append(_rebase_path(location, index.root))
                directories += _list_dataset_directories(location, base_directory)
            else:
                missing_locations.append((split, reference))
    return YoloConfig(
        path=path,
        class_names=_parse_class_names(path, entries.get("names", "")),
        keypoint_value_count=_parse_keypoint_value_count(path, entries),
        split_locations=_merge_identical_splits(split_locations),
        missing_locations=tuple(missing_locations),
        directories=tuple(dict.fromkeys(_rebase_path(directory, index.root) for directory in directories)),
    )


def _parse_entries(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_CONFIG_FILE_BYTES)
    if path.suffix.lower() == ".data":
        return {key.lower(): value.strip() for key, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=(.+)$", text)}
    try:
        # BaseLoader builds only strings, so a class called `no` or `007` keeps its name.
        document = yaml.load(text, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise BoxwrightError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    return {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}


def _get_strings(entry: object) -> list[str]:
    """Return the non-null strings of a scalar or list entry."""
    values = entry if isinstance(entry, list) else [entry]
    return [value.strip() for value in values if isinstance(value, str) and value.strip() not in ("", "null", "~")]


def _parse_class_names(path: Path, names: Any) -> tuple[str, ...]:
    if isinstance(names, str):
        names_file = _resolve_reference(path.parent, names, follows_absolute_path=False)
        return tuple(read_lines(names_file, MAX_CONFIG_FILE_BYTES)) if names_file and names_file.is_file() else ()
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not all(isinstance(name, str) for name in names):
        raise BoxwrightError(f"{path}: 'names' must be a list, or map consecutive indices from 0 to names.")
    return tuple(name.strip() or str(index) for index, name in enumerate(names))


def _parse_keypoint_value_count(path: Path, entries: dict[str, Any]) -> int | None:
    shape = _get_strings(entries.get("kpt_shape"))
    if not shape:
        return 0 if entries.get("task") in ("segment", "obb") else None
    if len(shape) != 2 or not shape[0].isdecimal() or shape[1] not in ("2", "3"):
        raise BoxwrightError(
            f"{path}: 'kpt_shape' must be [keypoint count, 2 or 3], not [{format_truncated_list(shape)}]."
        )
    return int(shape[0]) * int(shape[1])


def _resolve_base_directory(config_path: Path, entry: object, references: list[str], is_source: bool) -> Path:
    """Return the directory that `path:` denotes: the first interpretation in which a split's location exists."""
    config_directory = config_path.parent
    candidates = []
    for text in _get_strings(entry)[:1]:
        declared = config_directory / parse_portable_path(text)
        local_copies = [
            *_generate_suffix_paths(config_directory, text),
            *_generate_suffix_paths(config_directory / "datasets", text),  # Ultralytics' default location.
            config_directory,
        ]
        # In a dataset directory that was copied, an absolute path still points at the original.
        is_preferred = is_source or not parse_portable_path(text).is_absolute()
        candidates = [declared, *local_copies] if is_preferred else [*local_copies, declared]
    for candidate in candidates:
        if any(_resolve_reference(candidate, reference, follows_absolute_path=False) for reference in references):
            return candidate
    return config_directory


def _resolve_reference(base_directory: Path, reference: str, follows_absolute_path: bool) -> Path | None:
    """Return the file or directory that `reference` denotes, or None.

    A path from another machine is replaced by its longest suffix that exists in `base_directory`.
    """
    path = parse_portable_path(reference)
    candidates = []
    if path.parts[:1] == ("..",) and len(path.parts) > 1:  # Roboflow writes `../train/images` for `train/images`.
        candidates.append(base_directory.joinpath(*path.parts[1:]))
    if follows_absolute_path or not path.is_absolute():
        candidates.append(base_directory / path)
    for candidate in _generate_suffix_paths(base_directory, reference):
        # The suffix `images` of `/elsewhere/val/images` may be a directory that contains every split.
        if not _has_split_subdirectories(candidate):
            candidates.append(candidate)
    return next(filter(Path.exists, candidates), None)


def _has_split_subdirectories(path: Path) -> bool:
    return path.is_dir() and bool(find_split_names(entry.name for entry in path.iterdir() if entry.is_dir()))


def _generate_suffix_paths(directory: Path, reference: str) -> Iterator[Path]:
    parts = [part for part in parse_portable_path(reference).parts if part not in ("/", "..") and ":" not in part]
    for start in range(len(parts)):
        yield directory.joinpath(*parts[start:])


def _normalize_path(path: Path) -> Path:
    """Return `path` absolute and without `..`. Symbolic links are kept, since datasets are often built from them."""
    return Path(os.path.normpath(path.absolute()))


def _rebase_path(path: Path, root: Path) -> Path:
    """Spell `path` as the file index does: below `root` if it is there, and otherwise absolute."""
    absolute_path = _normalize_path(path)
    absolute_root = _normalize_path(root)
    if absolute_path.is_relative_to(absolute_root):
        return root / absolute_path.relative_to(absolute_root)
    return absolute_path


def _list_dataset_directories(location: Path, base_directory: Path) -> list[Path]:
    """Return the directories that hold the images and labels of a split at `location`."""
    base_directory = _normalize_path(base_directory)
    location = _normalize_path(location)
    if location.is_file():
        return [base_directory]
    if location.is_relative_to(base_directory):
        # `fruit/images/train` and `fruit/train/images` are both in the dataset `fruit`.
        directory = base_directory
        for name in location.relative_to(base_directory).parts[:-1]:
            if find_split_names([name]) or not extract_content_words(name):
                break
            directory /= name
        return [directory]
    label_directory = Path(*("labels" if name == "images" else name for name in location.parts))
    return [directory for directory in (location, label_directory) if directory.is_dir()]


def _merge_identical_splits(split_locations: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """Keep one of the splits that have the same locations, as the required `train` and `val` of undivided data do."""
    splits_by_locations = defaultdict(list)
    for split, locations in split_locations.items():
        splits_by_locations[tuple(locations)].append(split)
    result = {}
    for shared_locations, splits in splits_by_locations.items():
        directory_split = normalize_split_name(shared_locations[0].name)
        is_named_by_directory = len(splits) > 1 and splits[0] == "train" and directory_split in (*splits, UNSPLIT)
        result[directory_split if is_named_by_directory else splits[0]] = list(shared_locations)
    return result


def list_split_declarations(
    index: FileIndex, configs: list[YoloConfig], label_files: Collection[Path]
) -> list[tuple[str, Path]]:
    """Return (split, location) pairs: from `configs`, and for other splits from list files such as `val.txt`."""
    declarations = [
        (split, location)
        for config in configs
        for split, locations in config.split_locations.items()
        for location in locations
    ]
    declared_splits = {split for split, _ in declarations}
    declared_locations = {location for _, location in declarations}
    for path in index.files:
        split = SPLIT_NAMES.get(path.stem.lower().removeprefix("autosplit_"))
        if split is None or split in declared_splits or path.suffix.lower() != ".txt":
            continue
        if index.is_in_scope(path) and path not in label_files and path not in declared_locations:
            declarations.append((split, path))
    return declarations
