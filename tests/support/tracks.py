"""Synthetic detections for tracking."""

import numpy as np

from boxwright import Detections

BOX_SIZE = 40


def create_detections(centers, score=0.9, label=0):
    """Return a square box at each (x, y) in a frame of 640 × 480. `score` and `label` are scalars or sequences."""
    centers = np.float32(centers).reshape(-1, 2)
    boxes = np.hstack([centers - BOX_SIZE / 2, centers + BOX_SIZE / 2])
    scores = np.full(len(boxes), score, np.float32)
    return Detections(boxes, scores, np.full(len(boxes), label, np.int64), ("car", "bus"), 640, 480)
