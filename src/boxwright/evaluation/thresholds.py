"""Selection of a score threshold for each class."""

import logging
from collections.abc import Sequence

from boxwright.errors import format_truncated_list
from boxwright.evaluation.runner import EVALUATION_SCORE_THRESHOLD
from boxwright.metrics.matching import MatchResults
from boxwright.metrics.precision_recall import Objective, select_operating_point
from boxwright.metrics.results import ClassThreshold

log = logging.getLogger(__name__)

MIN_RELIABLE_OBJECT_COUNT = 10
MAX_LISTED_CLASSES = 8


def select_class_thresholds(
    matches: MatchResults, class_names: Sequence[str], objective: Objective
) -> dict[str, ClassThreshold]:
    """Return the threshold that best meets `objective` for each class that has a true positive."""
    thresholds: dict[str, ClassThreshold] = {}
    for label, name in enumerate(class_names):
        indices = matches.indices_by_class[label]
        object_count = int(matches.object_counts[label])
        point = select_operating_point(
            objective, matches.scores[indices], matches.is_true_positive[indices], object_count
        )
        if point is not None:
            thresholds[name] = {
                "threshold": max(point.threshold, EVALUATION_SCORE_THRESHOLD),
                "precision": point.precision,
                "recall": point.recall,
                "found": point.prediction_count,
                "reached": point.is_target_reached,
                "objects": object_count,
            }
    unreached_classes = [name for name, result in thresholds.items() if not result["reached"]]
    if unreached_classes:
        log.warning(
            "No threshold reaches %s=%g for %s, so the closest was selected.",
            objective.name,
            objective.target,
            format_truncated_list(unreached_classes, MAX_LISTED_CLASSES),
        )
    rare_classes = [name for name, result in thresholds.items() if result["objects"] < MIN_RELIABLE_OBJECT_COUNT]
    if rare_classes:
        log.warning(
            "The thresholds of %s are unreliable, because each has fewer than %d objects.",
            format_truncated_list(rare_classes, MAX_LISTED_CLASSES),
            MIN_RELIABLE_OBJECT_COUNT,
        )
    return thresholds
