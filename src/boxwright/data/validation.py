"""Finding the problems of a dataset."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from boxwright.concurrency import capture_errors, map_with_prefetch
from boxwright.data.dataset import Dataset, Problem, ProblemType, Sample
from boxwright.data.duplicates import compute_content_hash
from boxwright.data.grouping import find_groups
from boxwright.data.image_metadata import find_ambiguous_frames, resolve_image_size
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list
from boxwright.geometry import sides
from boxwright.progress import track_progress

MISSING_IMAGE = ProblemType("missing-image", "missing images")
UNREADABLE_IMAGE = ProblemType("unreadable-image", "unreadable images")
BOX_OUTSIDE_IMAGE = ProblemType("box-outside-image", "boxes that extend outside their image")
SUBPIXEL_BOX = ProblemType("subpixel-box", "boxes narrower than one pixel")
DUPLICATE_BOX = ProblemType("duplicate-box", "duplicate boxes")
SIMILAR_CLASS_NAMES = ProblemType("similar-class-names", "sets of class names that differ only by case or spaces")
CLASS_ABSENT_FROM_SPLIT = ProblemType("class-absent-from-split", "splits that lack a class")
SPLIT_LEAKAGE = ProblemType("split-leakage", "images that are also in train")

BORDER_TOLERANCE_PIXELS = 2.0  # Labeling tools round boxes past the image border by up to this much.
TEST_DECODE_SIZE = 64


def find_label_problems(samples: Sequence[Sample], class_names: Sequence[str]) -> Iterator[Problem]:
    """Yield the box problems of samples whose sizes are resolved. No image is decoded."""
    for sample in samples:
        yield from _find_box_problems(sample, class_names)


def _find_box_problems(sample: Sample, class_names: Sequence[str]) -> Iterator[Problem]:
    def create_problem(problem_type: ProblemType, index: int, predicate: str) -> Problem:
        box = ", ".join(f"{value:.6g}" for value in sample.boxes[index].tolist())
        message = f"The {class_names[sample.labels[index]]} of {sample.path.name} at [{box}] {predicate}."
        line_number = 0 if sample.line_numbers is None else int(sample.line_numbers[index])
        return Problem(problem_type, sample.label_path or sample.path, message, line_number or None)

    boxes = sample.boxes
    width, height = sample.size
    if width > 0:
        starts_outside = boxes[:, :2] < -BORDER_TOLERANCE_PIXELS
        ends_outside = boxes[:, 2:] > np.add(sample.size, BORDER_TOLERANCE_PIXELS)
        for index in np.flatnonzero((starts_outside | ends_outside).any(1)).tolist():
            yield create_problem(BOX_OUTSIDE_IMAGE, index, f"extends outside its {width}×{height} image")
    for index in np.flatnonzero(sides(boxes).min(1) < 1).tolist():
        yield create_problem(SUBPIXEL_BOX, index, "is narrower than one pixel")
    first_indices: dict[tuple[float, ...], int] = {}
    for index, box in enumerate(boxes.round().tolist()):
        first_index = first_indices.setdefault(tuple(box), index)
        # One crowd region may be listed for several classes.
        if first_index != index and not sample.crowd[index]:
            first_name = class_names[sample.labels[first_index]]
            yield create_problem(DUPLICATE_BOX, index, f"is a duplicate of an earlier {first_name}")


def find_class_problems(
    source: Path, class_names: Sequence[str], splits: Mapping[str, Sequence[Sample]]
) -> Iterator[Problem]:
    """Yield nearly identical class names, and classes that have objects in only some of `splits`."""
    spellings = defaultdict(list)
    for name in class_names:
        spellings[re.sub(r"[\s_]+", "", name).casefold()].append(repr(name))
    for similar_names in spellings.values():
        if len(similar_names) > 1:
            message = (
                f"The classes {' and '.join(similar_names)} differ only by case or spaces. "
                f"Merge them with {format_parameter('rename')}."
            )
            yield Problem(SIMILAR_CLASS_NAMES, source, message)

    counts_by_split = {split: count_objects_per_class(samples, len(class_names)) for split, samples in splits.items()}
    has_objects = np.sum(list(counts_by_split.values()), 0) > 0
    for split, counts in counts_by_split.items():
        absent_names = [class_names[label] for label in np.flatnonzero(has_objects & (counts == 0)).tolist()]
        if absent_names:
            message = f"The split '{split}' has no {format_truncated_list(absent_names, 20)}."
            yield Problem(CLASS_ABSENT_FROM_SPLIT, source, message)


def count_objects_per_class(samples: Sequence[Sample], class_count: int) -> NDArray[np.intp]:
    """Return the (class_count,) numbers of objects in `samples`."""
    labels = np.concatenate([np.zeros(0, int), *(sample.labels for sample in samples)])
    return np.bincount(labels, minlength=class_count)


def validate_dataset(dataset: Dataset) -> tuple[list[Problem], list[Sample]]:
    """Decode every image. Return all problems, and the readable samples with their sizes resolved."""
    problems = list(dataset.problems)
    readable_samples = []
    samples = dataset.samples
    class_names = dataset.names
    results = map_with_prefetch(capture_errors(_validate_image), samples)
    for sample, result in zip(samples, track_progress(results, "Decoding images", len(samples)), strict=True):
        if isinstance(result, BoxwrightError):
            problem_type = UNREADABLE_IMAGE if sample.path.is_file() else MISSING_IMAGE
            problems.append(Problem(problem_type, sample.path, str(result), severity="error"))
            problems += _find_box_problems(sample, class_names)
        else:
            resolved_sample, size_problems = result
            readable_samples.append(resolved_sample)
            problems += size_problems
            problems += _find_box_problems(resolved_sample, class_names)
    problems += find_ambiguous_frames(readable_samples, problems)
    problems += find_class_problems(dataset.source, class_names, dataset.splits)
    problems += _find_split_leakage(dataset, readable_samples)
    return problems, readable_samples


def _validate_image(sample: Sample) -> tuple[Sample, list[Problem]]:
    if not sample.path.is_file():
        raise BoxwrightError(
            f"{sample.path} is missing. If the images are in another directory, pass it as "
            f"{format_parameter('images')}."
        )
    sample.decode_image(TEST_DECODE_SIZE)
    return resolve_image_size(sample)


def _find_split_leakage(dataset: Dataset, readable_samples: Sequence[Sample]) -> Iterator[Problem]:
    """Yield the images of `val` and `test` that are in the same group as an image of `train`."""
    if "train" not in dataset.splits or len(dataset.splits) == 1 or not readable_samples:
        return
    paths = [sample.path for sample in readable_samples]
    content_hashes = list(map_with_prefetch(compute_content_hash, paths))
    groups = dict(zip(paths, find_groups(paths, content_hashes, None, readable_samples[0].imaging), strict=True))
    training_paths = {groups[sample.path]: sample.path for sample in dataset.splits["train"] if sample.path in groups}
    for split in ("val", "test"):
        for sample in dataset.splits.get(split, ()):
            if sample.path in groups and groups[sample.path] in training_paths:
                duplicate_name = training_paths[groups[sample.path]].name
                message = f"{sample.path.name} of '{split}' duplicates {duplicate_name} of 'train', exactly or nearly."
                yield Problem(SPLIT_LEAKAGE, sample.path, message)
