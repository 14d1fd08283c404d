"""Box voting (Gidaris and Komodakis, 2015): the boxes that NMS suppresses improve the position of those it keeps."""

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry.overlap import iou
from boxwright.geometry.suppression import ScoredBoxes

CHUNK_SIZE = 256  # kept boxes; bounds the size of the IoU matrix


def vote_on_boxes(kept: ScoredBoxes, voters: ScoredBoxes, min_iou: float) -> NDArray[np.float32]:
    """Replace each kept box by the score-weighted mean of the voters of its class that overlap it above `min_iou`.

    A box without voters is unchanged. NumPy only.
    """
    voted_boxes = kept.boxes.copy()
    for label in np.unique(kept.labels):
        is_class_voter = voters.labels == label
        voter_boxes = voters.boxes[is_class_voter]
        class_indices = np.flatnonzero(kept.labels == label)
        for indices in np.split(class_indices, range(CHUNK_SIZE, len(class_indices), CHUNK_SIZE)):
            weights = (iou(kept.boxes[indices, None], voter_boxes) > min_iou) * voters.scores[is_class_voter]
            weight_sums = weights.sum(1)
            has_voters = weight_sums > 0
            voted_boxes[indices[has_voters]] = weights[has_voters] @ voter_boxes / weight_sums[has_voters, None]
    return voted_boxes
