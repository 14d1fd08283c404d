"""Choosing the class list that applies to a directory of YOLO label files."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from boxwright.data.dataset import normalize_class_name
from boxwright.data.file_index import FileIndex
from boxwright.data.parsing import MAX_CONFIG_FILE_BYTES, read_lines
from boxwright.data.readers.yolo_config import YoloConfig, select_top_level_configs
from boxwright.errors import BoxwrightError

CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "_darknet.labels")


def is_class_list(path: Path) -> bool:
    """Return whether `path` is named like a file with one class name per line."""
    return path.suffix.lower() == ".names" or path.name.lower() in CLASS_LIST_NAMES


class ClassListResolver:
    """The configuration files and class lists of a dataset, by directory."""

    def __init__(self, index: FileIndex, configs: list[YoloConfig]) -> None:
        self._root = index.root
        self._top_level_configs = select_top_level_configs(index, configs)
        self._configs = configs
        class_lists = [
            YoloConfig(path, tuple(read_lines(path, MAX_CONFIG_FILE_BYTES)))
            for path in index.files
            if is_class_list(path)
        ]
        self._sources = [source for source in (*configs, *class_lists) if source.class_names]
        self._sources_by_directory = defaultdict(list)
        for source in self._sources:
            self._sources_by_directory[source.path.parent].append(source)

    def resolve(self, label_directory: Path) -> YoloConfig:
        """Return the configuration of the label files in `label_directory`. Its class names may be empty."""
        nearest_sources = self._find_nearest_sources(label_directory)
        config = self._find_config(label_directory, nearest_sources)
        if config.class_names:
            for source in nearest_sources:
                if source.path.is_relative_to(config.path.parent):
                    _require_same_indices(config, source)
        else:
            sources = nearest_sources or self._sources
            for source in sources[1:]:
                _require_same_names(sources[0], source, label_directory)
            if sources:
                longest_source = max(sources, key=lambda source: len(source.class_names))
                config = replace(longest_source, keypoint_value_count=config.keypoint_value_count)
        if len(set(map(normalize_class_name, config.class_names))) < len(config.class_names):
            raise BoxwrightError(f"{config.path} gives two classes the same name. Rename one.")
        return config

    def _find_nearest_sources(self, label_directory: Path) -> list[YoloConfig]:
        for directory in (label_directory, *label_directory.parents):
            if directory in self._sources_by_directory:
                return self._sources_by_directory[directory]
        return []

    def _find_config(self, label_directory: Path, nearest_sources: list[YoloConfig]) -> YoloConfig:
        nearest_config = nearest_sources[0] if nearest_sources and nearest_sources[0] in self._configs else None
        for config in self._top_level_configs:
            if not any(map(label_directory.is_relative_to, config.directories or [config.path.parent])):
                continue
            if nearest_config and nearest_config not in self._top_level_configs:
                # A nested dataset keeps its own classes, unless the outer configuration lists its images.
                locations = [location for locations in config.split_locations.values() for location in locations]
                if not any(location.is_relative_to(nearest_config.path.parent) for location in locations):
                    return nearest_config
            return config
        return nearest_config or YoloConfig(self._root)


def _require_same_indices(config: YoloConfig, class_list: YoloConfig) -> None:
    """Raise if a class has different indices. A configuration may rename listed classes, but not reorder them."""
    indices = {name.casefold(): index for index, name in reversed(list(enumerate(config.class_names)))}
    for index, name in enumerate(class_list.class_names):
        is_same_class = config.class_names[index : index + 1] == (name,)
        if not is_same_class and indices.get(name.casefold(), index) != index:
            raise BoxwrightError(
                f"'{name}' is class {indices[name.casefold()]} in {config.path}, but class {index} in "
                f"{class_list.path}. Correct or delete the one that the label files do not follow."
            )


def _require_same_names(first: YoloConfig, second: YoloConfig, label_directory: Path) -> None:
    if any(name != other_name for name, other_name in zip(first.class_names, second.class_names, strict=False)):
        raise BoxwrightError(
            f"{first.path} and {second.path} list different classes, and either could apply to {label_directory}. "
            "Keep only the right list in that directory."
        )
