"""`boxwright.label`"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from boxwright.data.dataset import UNSPLIT, Dataset
from boxwright.data.loading import DatasetSources, read_dataset
from boxwright.data.review_status import create_review_marker, write_review_marker
from boxwright.data.writers import WRITERS, write_dataset
from boxwright.data.writers.base import assign_image_names
from boxwright.errors import BoxwrightError
from boxwright.filesystem import (
    StrPath,
    create_directory_atomically,
    require_empty_directory,
    require_outside_inputs,
    to_path_list,
)
from boxwright.images.discovery import find_images
from boxwright.inference.detector import Detector
from boxwright.inference.loading import resolve_detector
from boxwright.inference.outputs.csv_files import write_csv
from boxwright.labeling import active_learning
from boxwright.validation import require_between, require_choice

REVIEW_ORDER_FILE_NAME = "review-order.csv"


def label(
    images: StrPath | Iterable[StrPath],
    model: StrPath | Detector | None,
    to: str,
    out: StrPath,
    *,
    limit: int | None = None,
    labelled: DatasetSources | None = None,
    score: float | None = None,
    on_error: Callable[[BoxwrightError], None] | None = None,
) -> list[dict[str, Any]]:
    """Write a model's detections and the images as a dataset to correct. Return a row per image, in review order.

    Uncertain images that differ from the labeled ones and from each other come first. `limit` selects that many among
    those without labels. The images of the dataset `labelled` are skipped, and distances are measured from them.
    """
    format_name = to.lower()
    output_directory = Path(out)
    require_choice("to", format_name, WRITERS)
    require_between("limit", limit, 1, 10**9)
    sources = to_path_list(images)
    detector = resolve_detector(model)
    require_outside_inputs(output_directory, sources)
    require_empty_directory(output_directory)

    labeled_paths, unlabeled_paths = _partition_images(sources, detector, labelled, skip_all_labeled=bool(limit))
    candidates = active_learning.create_candidates(detector, unlabeled_paths, score, on_error)
    if not candidates:
        raise BoxwrightError(f"None of the {len(unlabeled_paths)} images could be read, so nothing was written.")
    labeled_embeddings = active_learning.embed_labeled_images(detector, labeled_paths)
    candidates = active_learning.rank_candidates(candidates, labeled_embeddings, limit)

    samples = [candidate.sample for candidate in candidates]
    dataset = Dataset(output_directory, "predictions", detector.card.classes, {UNSPLIT: samples})
    image_names = assign_image_names(dataset)
    rows = [
        {
            "image": image_names[candidate.sample.path],
            "uncertainty": round(candidate.uncertainty, 3),
            "boxes": len(candidate.sample.boxes),
            "source": str(candidate.sample.path),
        }
        for candidate in candidates
    ]
    with create_directory_atomically(output_directory) as staging_directory:
        write_dataset(dataset, format_name, staging_directory, masks=True)
        written_dataset = read_dataset(staging_directory, format=format_name, lenient=True)
        marker = create_review_marker(written_dataset, image_names.values(), Path(detector.name).name)
        write_review_marker(staging_directory, marker)
        write_csv(staging_directory / REVIEW_ORDER_FILE_NAME, [list(rows[0]), *(list(row.values()) for row in rows)])
    return rows


def _partition_images(
    sources: list[Path], detector: Detector, labelled: DatasetSources | None, *, skip_all_labeled: bool
) -> tuple[list[Path], list[Path]]:
    """Return the labeled images that can be found, each once, and the images of `sources` to pseudo-label.

    The images of `labelled` are always skipped. Those with labels in `sources`, or that the model was trained or
    validated on, are skipped only with `skip_all_labeled`.
    """
    paths = find_images(sources)
    hashes = active_learning.hash_images(paths)
    declared_samples = read_dataset(labelled, lenient=True).samples if labelled else []
    declared_hashes = active_learning.hash_images(sample.path for sample in declared_samples)
    provenance = detector.card.exposure
    labeled_hashes = {*declared_hashes.values(), *provenance.trained_on, *provenance.held_out}
    skipped_hashes = set(declared_hashes.values())
    if skip_all_labeled:
        existing_samples = active_learning.read_existing_labels(sources)
        labeled_hashes.update(active_learning.hash_images(sample.path for sample in existing_samples).values())
        skipped_hashes = labeled_hashes

    skipped_paths = {path for path, content_hash in hashes.items() if content_hash in skipped_hashes}
    paths_by_hash = {content_hash: path for path, content_hash in (hashes | declared_hashes).items()}
    labeled_paths = [path for content_hash, path in paths_by_hash.items() if content_hash in labeled_hashes]
    return labeled_paths, active_learning.exclude_labeled_images(paths, skipped_paths)
