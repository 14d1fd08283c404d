"""Detection of COCO results whose category ids follow another numbering than the dataset's.

Ultralytics adds 1 to its class indices, and many models write contiguous indices where the dataset's ids have gaps.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import ObjectClass, Sample
from boxwright.geometry import iou
from boxwright.geometry.arrays import Indices
from boxwright.geometry.box_tree import BoxTree

log = logging.getLogger(__name__)

MAX_EVIDENCE_PREDICTIONS = 2000
MATCH_IOU = 0.5
MIN_AGREEMENT_FRACTION = 0.7


class CategoryNumbering(NamedTuple):
    description: str | None  # None for the dataset's own ids
    labels_by_id: dict[int, int]

    def map_ids(self, category_ids: Indices) -> Indices:
        """Return the class index of each id, or -1."""
        unique_ids, inverse_indices = np.unique_inverse(category_ids)
        labels = [self.labels_by_id.get(category_id, -1) for category_id in unique_ids.tolist()]
        return np.array(labels, np.int64)[inverse_indices]


def match_best_predictions(
    samples: Sequence[Sample], image_indices: Indices, boxes: NDArray[np.float64], scores: NDArray[np.float64]
) -> tuple[Indices, Indices]:
    """Match the highest-scoring predictions to objects of any class, at most one to each.

    Return the indices of the matched predictions and the labels of their objects.
    """
    indices = np.arange(len(scores))
    if len(indices) > MAX_EVIDENCE_PREDICTIONS:
        indices = np.argpartition(-scores, MAX_EVIDENCE_PREDICTIONS)[:MAX_EVIDENCE_PREDICTIONS]
    indices = indices[np.argsort(-scores[indices], kind="stable")]
    gt_boxes = np.concatenate([sample.boxes for sample in samples])
    gt_labels = np.concatenate([sample.labels for sample in samples])
    gt_images = np.repeat(np.arange(len(samples)), [len(sample.boxes) for sample in samples])
    overlaps, gt_indices = BoxTree(gt_boxes, gt_images).find_best_overlaps(
        boxes[indices], image_indices[indices], lambda queries, objects: iou(boxes[indices[queries]], gt_boxes[objects])
    )
    is_matched = overlaps >= MATCH_IOU
    matched_objects, first_matches = np.unique(gt_indices[is_matched], return_index=True)
    return indices[is_matched][first_matches], gt_labels[matched_objects]


def infer_category_numbering(
    path: Path, classes: Sequence[ObjectClass], category_ids: Indices, matched_ids: Indices, gt_labels: Indices
) -> CategoryNumbering:
    """Return the numbering of the results file at `path`, and warn if it may not be the dataset's.

    `category_ids` are all its ids. `matched_ids` are those of predictions that lie on objects with `gt_labels`.
    """
    declared, *alternatives = _list_numberings(classes)
    best = max(alternatives, key=lambda numbering: np.count_nonzero(numbering.map_ids(matched_ids) == gt_labels))
    is_affected = best.map_ids(matched_ids) != declared.map_ids(matched_ids)
    is_explained = is_affected & (best.map_ids(matched_ids) == gt_labels)
    if not is_explained.any() or is_explained.sum() < MIN_AGREEMENT_FRACTION * is_affected.sum():
        return declared
    # If only one class is affected, the model may simply confuse it with a neighboring class.
    explains_several_classes = len(np.unique(gt_labels[is_explained])) > 1
    explains_unknown_ids = (declared.map_ids(category_ids) < 0).any() and (best.map_ids(category_ids) >= 0).all()
    is_conclusive = explains_several_classes or explains_unknown_ids
    log.warning(
        "The category ids in %s look shifted: %d of %d compared boxes have the right class if the ids are %s. %s",
        path,
        is_explained.sum(),
        is_affected.sum(),
        best.description,
        "They are read that way." if is_conclusive else "That is inconclusive, so they are read as written.",
    )
    return best if is_conclusive else declared


def _list_numberings(classes: Sequence[ObjectClass]) -> list[CategoryNumbering]:
    """Return the dataset's own numbering, followed by the common alternatives."""
    declared = dict(sorted((category.id, label) for label, category in enumerate(classes) if category.id >= 0))
    return [
        CategoryNumbering(None, declared),
        CategoryNumbering("the dataset's ids plus 1", {key + 1: label for key, label in declared.items()}),
        CategoryNumbering("the dataset's ids minus 1", {key - 1: label for key, label in declared.items()}),
        CategoryNumbering("class indices from 0", dict(enumerate(declared.values()))),
        CategoryNumbering("class indices from 1", dict(enumerate(declared.values(), 1))),
    ]
