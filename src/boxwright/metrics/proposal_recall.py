"""Recall of region proposals as a function of their number."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import Sample
from boxwright.errors import BoxwrightError
from boxwright.geometry import iou
from boxwright.metrics.results import ProposalMetrics, ProposalRecallAtLimit

PROPOSAL_LIMITS = (10, 50, 100, 300, 500, 1000, 2000, 5000, 10_000)


def compute_proposal_metrics(
    samples: Sequence[Sample], proposals: Iterable[NDArray[np.float32]], iou_threshold: float = 0.5
) -> ProposalMetrics:
    """Return recall and mean average best overlap (MABO; Uijlings et al., 2013), without crowd or difficult objects.

    Recall is over all objects. MABO averages each object's best IoU within its class, then over the classes.
    """
    labels = np.concatenate([sample.labels[sample.is_evaluated] for sample in samples])
    if not len(labels):
        raise BoxwrightError(f"Proposal recall is undefined, because the {len(samples)} images contain no objects.")
    proposal_counts = []
    object_overlaps = []
    for sample, boxes in zip(samples, proposals, strict=True):
        counts = np.minimum(PROPOSAL_LIMITS, len(boxes))
        proposal_counts.append(counts)
        for gt_box in sample.boxes[sample.is_evaluated]:
            running_best = np.maximum.accumulate(np.pad(iou(gt_box, boxes), (1, 0)))
            object_overlaps.append(running_best[counts])
    best_overlaps = np.array(object_overlaps)  # (objects, limits)
    mean_counts = np.mean(proposal_counts, 0)
    mabos = np.mean([best_overlaps[labels == label].mean(0) for label in np.unique(labels)], 0)
    recalls = (best_overlaps >= iou_threshold).mean(0)
    curve = [
        ProposalRecallAtLimit(
            limit=limit, boxes=float(mean_counts[index]), recall=float(recalls[index]), MABO=float(mabos[index])
        )
        for index, limit in enumerate(PROPOSAL_LIMITS)
        if index == 0 or mean_counts[index] > mean_counts[index - 1]
    ]
    return {
        "images": len(samples),
        "objects": len(labels),
        "iou": iou_threshold,
        "boxes": curve[-1]["boxes"],
        "recall": curve[-1]["recall"],
        "MABO": curve[-1]["MABO"],
        "curve": curve,
    }
