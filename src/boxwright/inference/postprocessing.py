"""From a model's candidates to final boxes: score threshold, mapping to the original image, and NMS."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from boxwright.artifacts.card import ModelCard
from boxwright.artifacts.tensor_names import CANDIDATE_BOXES, CANDIDATE_SCORES
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list
from boxwright.geometry import area, merge_boxes, nms, threshold
from boxwright.geometry.box_voting import vote_on_boxes
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.inference.backends.base import Tensors
from boxwright.inference.detections import Detections
from boxwright.inference.preprocessing import PreprocessedImage
from boxwright.validation import require_between

MAX_DETECTIONS = 5000
CANDIDATES_PER_DETECTION = 6  # bounds the input of NMS, and so its time at score thresholds near 0
MIN_VOTER_SCORE = 0.002  # independent of the score threshold, so that a box is the same at every threshold
MAX_LISTED_CLASSES = 20

type ClassSelection = Collection[str | int] | str | int  # names or label indices


@dataclass(frozen=True, kw_only=True)
class PostprocessConfig:
    """Which candidates become detections."""

    score_thresholds: NDArray[np.float32]  # (C,); infinite for an excluded class
    iou_threshold: float
    is_class_agnostic: bool
    max_detections: int
    merges_boxes: bool  # OverFeat's box merging replaces NMS within a class.
    voting_iou: float  # 0 for no box voting

    @classmethod
    def from_arguments(
        cls,
        card: ModelCard,
        *,
        score: float | None = None,
        iou: float | None = None,
        classes: ClassSelection | None = None,
        class_agnostic: bool = False,
        limit: int = MAX_DETECTIONS,
        merge: bool = False,
    ) -> PostprocessConfig:
        """Validate the public API's arguments, and take the defaults from `card`."""
        require_between("iou", iou, 0, 1)
        require_between("limit", limit, 0, np.inf)
        return cls(
            score_thresholds=resolve_score_thresholds(card, score, classes),
            iou_threshold=card.iou if iou is None else iou,
            is_class_agnostic=class_agnostic,
            max_detections=limit,
            merges_boxes=merge,
            voting_iou=0.0 if merge else card.voting_iou,
        )


def resolve_score_thresholds(
    card: ModelCard, score: float | None, classes: ClassSelection | None
) -> NDArray[np.float32]:
    """Return each class's minimum score: `score` or else the card's, and infinity if `classes` excludes it."""
    require_between("score", score, 0, 1)
    names = card.names
    thresholds = np.array(card.get_score_thresholds() if score is None else [score] * len(names), np.float32)
    if classes is not None:
        requested_classes = classes if isinstance(classes, Collection) and not isinstance(classes, str) else [classes]
        is_excluded = np.ones(len(names), bool)
        is_excluded[[_find_label(requested_class, names) for requested_class in requested_classes]] = False
        thresholds[is_excluded] = np.inf
    return thresholds


def _find_label(requested_class: object, names: Sequence[str]) -> int:
    """Return the label of a class name or index. Digits in a string are an index unless they are a class name."""
    text = str(requested_class)
    if isinstance(requested_class, str) and text in names:
        return names.index(text)
    prefix = f"The model has no class {text!r}, which {format_parameter('classes')} selects."
    if isinstance(requested_class, Integral | str) and text.removeprefix("-").isdecimal():
        if not 0 <= int(text) < len(names):
            raise BoxwrightError(f"{prefix} Its class indices are 0 to {len(names) - 1}.")
        return int(text)
    names_by_key = {name.casefold(): name for name in names}
    similar_names = [names_by_key[key] for key in difflib.get_close_matches(text.casefold(), names_by_key, cutoff=0.5)]
    if similar_names:
        raise BoxwrightError(f"{prefix} The nearest names are: {', '.join(similar_names)}.")
    raise BoxwrightError(f"{prefix} Its classes are: {format_truncated_list(names, MAX_LISTED_CLASSES)}.")


def select_detections(
    tensors: Tensors, image: PreprocessedImage, config: PostprocessConfig, classes: tuple[str, ...]
) -> Detections:
    """Threshold the candidates in `tensors`, map them to the original image, and apply NMS and any box voting."""
    candidate_scores = tensors[CANDIDATE_SCORES]
    min_threshold = float(config.score_thresholds.min())
    if min_threshold < config.score_thresholds.max():
        candidate_scores = np.where(candidate_scores >= config.score_thresholds, candidate_scores, -1)
    max_candidates = config.max_detections * CANDIDATES_PER_DETECTION
    boxes, scores, labels = threshold(tensors[CANDIDATE_BOXES], candidate_scores, min_threshold, max_candidates)
    boxes = image.map_to_image(boxes)

    iou_threshold = config.iou_threshold
    if config.merges_boxes:
        boxes, scores, labels = merge_boxes(boxes, scores, labels, iou_threshold)
        if not config.is_class_agnostic:
            iou_threshold = 1  # NMS then only sorts.
    keep_indices = nms(boxes, scores, iou_threshold, None if config.is_class_agnostic else labels)
    # Clipping leaves a box in the padding with no area.
    keep_indices = keep_indices[area(boxes[keep_indices]) > 0][: config.max_detections]
    kept = ScoredBoxes(boxes[keep_indices], scores[keep_indices], labels[keep_indices])
    if config.voting_iou:
        voters = threshold(tensors[CANDIDATE_BOXES], tensors[CANDIDATE_SCORES], MIN_VOTER_SCORE)
        voters = voters._replace(boxes=image.map_to_image(voters.boxes))
        boxes = vote_on_boxes(kept, voters, config.voting_iou)
        # Voting moves the boxes of one object together, so they may exceed `iou_threshold` again.
        keep_indices = nms(boxes, kept.scores, iou_threshold, None if config.is_class_agnostic else kept.labels)
        kept = ScoredBoxes(boxes[keep_indices], kept.scores[keep_indices], kept.labels[keep_indices])
    return Detections(*kept, classes, *image.size)
