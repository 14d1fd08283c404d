"""Comparison of a model's detections in reduced precision with those in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.geometry import iou
from boxwright.geometry.box_tree import BoxTree
from boxwright.inference.detections import Detections

MIN_COMPARED_DETECTIONS = 20
MIN_MEAN_IOU = 0.9
MAX_SCORE_SHIFT = 0.03
MAX_NOISY_SCORE_SHIFT = 0.09  # however noisy the model is in float32
REVERSED_COMPARISON_SIGNS = np.array([[1], [1], [-1]], np.float32)  # A difference is always candidate minus reference.


class PrecisionParity(NamedTuple):
    """The field names are keys in the model card."""

    mean_iou: float
    score_shift: float  # mean absolute difference
    score_bias: float = 0.0  # mean signed difference

    def is_within_tolerance(self, inherent_score_shift: float = 0.0) -> bool:
        """`inherent_score_shift` is noise that the model has in float32 too. It raises the limit on the shift."""
        has_similar_scores = self.score_shift <= min(max(MAX_SCORE_SHIFT, inherent_score_shift), MAX_NOISY_SCORE_SHIFT)
        return self.mean_iou >= MIN_MEAN_IOU and has_similar_scores and abs(self.score_bias) <= MAX_SCORE_SHIFT


def measure_precision_parity(
    reference: Sequence[Detections], candidate: Sequence[Detections], score_threshold: float
) -> PrecisionParity:
    """Compare each side's detections above `score_threshold` with their best matches on the other side.

    Both sides should include detections well below the threshold, so that a small score shift does not lose a match.
    """
    comparisons = []
    for reference_detections, candidate_detections in zip(reference, candidate, strict=True):
        comparisons.append(_compare_detections(reference_detections, candidate_detections))
        comparisons.append(_compare_detections(candidate_detections, reference_detections) * REVERSED_COMPARISON_SIGNS)
    scores, overlaps, score_differences = np.concatenate(comparisons, axis=1)
    if not len(scores):
        return PrecisionParity(0.0, 1.0)  # Without detections there is no evidence of parity.
    compared_count = max(int((scores >= score_threshold).sum()), MIN_COMPARED_DETECTIONS)
    compared = np.argsort(-scores)[:compared_count]
    differences = score_differences[compared]
    return PrecisionParity(float(overlaps[compared].mean()), float(abs(differences).mean()), float(differences.mean()))


def _compare_detections(source: Detections, target: Detections) -> NDArray[np.float32]:
    """Return (3, K): each source detection's score, and its IoU and score difference with its best match."""
    overlaps, indices = BoxTree(target.boxes, target.labels).find_best_overlaps(
        source.boxes, source.labels, lambda sources, targets: iou(source.boxes[sources], target.boxes[targets])
    )
    matched_scores = np.pad(target.scores, (0, 1))[indices]  # The index -1, for no match, selects the padding.
    return np.array([source.scores, overlaps, matched_scores - source.scores], np.float32)
