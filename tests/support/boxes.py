"""Builders of boxes, samples and predictions, and pycocotools as an oracle."""

import copy
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from boxwright.data.dataset import Sample
from boxwright.geometry.suppression import ScoredBoxes

BOX_A, BOX_B, BOX_C, BOX_D = ([left, 0, left + 10, 10] for left in (0, 20, 40, 60))


def generate_boxes(seed, count=30):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 100, (count, 2))
    return np.hstack([corners, corners + rng.uniform(5, 60, (count, 2))]).astype(np.float32)


def build_box_grid(count):
    """Return `count` disjoint 8×8 boxes."""
    corners = 10.0 * np.column_stack(np.divmod(np.arange(count), int(count**0.5) + 1))
    return np.hstack([corners, corners + 8])


def build_sample(boxes=(), labels=None):
    """Return a 100×100 sample. The default label is 0."""
    return Sample.from_boxes(Path("image.jpg"), (100, 100), boxes, [0] * len(boxes) if labels is None else labels)


def build_predictions(boxes=(), scores=None, labels=None):
    """Return one image's predictions. The default score is 0.9 and the default label is 0."""
    return ScoredBoxes(
        np.array(boxes, float).reshape(-1, 4),
        np.array([0.9] * len(boxes) if scores is None else scores, float),
        np.array([0] * len(boxes) if labels is None else labels, np.int64),
    )


def run_pycocotools(annotations_path, results, iou_type="bbox", max_detections=100):
    ground_truth = COCO(annotations_path)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(copy.deepcopy(results)), iou_type)
    evaluator.params.maxDets = [1, 10, max_detections]
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator
