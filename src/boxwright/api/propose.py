"""`boxwright.propose`, `boxwright.selective_search` and `boxwright.evaluate_proposals`"""

from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxwright.artifacts.card import DataProvenance
from boxwright.concurrency import capture_errors, filter_errors, get_cpu_count, map_with_prefetch
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.data.loading import DatasetSources, read_dataset
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.evaluation.runner import select_evaluation_split
from boxwright.filesystem import StrPath, to_path_list
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS, DecodeOptions
from boxwright.images.decoding import decode_image
from boxwright.images.discovery import find_images
from boxwright.images.drawing import draw_boxes
from boxwright.images.sources import ImageSource
from boxwright.inference.detector import Detector
from boxwright.inference.loading import resolve_detector
from boxwright.inference.outputs.image_files import write_image
from boxwright.inference.outputs.layout import PROPOSALS_FILE, get_drawing_name
from boxwright.inference.outputs.result_directory import ResultDirectory
from boxwright.inference.outputs.result_store import Source
from boxwright.metrics.proposal_recall import compute_proposal_metrics
from boxwright.output_directory import OutputDirectory
from boxwright.progress import track_progress
from boxwright.proposals.modes import MAX_SEARCH_SIZE, MODES
from boxwright.validation import require_between, require_choice, require_extra

DRAWN_PROPOSAL_COUNT = 20  # of a model's proposals


class Proposals(NamedTuple):
    """The region proposals of one image."""

    image: str  # the path
    boxes: NDArray[np.float32]  # (N, 4), highest-ranked first, in pixels of the EXIF-oriented original
    mode: str | None = None  # of selective search, or None for a model's proposals
    imaging: DecodeOptions = DEFAULT_DECODE_OPTIONS

    def to_json(self) -> dict[str, Any]:
        """Return the object that `propose --json` prints."""
        return {"image": self.image, "boxes": self.boxes.astype(float).round(2).tolist()}

    def draw(self) -> Image.Image:
        """Draw the region hierarchy of selective search, or a model's highest-scoring proposals."""
        if self.mode is None:
            pixels = decode_image(self.image, options=self.imaging).pixels
            top_boxes = self.boxes[:DRAWN_PROPOSAL_COUNT]
            ranks = range(len(top_boxes))
            return draw_boxes(pixels, top_boxes, ranks, [str(rank + 1) for rank in ranks])
        from boxwright.proposals.visualization import draw_hierarchy

        return draw_hierarchy(decode_image(self.image, MAX_SEARCH_SIZE, self.imaging), self.mode)


def selective_search(
    image: ImageSource, mode: str = "fast", *, seed: int = 0, threads: int | None = None
) -> NDArray[np.float32]:
    """Return (N, 4) region proposals, highest-ranked first (Uijlings et al., 2013).

    `mode` is "single", "fine", "fast" or "quality".
    """
    _validate_search_arguments(mode, seed, threads)
    return _run_selective_search(image, mode, seed, threads or get_cpu_count(), DEFAULT_DECODE_OPTIONS)


def propose(
    sources: StrPath | Iterable[StrPath],
    mode: str | None = None,
    *,
    model: StrPath | Detector | None = None,
    seed: int = 0,
    threads: int | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    page: int | None = None,
    channels: Sequence[int] | None = None,
    levels: tuple[float, float] | None = None,
    on_error: Callable[[BoxwrightError], None] | None = None,
) -> Generator[Proposals]:
    """Lazily yield the proposals of each image: from `model`, or else from selective search in `mode` (default fast).

    `sources` are images and directories. `out` gets drawings and `proposals.jsonl`. See `Detector.stream` for
    `on_error`.
    """
    if mode and model:
        raise BoxwrightError(f"Give either {format_parameter('mode', mode)} or {format_parameter('model')}, not both.")
    detector = None
    if model:
        model_threads = None if isinstance(model, Detector) else threads
        detector = resolve_detector(model, threads=model_threads, page=page, channels=channels, levels=levels)
        detector.require_proposals()
        decode_options = detector.card.imaging
    else:
        mode = mode or "fast"
        _validate_search_arguments(mode, seed, threads)
        decode_options = DecodeOptions.from_arguments(page, channels, levels)
    roots = to_path_list(sources)
    paths = find_images(roots)
    worker_count = threads or get_cpu_count()

    def propose_for_image(path: Path) -> Proposals:
        if detector is None:
            threads_per_image = max(worker_count // len(paths), 1)
            boxes = _run_selective_search(path, str(mode), seed, threads_per_image, decode_options)
        else:
            boxes = detector.proposals(path)
        return Proposals(str(path), boxes, mode, decode_options)

    def generate_proposals(image_paths: Iterable[Path]) -> Generator[Proposals]:
        results = map_with_prefetch(capture_errors(propose_for_image), image_paths, worker_count)
        yield from filter_errors(results, on_error)

    def draw_proposals(pending_sources: Sequence[Source], directory: OutputDirectory) -> Generator[Proposals]:
        names = {source.image: source.name for source in pending_sources}
        for proposals in generate_proposals(map(Path, names)):
            write_image(directory, get_drawing_name(names[proposals.image]), proposals.draw())
            yield proposals

    if out is None or not roots:
        return generate_proposals(paths)
    settings = [detector.card if detector else None, mode, seed, decode_options]
    result_directory = ResultDirectory(Path(out), PROPOSALS_FILE, roots, paths, settings=settings, overwrite=overwrite)
    result_directory.require_replaceable(lambda source: [get_drawing_name(source.name)])
    return result_directory.save_results(draw_proposals)


def evaluate_proposals(
    data: DatasetSources,
    source: StrPath | Detector = "fast",
    *,
    split: str | None = None,
    iou: float = 0.5,
    threads: int | None = None,
    images: StrPath | None = None,
    missing_labels: str = "skip",
    **dataset_options: Any,
) -> dict[str, Any]:
    """Return recall and mean average best overlap (MABO) against the number of proposals.

    `source` is a mode of selective search, or a model that makes proposals. `dataset_options` go to `read_dataset`.
    """
    require_between("iou", iou, 0.01, 1)
    dataset = read_dataset(data, images=images, missing_labels=missing_labels, **dataset_options)
    detector = None if source in MODES else resolve_detector(source)
    provenance = detector.card.exposure if detector else DataProvenance()
    split_name, samples = select_evaluation_split(dataset, split, provenance)
    samples = resolve_image_sizes(samples)
    if detector:
        proposals = track_progress((detector.proposals(sample.path) for sample in samples), "Proposing", len(samples))
    else:
        _validate_search_arguments(str(source), seed=0, threads=threads)
        from boxwright.proposals.cache import load_or_compute_proposals

        proposals = load_or_compute_proposals(samples, str(source), threads=threads)
    return {
        "proposals": detector.name if detector else source,
        "split": split_name,
        **compute_proposal_metrics(samples, proposals, iou),
    }


def _validate_search_arguments(mode: str, seed: int, threads: int | None) -> None:
    require_choice("mode", mode, MODES)
    require_between("seed", seed, 0, 2**32 - 1)
    require_between("threads", threads, 1, 1024)
    require_extra("regions", "numba")


def _run_selective_search(
    image: ImageSource, mode: str, seed: int, thread_count: int, decode_options: DecodeOptions
) -> NDArray[np.float32]:
    from boxwright.proposals.selective_search import selective_search

    return selective_search(decode_image(image, MAX_SEARCH_SIZE, decode_options), mode, seed, thread_count)
