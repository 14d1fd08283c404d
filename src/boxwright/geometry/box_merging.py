"""Greedy box merging (Sermanet et al., OverFeat, 2013), an alternative to NMS that accumulates scores."""

import numpy as np

from boxwright.geometry.arrays import Array, to_box_array, to_float_array
from boxwright.geometry.overlap import distance_iou
from boxwright.geometry.suppression import ScoredBoxes

MAX_BOXES_PER_CLASS = 400  # Merging takes cubic time.


def merge_boxes(boxes: Array, scores: Array, labels: Array, least_match: float = 0.5) -> ScoredBoxes:
    """Within each class, repeatedly replace the two most similar boxes by their score-weighted mean. NumPy only.

    Merging stops when no pair has a distance IoU above `least_match`. An unmerged box keeps its score, and each
    merge raises the score toward 1. The result is sorted by descending score.
    """
    boxes = to_box_array(boxes)
    scores = to_float_array(scores)
    labels = np.asarray(labels)
    class_results = [ScoredBoxes(boxes[:0], scores[:0], labels[:0])]
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        indices = indices[np.argsort(-scores[indices], kind="stable")[:MAX_BOXES_PER_CLASS]]
        merged_boxes, merged_scores = _merge_class(boxes[indices], scores[indices], least_match)
        class_results.append(ScoredBoxes(merged_boxes, merged_scores, np.full(len(merged_boxes), label)))
    boxes, scores, labels = map(np.concatenate, zip(*class_results, strict=True))
    order = np.argsort(-scores, kind="stable")
    return ScoredBoxes(boxes[order], scores[order], labels[order])


def _merge_class(boxes: Array, scores: Array, min_similarity: float) -> tuple[Array, Array]:
    boxes = boxes.copy()
    score_sums = scores.clip(min=1e-9)
    keep_mask = np.ones(len(boxes), bool)
    similarities = distance_iou(boxes[:, None], boxes)
    np.fill_diagonal(similarities, -np.inf)
    while similarities.max() > min_similarity:
        pair = sorted(divmod(int(similarities.argmax()), len(similarities)))
        target, source = pair
        boxes[target] = np.average(boxes[pair], 0, score_sums[pair])
        score_sums[target] = score_sums[pair].sum()
        keep_mask[source] = False
        updated = np.where(keep_mask, distance_iou(boxes[target], boxes), -np.inf)
        updated[target] = -np.inf
        similarities[target] = similarities[:, target] = updated
        similarities[source] = similarities[:, source] = -np.inf
    merged_scores = score_sums / (score_sums + (1 - scores))
    return boxes[keep_mask], merged_scores[keep_mask]
