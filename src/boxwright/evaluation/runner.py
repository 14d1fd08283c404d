"""Running a detector over labeled images."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from boxwright.artifacts.card import DataProvenance
from boxwright.data.dataset import UNSPLIT, Dataset, Sample, map_class_indices, normalize_split_name
from boxwright.data.duplicates import compute_content_hash
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.data.masks import Rle
from boxwright.data.splits import CROSS_VALIDATION, HELD_OUT
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list
from boxwright.geometry.suppression import ScoredBoxes
from boxwright.inference.detections import Detections
from boxwright.inference.detector import Detector
from boxwright.metrics.coco import COCO_MAX_DETECTIONS
from boxwright.metrics.results import Metrics
from boxwright.metrics.summary import compute_metrics
from boxwright.progress import track_progress

log = logging.getLogger(__name__)

EVALUATION_SCORE_THRESHOLD = 0.005  # AP also depends on low-confidence detections.
DEFAULT_MAX_DETECTIONS = 200  # per image
DETECTIONS_PER_OBJECT = 3  # raises that limit on crowded data
TILED_DETECTIONS_FACTOR = 4


class EvaluationInputs(NamedTuple):
    """The predictions for each sample, with the dataset's class indices as labels."""

    predictions: list[ScoredBoxes]
    masks: list[list[Rle]] | None = None  # if given, masks are evaluated instead of boxes
    thresholds: list[float] | None = None  # the model's score threshold for each class

    @classmethod
    def from_detections(cls, detections: Iterable[Detections], class_names: Sequence[str], masks: bool = False) -> Self:
        """Match classes by name, and drop the detections of classes that `class_names` lacks."""
        predictions = []
        encoded_masks = []
        label_map = None
        for image_detections in detections:
            if label_map is None:
                label_map = map_class_indices(image_detections.classes, class_names)
            known = image_detections[label_map[image_detections.labels] >= 0]
            predictions.append(ScoredBoxes(known.boxes, known.scores, label_map[known.labels]))
            if masks:
                encoded_masks.append(known.encode_masks())
        return cls(predictions, encoded_masks if masks else None)

    def compute_metrics(
        self, samples: Sequence[Sample], class_names: Sequence[str], iou_threshold: float = 0.5, interval: bool = False
    ) -> Metrics:
        """Evaluate the predictions against `samples`. See `metrics.summary.compute_metrics`."""
        return compute_metrics(
            samples,
            self.predictions,
            class_names,
            iou_threshold,
            masks=self.masks,
            score_thresholds=self.thresholds,
            interval=interval,
        )


def detect_for_evaluation(
    detector: Detector, samples: Sequence[Sample], size: int | None = None
) -> Iterable[Detections]:
    """Detect down to the evaluation threshold, with a detection limit that covers the most crowded sample."""
    max_object_count = max((len(sample.boxes) for sample in samples), default=0)
    max_detections = max(DEFAULT_MAX_DETECTIONS, DETECTIONS_PER_OBJECT * max_object_count)
    if detector.card.views.tile:
        max_detections *= TILED_DETECTIONS_FACTOR
    image_paths = (sample.path for sample in samples)
    return detector.stream(image_paths, score=EVALUATION_SCORE_THRESHOLD, size=size, limit=max_detections)


def collect_evaluation_inputs(
    detector: Detector,
    samples: Sequence[Sample],
    class_names: Sequence[str],
    size: int | None = None,
    *,
    masks: bool = False,
) -> EvaluationInputs:
    """Run `detector` on `samples`, with a progress bar."""
    detections = track_progress(detect_for_evaluation(detector, samples, size), "Evaluating", len(samples))
    thresholds_by_name = dict(zip(detector.classes, detector.card.get_score_thresholds(), strict=True))
    thresholds = [thresholds_by_name.get(name, detector.card.score) for name in class_names]
    return EvaluationInputs.from_detections(detections, class_names, masks)._replace(thresholds=thresholds)


class DetectorRun(NamedTuple):
    samples: list[Sample]  # with the true image sizes
    inputs: EvaluationInputs
    trained_image_count: int  # samples that the model was trained on


def run_detector(
    detector: Detector, dataset: Dataset, samples: Sequence[Sample], size: int | None = None, *, masks: bool = False
) -> DetectorRun:
    """Run `detector` on samples of `dataset`, and warn about anything that biases its metrics."""
    _check_class_names(detector, dataset)
    detector = detector.replace_card(imaging=dataset.imaging.with_defaults(detector.card.imaging))
    samples = resolve_image_sizes([sample.with_decode_options(detector.card.imaging) for sample in samples])
    training_hashes = set(detector.card.exposure.trained_on)
    trained_image_count = sum(compute_content_hash(sample.path) in training_hashes for sample in samples)
    if trained_image_count:
        log.warning(
            "%s was trained on %d of these %d images, so its metrics are optimistically biased.",
            detector.name,
            trained_image_count,
            len(samples),
        )
        scores = detector.card.about.get("scores")
        if scores and detector.card.exposure.held_out_name == CROSS_VALIDATION:
            log.warning(
                "Cross-validation, which is free of that bias, gave AP %.3f and AP50 %.3f; see its training report.",
                scores["AP"] or 0,
                scores["AP50"] or 0,
            )
    _check_candidate_count(detector, samples, size)
    inputs = collect_evaluation_inputs(detector, samples, dataset.names, size, masks=masks)
    return DetectorRun(samples, inputs, trained_image_count)


def _check_class_names(detector: Detector, dataset: Dataset) -> None:
    unknown_names = [name for name in dataset.names if name not in detector.classes]
    if len(unknown_names) == len(dataset.names):
        raise BoxwrightError(
            f"{detector.name} has none of the classes in {dataset.source}: the model has "
            f"{format_truncated_list(detector.classes)}, and the dataset has {format_truncated_list(unknown_names)}. "
            f"Match them with {format_parameter('rename')}."
        )
    if unknown_names:
        log.warning(
            "%s lacks the classes %s, so their objects count as false negatives.",
            detector.name,
            format_truncated_list(unknown_names),
        )


def _check_candidate_count(detector: Detector, samples: Sequence[Sample], size: int | None) -> None:
    """Warn if the network has fewer proposals or cells than a crowded image has objects."""
    sample = max(samples, key=lambda sample: len(sample.boxes))
    if len(sample.boxes) <= COCO_MAX_DETECTIONS or detector.card.views.tile:
        return
    candidate_boxes, _ = detector.candidates(sample.path, size=size)
    if len(candidate_boxes) < len(sample.boxes):
        log.warning(
            "%s outputs only %d candidate boxes for %s, which has %d objects. Use %s to detect all of them.",
            detector.name,
            len(candidate_boxes),
            sample.path.name,
            len(sample.boxes),
            format_parameter("tile"),
        )


def select_evaluation_split(
    dataset: Dataset, split: str | None, provenance: DataProvenance
) -> tuple[str, list[Sample]]:
    """Return a split's name and samples; by default, the images that were held out from the model's training."""
    held_out_hashes = set(provenance.held_out)
    if held_out_hashes and (split is None or normalize_split_name(split) == HELD_OUT):
        candidates = dataset.splits.get(provenance.held_out_name) or dataset.samples
        held_out = [
            sample
            for sample in candidates
            if sample.path.is_file() and compute_content_hash(sample.path) in held_out_hashes
        ]
        # A few images in common do not make this the dataset that the model was trained on.
        if 2 * len(held_out) > len(held_out_hashes):
            return provenance.held_out_name, held_out
    split_name = normalize_split_name(split or _get_default_split(dataset))
    return split_name, dataset.split(split_name)


def _get_default_split(dataset: Dataset) -> str:
    if len(dataset.splits) == 1:
        return next(iter(dataset.splits))
    return next((name for name in ("val", "test") if name in dataset.splits), UNSPLIT)
