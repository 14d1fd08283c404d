"""The structure of evaluation results. The keys are those of the commands' `--json` output.

A metric is None where there is no object to measure it on.
"""

from typing import NotRequired, TypedDict


class AveragePrecisions(TypedDict):
    AP: float | None
    AP50: float | None
    AP75: float | None


class CocoMetrics(AveragePrecisions):
    AP_small: float | None
    AP_medium: float | None
    AP_large: float | None
    AR1: float | None
    AR10: float | None
    AR100: float | None
    AR_small: float | None
    AR_medium: float | None
    AR_large: float | None
    AP_uncapped: float | None
    AP50_uncapped: float | None
    AR_uncapped: float | None
    max_detections: int | None  # per image and class; None if every detection counts


class VocMetrics(TypedDict):
    voc_11_point: float | None
    voc_all_point: float | None


class ClassMetrics(AveragePrecisions, VocMetrics):
    objects: int
    threshold: float
    count_bias: float
    count_mae: float


class BestF1(TypedDict):
    threshold: float
    precision: float
    recall: float
    f1: float


class ApDifference(TypedDict):
    AP: float | None
    AP50: float | None


class MetricsDifference(ApDifference):
    classes: dict[str, ApDifference]


class BaselineComparison(TypedDict):
    model: str
    trained_on_images: int
    AP: float | None
    AP50: float | None
    difference: MetricsDifference
    regressions: list[str]


class Metrics(CocoMetrics, VocMetrics):
    images: int
    objects: int
    voc_iou: float
    best_f1: BestF1 | None
    empty_images: int
    false_alarms_per_empty_image: float | None
    classes: dict[str, ClassMetrics]
    AP_interval: NotRequired[list[float]]
    AP50_interval: NotRequired[list[float]]
    split: NotRequired[str]
    unreviewed_images: NotRequired[int]
    baseline: NotRequired[BaselineComparison]
    # For masks:
    measure: NotRequired[str]
    images_without_masks: NotRequired[int]
    masks: NotRequired[Metrics]  # Training reports mask metrics inside the box metrics.
    # For a model:
    model: NotRequired[str]
    trained_on_images: NotRequired[int]
    # For a predictions file:
    understated: NotRequired[bool]
    images_without_predictions: NotRequired[int]
    category_numbering: NotRequired[str]


class ClassThreshold(TypedDict):
    threshold: float
    precision: float
    recall: float
    found: int  # predictions at or above the threshold
    reached: bool
    objects: int


class ThresholdResults(TypedDict):
    model: str
    goal: str
    split: str
    classes: dict[str, ClassThreshold]


class ProposalRecall(TypedDict):
    boxes: float  # mean proposals per image
    recall: float
    MABO: float


class ProposalRecallAtLimit(ProposalRecall):
    limit: int


class ProposalMetrics(ProposalRecall):
    images: int
    objects: int
    iou: float
    curve: list[ProposalRecallAtLimit]
