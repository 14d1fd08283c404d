"""Tiled inference geometry: overlapping windows over a large image, and merging of their detections. NumPy only."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry.arrays import Array, Indices
from boxwright.geometry.boxes import sides
from boxwright.geometry.overlap import enclose_boxes, intersect_boxes, iou

MIN_OVERLAP_FRACTION = 0.3  # of the tile size
LEVEL_SCALE_FACTOR = 2.0
EDGE_MARGIN_FRACTION = 0.02  # of the tile size; a box this close to an interior tile edge counts as truncated
MIN_BOX_FRACTION = 0.06  # of the tile size; a smaller box is detected more reliably at a finer level
UNRELIABLE_SCORE_WEIGHT = 0.5  # for truncated and undersized boxes
DUPLICATE_IOU = 0.5  # measured within the region that both tiles cover


def compute_tile_windows(image_size: tuple[int, int], tile_size: int) -> Array:
    """Return (T, 4) integer windows: tiles of `tile_size`, then of twice that size and so on, then the full image.

    An object that is larger than the overlap of two tiles is complete, and still not small, at a coarser level.
    """
    windows: list[tuple[float, ...]] = []
    level_size = float(tile_size)
    long_side = max(image_size)
    while level_size * LEVEL_SCALE_FACTOR**0.5 < long_side or (not windows and level_size < long_side):
        lefts = _compute_tile_starts(image_size[0], level_size)
        tops = _compute_tile_starts(image_size[1], level_size)
        windows += [(left, top, left + level_size, top + level_size) for top in tops for left in lefts]
        level_size *= LEVEL_SCALE_FACTOR
    windows.append((0, 0, *image_size))
    return np.minimum(windows, (*image_size, *image_size)).astype(np.int64)


def _compute_tile_starts(image_length: int, tile_size: float) -> NDArray[np.float64]:
    last_start = max(image_length - tile_size, 0)
    max_stride = tile_size * (1 - MIN_OVERLAP_FRACTION)
    return np.linspace(0, last_start, math.ceil(last_start / max_stride) + 1).round()


class MergedDetections(NamedTuple):
    boxes: Array
    scores: Array
    source_indices: list[list[int]]  # the input detections that form each box; the first provides the label


def merge_tile_detections(
    boxes: Array, scores: Array, labels: Array, windows: Array, image_size: tuple[int, int], tile_size: int
) -> MergedDetections:
    """Return one detection per object, by descending score. `windows` holds the tile of each detection.

    The inputs are in image coordinates, after NMS within each tile. A box that a tile edge truncates is replaced by
    a complete detection of the object, or else merged with the object's other truncated parts.
    """
    window_sizes = sides(windows).max(1, initial=0)
    is_interior_edge = windows != (0, 0, *image_size)
    is_near_edge = np.abs(boxes - windows) < EDGE_MARGIN_FRACTION * window_sizes[:, None]
    is_truncated = (is_interior_edge & is_near_edge).any(1)
    is_undersized = (window_sizes > tile_size) & (sides(boxes).max(1, initial=0) < MIN_BOX_FRACTION * window_sizes)
    weighted_scores = scores * np.where(is_truncated | is_undersized, UNRELIABLE_SCORE_WEIGHT, 1)
    detections = _TileDetections(boxes, scores, weighted_scores, windows, is_truncated)

    order = np.lexsort((-weighted_scores, labels))
    clusters = []
    for class_indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        clusters += _cluster_class(detections, class_indices)
    clusters.sort(key=lambda cluster: -cluster.score)
    return MergedDetections(
        np.array([cluster.box for cluster in clusters], boxes.dtype).reshape(-1, 4),
        np.array([cluster.score for cluster in clusters], np.float32),
        [cluster.source_indices for cluster in clusters],
    )


class _TileDetections(NamedTuple):
    boxes: Array
    scores: Array
    weighted_scores: Array
    windows: Array
    is_truncated: NDArray[np.bool_]


class _Cluster:
    """The detections of one object, grown from the seed detection with the highest weighted score."""

    def __init__(self, detections: _TileDetections, seed_index: int) -> None:
        self._detections = detections
        self._seed_index = seed_index
        self._visible_window = detections.windows[seed_index].astype(detections.boxes.dtype)
        self._is_truncated = detections.is_truncated[seed_index]
        self.box = detections.boxes[seed_index]
        self.score = detections.weighted_scores[seed_index]
        self.source_indices = [seed_index]

    def find_duplicates(self, indices: Indices) -> NDArray[np.bool_]:
        """Return which detections are of this object. A truncated box is compared only within its window."""
        windows = self._detections.windows[indices]
        boxes = self._detections.boxes[indices]
        is_truncated = self._detections.is_truncated[indices, None]
        cluster_boxes = np.where(is_truncated, intersect_boxes(self.box, windows), self.box)
        if self._is_truncated:
            boxes = intersect_boxes(boxes, self._visible_window)
        is_other_tile = (windows != self._detections.windows[self._seed_index]).any(1)
        return (iou(cluster_boxes, boxes) > DUPLICATE_IOU) & is_other_tile

    def add_duplicate(self, index: int) -> bool:
        """Extend or replace a truncated box with a duplicate detection. Return whether the duplicate was used."""
        detections = self._detections
        seed_score = detections.scores[self._seed_index]
        score = detections.scores[index]
        if not self._is_truncated or score <= UNRELIABLE_SCORE_WEIGHT * seed_score:
            return False
        if detections.is_truncated[index]:
            self.box = enclose_boxes(self.box, detections.boxes[index])
            self._visible_window = enclose_boxes(self._visible_window, detections.windows[index]).astype(self.box.dtype)
            self.score = max(self.score, float(UNRELIABLE_SCORE_WEIGHT**0.5 * min(seed_score, score)))
            self.source_indices.append(index)
        else:
            self.box = detections.boxes[index]
            self._is_truncated = False
            self.score = float((seed_score + score) / 2)
            self.source_indices = [index]
        return True


def _cluster_class(detections: _TileDetections, class_indices: Indices) -> list[_Cluster]:
    """Greedily cluster the detections of one class, which are given by descending weighted score."""
    x1, y1, x2, y2 = np.ascontiguousarray(detections.boxes[class_indices].T)
    is_unassigned = np.ones(len(class_indices), bool)
    clusters = []
    for position, seed_index in enumerate(class_indices.tolist()):
        if not is_unassigned[position]:
            continue
        is_unassigned[position] = False
        cluster = _Cluster(detections, seed_index)
        clusters.append(cluster)
        has_changed = True
        while has_changed:
            left, top, right, bottom = cluster.box.tolist()
            neighbors = np.flatnonzero(is_unassigned & (x1 < right) & (x2 > left) & (y1 < bottom) & (y2 > top))
            if not len(neighbors):
                break
            duplicates = neighbors[cluster.find_duplicates(class_indices[neighbors])]
            is_unassigned[duplicates] = False
            has_changed = False
            for index in class_indices[duplicates].tolist():
                has_changed |= cluster.add_duplicate(index)
    return clusters
