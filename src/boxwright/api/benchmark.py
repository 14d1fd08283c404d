"""`boxwright.benchmark`"""

import tempfile
from collections.abc import Iterable
from itertools import cycle, islice, pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

from boxwright.filesystem import StrPath, to_path_list
from boxwright.images.discovery import find_images
from boxwright.inference.detector import Detector
from boxwright.inference.loading import resolve_detector
from boxwright.validation import require_between

STEP_NAMES = ("decode", "resize", "network", "postprocess")
WARM_UP_RUN_COUNT = 3
MAX_RUN_COUNT = 1_000_000


def benchmark(
    model: StrPath | Detector | None = None,
    sources: StrPath | Iterable[StrPath] = (),
    *,
    size: int | None = None,
    runs: int = 50,
    **load_options: Any,
) -> dict[str, Any]:
    """Return the median milliseconds of each step from file to boxes, and the throughput of `Detector.stream`.

    Without `sources`, the input is a generated 640×480 JPEG. `load_options` are those of `load`.
    """
    require_between("runs", runs, 1, MAX_RUN_COUNT)
    detector = resolve_detector(model, **load_options)
    input_size = detector.resolve_input_size(size)
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_paths = find_images(to_path_list(sources)) or [_write_generated_image(Path(temporary_directory))]
        paths = list(islice(cycle(image_paths), runs))
        for path in paths[:WARM_UP_RUN_COUNT]:
            _time_steps(detector, path, input_size)
        milliseconds = 1000 * np.array([_time_steps(detector, path, input_size) for path in paths])

        start_time = perf_counter()
        for _ in detector.stream(paths, size=input_size):
            pass
        stream_seconds = perf_counter() - start_time
    return {
        "model": detector.name,
        "engine": detector.engine,
        "size": input_size,
        "runs": runs,
        "milliseconds": {
            **dict(zip(STEP_NAMES, np.median(milliseconds, 0).tolist(), strict=True)),
            "total": float(np.median(milliseconds.sum(1))),
        },
        "streamed_images_per_second": runs / stream_seconds,
    }


def _time_steps(detector: Detector, path: Path, input_size: int) -> list[float]:
    """Return the seconds of each of `STEP_NAMES`."""
    timestamps = [perf_counter()]
    if detector.card.views.tile:  # The tiles' steps overlap, so the total is attributed to the network.
        detector(path, size=input_size)
        return [0, 0, perf_counter() - timestamps[0], 0]
    image = detector.decode_image(path, input_size)
    timestamps.append(perf_counter())
    preprocessed = detector.preprocess_decoded(image, input_size)
    timestamps.append(perf_counter())
    tensors = detector.run_graphs(preprocessed.view)
    timestamps.append(perf_counter())
    detector.postprocess(preprocessed, tensors)
    timestamps.append(perf_counter())
    return [end - start for start, end in pairwise(timestamps)]


def _write_generated_image(directory: Path) -> Path:
    path = directory / "generated.jpg"
    noise = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    Image.fromarray(noise).resize((640, 480)).save(path, quality=90)
    return path
