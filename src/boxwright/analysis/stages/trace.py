"""The intermediate results of one prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from boxwright.artifacts.tensor_names import CANDIDATE_BOXES, CANDIDATE_SCORES
from boxwright.geometry import nms
from boxwright.geometry.arrays import Indices
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.images.decoding import Pixels
from boxwright.inference.backends.base import Tensors
from boxwright.inference.detector import Detector
from boxwright.inference.preprocessing import PreprocessedImage
from boxwright.report.stage_page import BoxLayer

MAX_EXAMPLE_COUNT = 6


@dataclass(frozen=True, eq=False)
class PredictionTrace:
    """A detector's input and output tensors for one image."""

    detector: Detector
    pixels: Pixels  # the image at its full size
    preprocessed: PreprocessedImage
    tensors: Tensors

    @cached_property
    def candidates(self) -> ScoredBoxes:
        """Each candidate's highest-scoring class, with that class's score and its box in pixels of the image."""
        scores = self.tensors[CANDIDATE_SCORES]
        labels = scores.argmax(1)
        boxes = self.tensors[CANDIDATE_BOXES]
        if boxes.ndim == 3:
            boxes = boxes[np.arange(len(boxes)), labels]
        return ScoredBoxes(self.preprocessed.map_to_image(boxes), scores.max(1), labels)

    @cached_property
    def example_indices(self) -> Indices:
        """The indices of the best candidates that pass the score threshold and NMS, or else of the best one."""
        boxes, scores, labels = self.candidates
        is_example = scores >= self.detector.resolve_score_thresholds()[labels]
        is_example[scores.argmax()] = True
        indices = np.flatnonzero(is_example)
        keep_indices = nms(boxes[indices], scores[indices], self.detector.card.iou, labels[indices])
        return indices[keep_indices[:MAX_EXAMPLE_COUNT]]

    def create_candidate_layer(self, indices: Indices) -> BoxLayer:
        """Return the captioned boxes of the candidates at `indices`."""
        boxes, scores, labels = self.candidates
        return create_scored_layer(boxes[indices], scores[indices], labels[indices], self.detector.classes)


def create_scored_layer(
    boxes: NDArray[np.float32], scores: NDArray[np.float32], labels: Indices, class_names: Sequence[str]
) -> BoxLayer:
    """Return boxes that are colored by class, and captioned with the class name and the score."""
    descriptions = [f"{class_names[label]} {score:.2f}" for label, score in zip(labels, scores, strict=True)]
    return BoxLayer(boxes, "bold", labels.tolist(), descriptions)


def create_grid_layer(extent: Sequence[float], row_count: int, column_count: int) -> BoxLayer:
    """Return the lines that divide the box `extent` into a grid, as one box for each row and each column."""
    left, top, right, bottom = extent
    rows = [(left, y1, right, y2) for y1, y2 in pairwise(np.linspace(top, bottom, row_count + 1))]
    columns = [(x1, top, x2, bottom) for x1, x2 in pairwise(np.linspace(left, right, column_count + 1))]
    return BoxLayer(np.array(rows + columns), "grid")
