"""Distinguishing a model's unreviewed pseudo-labels from labels that someone has corrected or accepted."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from boxwright.data.dataset import Dataset, ObjectClass, Problem, ProblemType, Sample
from boxwright.data.parsing import decode_json, read_bytes
from boxwright.filesystem import escape_surrogates, write_atomically

log = logging.getLogger(__name__)

MARKER_FILE_NAME = "unreviewed.json"
UNREVIEWED_LABELS = ProblemType(
    "unreviewed-labels",
    "images with a model's unreviewed labels (correct them, or accept them with 'boxwright review')",
)


class ReviewMarker(msgspec.Struct, omit_defaults=True):
    """The contents of `unreviewed.json`."""

    model: str
    digests: dict[str, str]  # A digest of each image's annotations, by image file name, in review order.
    accepted: list[str] = []  # The names of images that count as reviewed although their annotations are unchanged.


def _compute_annotation_digest(sample: Sample, classes: Sequence[ObjectClass]) -> str:
    class_names = [classes[label].name for label in sample.labels]
    annotations = sorted(zip(class_names, sample.boxes.round().astype(int).tolist(), strict=True))
    return hashlib.sha256(msgspec.json.encode(annotations)).hexdigest()[:12]


def create_review_marker(dataset: Dataset, image_names: Iterable[str], model_name: str) -> ReviewMarker:
    """Record that a model wrote the labels of `image_names`. `dataset` is the written directory as it reads back."""
    digests = {sample.path.name: _compute_annotation_digest(sample, dataset.classes) for sample in dataset.samples}
    return ReviewMarker(escape_surrogates(model_name), {name: digests[name] for name in image_names if name in digests})


def read_review_marker(path: Path) -> ReviewMarker:
    return decode_json(read_bytes(path), ReviewMarker, path, "JSON from 'boxwright label'")


def write_review_marker(directory: Path, marker: ReviewMarker) -> None:
    write_atomically(directory / MARKER_FILE_NAME, msgspec.json.encode(marker))


def find_unreviewed_labels(
    files: Iterable[Path], samples: Iterable[Sample], classes: Sequence[ObjectClass]
) -> Iterator[Problem]:
    """Yield a problem for each image whose annotations still match a marker among `files`, and are not accepted."""
    marker_paths = [file for file in files if file.name == MARKER_FILE_NAME]
    if not marker_paths:
        return
    samples_by_name = defaultdict(list)
    for sample in {sample.path: sample for sample in samples}.values():
        samples_by_name[sample.path.name].append(sample)
    for marker_path in marker_paths:
        marker = read_review_marker(marker_path)
        accepted_names = set(marker.accepted)
        for name, digest in marker.digests.items():
            if name in accepted_names:
                continue
            # Another batch of the same dataset may have an image of this name.
            local_samples = [
                sample for sample in samples_by_name[name] if sample.path.is_relative_to(marker_path.parent)
            ]
            for sample in local_samples or samples_by_name[name]:
                if _compute_annotation_digest(sample, classes) == digest:
                    message = f"Its labels are unreviewed predictions of {marker.model}."
                    yield Problem(UNREVIEWED_LABELS, sample.path, message)


def list_unreviewed_images(dataset: Dataset) -> list[Path]:
    """Return the images that have unreviewed labels, in review order."""
    return list(
        dict.fromkeys(problem.file for problem in dataset.problems if problem.problem_type == UNREVIEWED_LABELS)
    )


def count_unreviewed_samples(dataset: Dataset, samples: Iterable[Sample]) -> int:
    """Return how many of `samples` have unreviewed labels."""
    unreviewed_paths = set(list_unreviewed_images(dataset))
    return sum(sample.path in unreviewed_paths for sample in samples) if unreviewed_paths else 0


def exclude_unreviewed_samples(dataset: Dataset) -> Dataset:
    """Return the dataset without the images that have unreviewed labels, and without splits that become empty."""
    unreviewed_paths = set(list_unreviewed_images(dataset))
    if not unreviewed_paths:
        return dataset
    log.info("Skipping %d images of %s that have unreviewed labels.", len(unreviewed_paths), dataset.source)
    splits: dict[str, Sequence[Sample]] = {}
    for name, samples in dataset.splits.items():
        reviewed_samples = [sample for sample in samples if sample.path not in unreviewed_paths]
        if reviewed_samples:
            splits[name] = reviewed_samples
    problems = tuple(problem for problem in dataset.problems if problem.problem_type != UNREVIEWED_LABELS)
    return replace(dataset, splits=splits, problems=problems)
