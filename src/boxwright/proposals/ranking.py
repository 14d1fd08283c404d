"""Ranking and deduplicating the boxes of several hierarchies."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import sides

DUPLICATE_TOLERANCE = 0.08  # as a fraction of the box size


def rank_proposals(hierarchies: Sequence[NDArray[np.float32]], seed: int) -> NDArray[np.float32]:
    """Return (N, 4) boxes ordered by hierarchy depth times a random number, so that large boxes are not all first.

    Boxes whose edges differ by less than about `DUPLICATE_TOLERANCE` are duplicates. The best-ranked one is kept, so a
    box that occurs in many hierarchies ranks high.
    """
    boxes = np.concatenate(hierarchies)
    depths = np.concatenate([np.arange(len(hierarchy), 0, -1) for hierarchy in hierarchies])
    boxes = boxes[np.argsort(depths * np.random.default_rng(seed).random(len(boxes)))]
    octaves = np.round(np.log2(sides(boxes))).astype(np.int64)
    quantized_boxes = np.round(boxes / np.tile(DUPLICATE_TOLERANCE * 2.0**octaves, 2)).astype(np.int64)
    keys = np.column_stack([octaves, quantized_boxes])
    keys -= keys.min(0)
    _, first_indices = np.unique(np.ravel_multi_index(keys.T, keys.max(0) + 1), return_index=True)
    return boxes[np.sort(first_indices)]
