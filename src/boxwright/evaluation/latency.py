"""Measurement of a detector's latency from file to boxes, and the search for the largest input size within a limit."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

from boxwright.inference.detector import Detector
from boxwright.subsampling import subsample_evenly

TIMED_IMAGE_COUNT = 12
MIN_TIMED_IMAGE_COUNT = 3
MAX_TIMING_SECONDS = 0.6  # per input size
MIN_INPUT_SIZE = 96
SIZE_STEP = 32


class SizeLatency(NamedTuple):
    size: int  # the long side of the input, in pixels
    milliseconds: float


def measure_latency(detector: Detector, image_paths: Sequence[Path], size: int) -> float:
    """Return the median milliseconds from file to boxes, each on the second call for an image."""
    latencies: list[float] = []
    deadline = perf_counter() + MAX_TIMING_SECONDS
    for path in subsample_evenly(image_paths, TIMED_IMAGE_COUNT):
        detector(path, size=size)  # A runtime prepares its kernels on the first call with a shape.
        start_time = perf_counter()
        detector(path, size=size)
        latencies.append(1000 * (perf_counter() - start_time))
        if len(latencies) >= MIN_TIMED_IMAGE_COUNT and perf_counter() > deadline:
            break
    return median(latencies)


def find_max_input_size(measure: Callable[[int], float], limit: float, sizes: Sequence[int]) -> SizeLatency:
    """Return the largest of the ascending `sizes` whose latency is at most `limit`, or else the smallest."""
    upper_index = len(sizes) - 1
    best = SizeLatency(sizes[upper_index], measure(sizes[upper_index]))
    if best.milliseconds <= limit:
        return best
    lower_index = -1
    while upper_index - lower_index > 1:
        index = (lower_index + upper_index) // 2
        candidate = SizeLatency(sizes[index], measure(sizes[index]))
        if candidate.milliseconds <= limit:
            lower_index = index
            best = candidate
        else:
            upper_index = index
            best = best if lower_index >= 0 else candidate
    return best


def list_input_sizes(max_size: int) -> list[int]:
    """Return the input sizes to search, in ascending order up to `max_size`."""
    return [*range(MIN_INPUT_SIZE, max_size, SIZE_STEP), max_size]
