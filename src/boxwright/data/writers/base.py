"""State and steps that all dataset writers share."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import Dataset, Sample
from boxwright.data.path_names import normalize_stem
from boxwright.data.writers.polygons import trace_polygons
from boxwright.errors import format_parameter
from boxwright.geometry import area, clip
from boxwright.images.discovery import is_image
from boxwright.progress import track_progress

# Characters that Windows or UTF-8 forbid, and first characters that hide a file or comment out a line of a list.
UNSAFE_NAME_CHARACTER = re.compile(r'[\x00-\x1f<>:"|?*\\\ud800-\udfff]|^[. #]| $')
INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f]")


class WriterContext:
    """A dataset that is being written into an empty directory."""

    def __init__(self, dataset: Dataset, directory: Path, include_masks: bool) -> None:
        self.dataset = dataset
        self.directory = directory
        self.include_masks = include_masks
        self.class_names = dataset.names
        split_names = deduplicate_stems([re.sub(r"\W", "_", name) for name in dataset.splits])
        self.splits = dict(zip(split_names, dataset.splits.values(), strict=True))
        self.image_names = assign_image_names(dataset)
        # Information that the format cannot store. Each key is worded to follow its count.
        self.conversion_warnings = Counter[str]()

    def track_samples(self, samples: Sequence[Sample], split: str = "images") -> Iterator[Sample]:
        """Iterate over `samples` with a progress bar."""
        return track_progress(samples, f"Writing {split}", len(samples))

    def create_path(self, *parts: str) -> Path:
        """Return a path in the output directory, after creating its parent."""
        path = self.directory.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def copy_image(self, sample: Sample, *directory_names: str) -> Path:
        """Copy the sample's image, if it exists, into a subdirectory. Return its new path."""
        destination = self.create_path(*directory_names, self.image_names[sample.path])
        if sample.path.is_file() and not destination.exists():
            shutil.copyfile(sample.path, destination)
        return destination

    def clip_boxes(self, sample: Sample) -> Sample:
        """Clip boxes to the image, and remove those that are entirely outside it."""
        clipped_boxes = clip(sample.boxes, sample.size)
        is_changed = (np.abs(clipped_boxes - sample.boxes) > 0.5).any(1)
        self.conversion_warnings["boxes that extended outside their image were clipped"] += int(is_changed.sum())
        return replace(sample, boxes=clipped_boxes).filter_objects(area(clipped_boxes) > 0)

    def extract_polygons(self, sample: Sample) -> list[list[NDArray[np.float64]]]:
        """Return each object's mask as (P, 2) polygons in pixels; none if it has no mask or masks are not included."""
        polygons_by_object = []
        for mask_source in sample.segmentation_list:
            stored_points = getattr(mask_source, "points", None) or ()
            polygons = [np.reshape(points, (-1, 2)).astype(float) for points in stored_points if len(points) >= 6]
            rle = mask_source(sample.size) if mask_source and not stored_points else None
            if not self.include_masks:
                message = f"masks were left out; {format_parameter('masks', True)} writes them as polygons"
                self.conversion_warnings[message] += bool(polygons or rle)
                polygons = []
            elif rle:
                self.conversion_warnings["masks were traced as polygons, without their holes"] += 1
                polygons = trace_polygons(rle)
            polygons_by_object.append(polygons)
        return polygons_by_object

    def report_lost_classes(self) -> None:
        """Count the classes that have no objects, for a format that has no list of classes."""
        used_labels = {label for sample in self.dataset.samples for label in sample.labels.tolist()}
        self.conversion_warnings["classes without objects were omitted"] = len(self.class_names) - len(used_labels)

    def report_lost_ids(self, ordered_names: Sequence[str], first_id: int) -> None:
        """Count the classes whose ids change, for a format that numbers `ordered_names` from `first_id`."""
        new_ids = {name: category_id for category_id, name in enumerate(ordered_names, first_id)}
        changed_count = sum(category.id != new_ids[category.name] for category in self.dataset.classes)
        self.conversion_warnings["classes lose their ids"] = changed_count


def assign_image_names(dataset: Dataset) -> dict[Path, str]:
    """Return a portable file name for each image. Stems are unique, because formats match labels to images by stem."""
    paths = list(dict.fromkeys(sample.path for sample in dataset.samples))
    stems = deduplicate_stems([UNSAFE_NAME_CHARACTER.sub("_", path.stem) for path in paths])
    return {path: stem + (path.suffix if is_image(path) else ".jpg") for path, stem in zip(paths, stems, strict=True)}


def deduplicate_stems(stems: Sequence[str]) -> list[str]:
    """Append `-2`, `-3`, ... to repeated stems, ignoring case."""
    used_keys = set(map(normalize_stem, stems))
    last_numbers: dict[str, int] = {}
    unique_stems = []
    for stem in stems:
        key = normalize_stem(stem)
        if key not in last_numbers:
            last_numbers[key] = 1
            unique_stems.append(stem)
            continue
        number = next(number for number in count(last_numbers[key] + 1) if f"{key}-{number}" not in used_keys)
        last_numbers[key] = number
        used_keys.add(f"{key}-{number}")
        unique_stems.append(f"{stem}-{number}")
    return unique_stems


def create_xml_element(tag: str, content: object = None, /, **attributes: object) -> ElementTree.Element:
    """Create an element. `content` is its text, or a dictionary of its children's tags and contents."""
    element = ElementTree.Element(tag, {name: _format_xml_text(value) for name, value in attributes.items()})
    if isinstance(content, dict):
        element.extend([create_xml_element(child_tag, child_content) for child_tag, child_content in content.items()])
    elif content is not None:
        element.text = _format_xml_text(content)
    return element


def _format_xml_text(value: object) -> str:
    return INVALID_XML_CHARACTER.sub("_", str(value))


def write_xml(root: ElementTree.Element, path: Path) -> None:
    """Write an indented UTF-8 document."""
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(path, "utf-8")
