"""Running a model on a pool of images, to pseudo-label them and to choose which to label next."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.artifacts.tensor_names import CANDIDATE_SCORES
from boxwright.concurrency import capture_errors, filter_errors, map_with_prefetch
from boxwright.data.dataset import Sample
from boxwright.data.duplicates import compute_content_hash
from boxwright.data.loading import read_dataset
from boxwright.errors import BoxwrightError
from boxwright.inference.backends.base import Tensors
from boxwright.inference.backends.session_pool import get_request_thread_count
from boxwright.inference.detector import Detector
from boxwright.inference.postprocessing import PostprocessConfig
from boxwright.inference.preprocessing import PreprocessedImage
from boxwright.labeling import ranking
from boxwright.labeling.embeddings import ImageEmbedding, compute_embedding
from boxwright.labeling.pseudo_labels import create_pseudo_labeled_sample
from boxwright.progress import track_progress
from boxwright.subsampling import subsample_evenly

log = logging.getLogger(__name__)

MAX_LABELED_COUNT = 2000  # Distances are measured to a sample of a larger labeled set.
DEFAULT_GREEDY_COUNT = 500

type ErrorHandler = Callable[[BoxwrightError], None]


class ReviewCandidate(NamedTuple):
    """A pseudo-labeled image and the model's uncertainty about it, from 0 to 1."""

    sample: Sample
    uncertainty: float
    embedding: ImageEmbedding


def hash_images(paths: Iterable[Path]) -> dict[Path, str]:
    """Return the content hash of each file that can be read."""
    hashes = {}
    for path in paths:
        with suppress(OSError):  # Decoding reports the error, if the image is needed.
            hashes[path] = compute_content_hash(path)
    return hashes


def read_existing_labels(sources: Iterable[Path]) -> list[Sample]:
    """Return the labeled samples in those of `sources` that are dataset directories."""
    samples = []
    for directory in filter(Path.is_dir, sources):
        with suppress(BoxwrightError):  # Most image directories contain no labels.
            samples += read_dataset(directory, lenient=True).samples
    return samples


def exclude_labeled_images(paths: Sequence[Path], labeled_paths: Collection[Path]) -> list[Path]:
    """Return the `paths` that are not in `labeled_paths`. At least one must remain."""
    unlabeled_paths = [path for path in paths if path not in labeled_paths]
    if not unlabeled_paths:
        raise BoxwrightError(f"All {len(paths)} images have labels already, so nothing was written.")
    if len(unlabeled_paths) < len(paths):
        log.info("Skipping %d images that have labels.", len(paths) - len(unlabeled_paths))
    return unlabeled_paths


def create_candidates(
    detector: Detector, paths: Sequence[Path], score: float | None, on_error: ErrorHandler | None
) -> list[ReviewCandidate]:
    """Pseudo-label each readable image with the detections that reach `score`, or else the model's thresholds."""
    create_candidate = partial(_create_candidate, detector, detector.resolve_score_thresholds(score))
    return list(_map_images(detector, create_candidate, paths, "Labeling", on_error))


def embed_labeled_images(detector: Detector, paths: Sequence[Path]) -> list[ImageEmbedding]:
    """Return the embeddings of up to `MAX_LABELED_COUNT` images. An unreadable one is skipped with a warning."""

    def embed_image(path: Path) -> ImageEmbedding:
        _, _, embedding = _run_model(detector, path)
        return embedding

    selected_paths = subsample_evenly(paths, MAX_LABELED_COUNT)
    log_warning = partial(log.warning, "Skipped a labeled image: %s")
    return list(_map_images(detector, embed_image, selected_paths, "Reading labeled images", log_warning))


def rank_candidates(
    candidates: Sequence[ReviewCandidate], labeled_embeddings: Sequence[ImageEmbedding], limit: int | None
) -> list[ReviewCandidate]:
    """Return the first `limit` candidates in the order of `ranking.rank_images`, with imputed uncertainties."""
    is_empty = np.array([len(candidate.sample.boxes) == 0 for candidate in candidates])
    uncertainties = np.array([candidate.uncertainty for candidate in candidates])
    uncertainties = ranking.impute_empty_uncertainties(uncertainties, is_empty)
    embeddings = [candidate.embedding for candidate in candidates]
    indices = ranking.rank_images(
        embeddings, uncertainties, is_empty, labeled_embeddings, limit or DEFAULT_GREEDY_COUNT
    )
    return [candidates[index]._replace(uncertainty=float(uncertainties[index])) for index in indices[:limit]]


def _map_images[Result](
    detector: Detector,
    function: Callable[[Path], Result],
    paths: Sequence[Path],
    title: str,
    on_error: ErrorHandler | None,
) -> Iterator[Result]:
    # Images that need tiles are too large to hold several at once, and their tiles already run concurrently.
    worker_count = 1 if detector.card.views.tile else get_request_thread_count()
    results = map_with_prefetch(capture_errors(function), paths, worker_count)
    return filter_errors(track_progress(results, title, len(paths)), on_error)


def _run_model(detector: Detector, path: Path) -> tuple[PreprocessedImage, Tensors, ImageEmbedding]:
    """Run the graphs on the whole image. The first graph is the backbone, if the model has a separate one."""
    image = detector.preprocess(path)
    tensors = detector.run_graphs(image.view)
    activations = [tensors[name] for name in detector.card.graphs[0].outputs if name in tensors]
    return image, tensors, compute_embedding(tensors[CANDIDATE_SCORES], activations, image.view.pixels)


def _create_candidate(detector: Detector, score_thresholds: NDArray[np.float32], path: Path) -> ReviewCandidate:
    image, tensors, embedding = _run_model(detector, path)
    min_score = ranking.MIN_SCORE_FRACTION * float(score_thresholds.min())
    if detector.card.views.tile:
        detections = detector(path, score=min_score)
    else:
        config = PostprocessConfig.from_arguments(detector.card, score=min_score, merge=detector.merge)
        detections = replace(detector.postprocess(image, tensors, config), imaging=detector.card.imaging)
    confident_detections = detections[detections.scores >= score_thresholds[detections.labels]]
    sample = create_pseudo_labeled_sample(confident_detections, path, include_masks=True)
    return ReviewCandidate(sample, ranking.compute_uncertainty(detections, score_thresholds), embedding)
