"""The order in which to label images: greedy k-means seeding in feature space, weighted by uncertainty."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.inference.detections import Detections
from boxwright.labeling.embeddings import ImageEmbedding, stack_embeddings

MIN_SCORE_FRACTION = 0.25  # Detections down to this fraction of the threshold add uncertainty, but are not written.
TOP_DETECTION_COUNT = 3  # Averaging a fixed number of detections keeps crowded images from always ranking first.
UNCERTAINTY_OFFSET = 0.05  # Lets distance decide among images without any uncertainty.
MAX_EMPTY_QUOTA = 0.5  # Most of a pool may be background.
MAX_DUPLICATE_DISTANCE = 1e-4  # squared, per standardized dimension
MAX_REFERENCE_COUNT = 1000  # Gains are estimated on a sample of the pool, so that time is linear in its size.


def compute_uncertainty(detections: Detections, score_thresholds: NDArray[np.float32]) -> float:
    """Return the mean uncertainty of an image's most uncertain detections, given (C,) class thresholds.

    A detection's uncertainty is 1 at its class's threshold, and falls linearly to 0 at scores of 0 and 1.
    """
    thresholds = score_thresholds[detections.labels].clip(1e-3, 1 - 1e-3)
    uncertainties = np.minimum(detections.scores / thresholds, (1 - detections.scores) / (1 - thresholds))
    return float(np.sort(uncertainties)[-TOP_DETECTION_COUNT:].sum() / TOP_DETECTION_COUNT)


def impute_empty_uncertainties(uncertainties: NDArray[np.float64], is_empty: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Raise the uncertainty of images without a detection to the upper quartile of the others, or to 1 if all are.

    Scores cannot tell an image of background from one of a class that the model misses entirely.
    """
    min_uncertainty = 1.0 if is_empty.all() else np.quantile(uncertainties[~is_empty], 0.75)
    return np.where(is_empty, np.maximum(uncertainties, min_uncertainty), uncertainties)


def rank_images(
    embeddings: Sequence[ImageEmbedding],
    uncertainties: NDArray[np.float64],
    is_empty: NDArray[np.bool_],
    labeled_embeddings: Sequence[ImageEmbedding],
    greedy_count: int,
) -> list[int]:
    """Return the indices of a pool of N images, the most valuable to label first.

    The cost of a pool is the sum, over its images, of uncertainty times squared distance to the nearest labeled or
    selected image. Each of the first `greedy_count` indices reduces it the most, so it stands for many uncertain
    images unlike any labeled one. The rest follow by their own cost.

    The images that `is_empty` marks, in which nothing was detected, have weak features that resemble each other. They
    therefore get at least their proportion of every prefix of the ranking, up to `MAX_EMPTY_QUOTA`.
    """
    points = stack_embeddings([*embeddings, *labeled_embeddings])
    cost = _PoolCost(points[: len(embeddings)], uncertainties + UNCERTAINTY_OFFSET)
    for labeled_point in points[len(embeddings) :]:
        cost.add_center(labeled_point)

    empty_quota = min(is_empty.mean(), MAX_EMPTY_QUOTA)
    empty_queue = _LazyQueue(np.flatnonzero(is_empty).tolist(), cost.compute_gain)
    other_queue = _LazyQueue(np.flatnonzero(~is_empty).tolist(), cost.compute_gain)
    order: list[int] = []
    empty_count = 0
    for position in range(len(embeddings)):
        if position == greedy_count:
            empty_queue = _LazyQueue(empty_queue.indices, cost.get_cost)
            other_queue = _LazyQueue(other_queue.indices, cost.get_cost)
        is_below_quota = empty_count < empty_quota * position
        if is_below_quota and empty_queue and not cost.is_duplicate(empty_queue.peek().image_index):
            queue = empty_queue
        else:
            queue = min(filter(None, (empty_queue, other_queue)), key=_LazyQueue.peek)
        index = queue.pop()
        order.append(index)
        empty_count += int(is_empty[index])
        if position < greedy_count:
            cost.add_center(points[index])
    return order


class _QueueEntry(NamedTuple):
    negative_priority: float
    image_index: int


class _LazyQueue:
    """A max-priority queue for priorities that only decrease, so that most need no update (Minoux, 1978)."""

    def __init__(self, indices: Iterable[int], compute_priority: Callable[[int], float]) -> None:
        self._compute_priority = compute_priority
        self._heap = sorted(map(self._create_entry, indices))

    def __len__(self) -> int:
        return len(self._heap)

    @property
    def indices(self) -> list[int]:
        return [entry.image_index for entry in self._heap]

    def _create_entry(self, index: int) -> _QueueEntry:
        return _QueueEntry(-self._compute_priority(index), index)

    def peek(self) -> _QueueEntry:
        """Return the entry with the highest current priority."""
        while True:
            entry = self._create_entry(self._heap[0].image_index)
            heapq.heapreplace(self._heap, entry)
            if self._heap[0] is entry:
                return entry

    def pop(self) -> int:
        """Remove the entry with the highest current priority, and return its index."""
        self.peek()
        return heapq.heappop(self._heap).image_index


class _PoolCost:
    """The weighted squared distances from a pool of points to their nearest centers."""

    def __init__(self, points: NDArray[np.float32], weights: NDArray[np.float64]) -> None:
        self._points = points
        self._weights = weights
        self._squared_norms = np.einsum("ij,ij->i", points, points)
        # No two points are farther apart than this.
        self._distances = np.full(len(points), 4 * self._squared_norms.max())
        self._reference_indices = np.random.default_rng(0).permutation(len(points))[:MAX_REFERENCE_COUNT]
        self._reference_points = points[self._reference_indices]
        self._reference_weights = weights[self._reference_indices] * len(points) / len(self._reference_indices)

    def add_center(self, center: NDArray[np.float32]) -> None:
        distances = _compute_squared_distances(self._points, self._squared_norms, center)
        self._distances = np.minimum(self._distances, distances)

    def is_duplicate(self, index: int) -> bool:
        return bool(self._distances[index] <= MAX_DUPLICATE_DISTANCE * self._points.shape[1])

    def get_cost(self, index: int) -> float:
        return float(self._weights[index] * self._distances[index])

    def compute_gain(self, index: int) -> float:
        """Return how much the total cost would fall if point `index` became a center."""
        references = self._reference_indices
        center = self._points[index]
        distances = _compute_squared_distances(self._reference_points, self._squared_norms[references], center)
        reductions = (self._distances[references] - distances).clip(min=0)
        reductions[references == index] = 0  # Its own cost is counted exactly, whether or not it was sampled.
        return self.get_cost(index) + float(self._reference_weights @ reductions)


def _compute_squared_distances(
    points: NDArray[np.float32], squared_norms: NDArray[np.float32], center: NDArray[np.float32]
) -> NDArray[np.float32]:
    return (squared_norms - 2 * (points @ center) + center @ center).clip(min=0)
