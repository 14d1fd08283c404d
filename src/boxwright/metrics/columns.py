"""The ground truth and the predictions of all images as flat columns, and the overlaps between their rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import Sample
from boxwright.data.masks import Rle, compute_mask_area, compute_mask_box, compute_mask_iou
from boxwright.geometry import convert
from boxwright.geometry.arrays import Array, Indices, find_run_starts
from boxwright.geometry.suppression import ScoredBoxes

type ImageMasks = Sequence[Sequence[Rle]]  # for each image, one mask per box

LABEL_BITS = 24


def compute_group_keys(image_indices: Indices, labels: Indices) -> Indices:
    """Return one integer for each (image, class) pair."""
    return image_indices << LABEL_BITS | labels


@dataclass(frozen=True, kw_only=True)
class BoxColumns:
    """One row per box. With `masks`, `boxes` and `areas` describe the masks."""

    image_indices: Indices
    labels: Indices
    boxes: NDArray[np.float64]
    areas: NDArray[np.float64]
    masks: Sequence[Rle] | None = None

    @property
    def group_keys(self) -> Indices:
        return compute_group_keys(self.image_indices, self.labels)

    def with_masks(self, masks: Sequence[Rle]) -> Self:
        """Return a copy whose overlaps are computed from `masks`."""
        xywh_boxes = np.array([compute_mask_box(mask) for mask in masks])
        areas = np.array([compute_mask_area(mask) for mask in masks], np.float64)
        return replace(self, masks=masks, boxes=convert(xywh_boxes, "xywh", "xyxy"), areas=areas)


@dataclass(frozen=True, kw_only=True)
class GroundTruthColumns(BoxColumns):
    annotated_areas: NDArray[np.float64]  # COCO's `area` field, which selects the size range
    is_crowd: NDArray[np.bool_]
    is_difficult: NDArray[np.bool_]

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], masks: ImageMasks | None = None) -> Self:
        rows = np.concatenate([_get_coco_rows(sample) for sample in samples])
        columns = cls(
            image_indices=_repeat_image_indices(samples),
            labels=np.concatenate([sample.labels for sample in samples]),
            boxes=convert(rows[:, :4], "xywh", "xyxy"),
            areas=rows[:, 2] * rows[:, 3],
            annotated_areas=rows[:, 4],
            is_crowd=np.concatenate([sample.crowd for sample in samples]),
            is_difficult=np.concatenate([sample.difficult for sample in samples]),
        )
        return columns if masks is None else columns.with_masks(list(chain.from_iterable(masks)))

    @property
    def is_evaluated(self) -> NDArray[np.bool_]:
        return ~(self.is_crowd | self.is_difficult)


@dataclass(frozen=True, kw_only=True)
class PredictionColumns(BoxColumns):
    scores: NDArray[np.float64]

    @classmethod
    def from_images(
        cls, samples: Sequence[Sample], predictions: Sequence[ScoredBoxes], masks: ImageMasks | None = None
    ) -> Self:
        """Concatenate per-image predictions, except those of a class that is not annotated in their image."""
        image_indices = _repeat_image_indices(predictions)
        labels = np.concatenate([image.labels for image in predictions])
        keep_mask = np.concatenate(
            [
                np.isin(image.labels, sample.unlabeled_classes, invert=True)
                if sample.unlabeled_classes
                else np.ones(len(image.labels), bool)
                for sample, image in zip(samples, predictions, strict=True)
            ]
        )
        xywh_boxes = _convert_to_xywh(np.concatenate([image.boxes for image in predictions]).compress(keep_mask, 0))
        columns = cls(
            image_indices=image_indices[keep_mask],
            labels=labels[keep_mask],
            boxes=convert(xywh_boxes, "xywh", "xyxy"),
            areas=xywh_boxes[:, 2] * xywh_boxes[:, 3],
            scores=np.concatenate([image.scores for image in predictions])[keep_mask],
        )
        return columns if masks is None else columns.with_masks(list(compress(chain.from_iterable(masks), keep_mask)))


def _repeat_image_indices(images: Sequence[Sample] | Sequence[ScoredBoxes]) -> Indices:
    return np.repeat(np.arange(len(images)), [len(image.labels) for image in images])


def _convert_to_xywh(boxes: Array) -> NDArray[np.float64]:
    # Rounding restores the exact widths that a results file stated, which decides an IoU that equals a threshold.
    return convert(boxes.astype(np.float64), "xyxy", "xywh").round(9)


def _get_coco_rows(sample: Sample) -> NDArray[np.float64]:
    """Return (G, 5): x, y, width, height and area."""
    if sample.coco_rows is not None:
        return sample.coco_rows
    xywh_boxes = _convert_to_xywh(sample.boxes)
    return np.column_stack([xywh_boxes, xywh_boxes[:, 2] * xywh_boxes[:, 3]])


def compute_pair_overlaps(
    predictions: PredictionColumns, ground_truth: GroundTruthColumns, prediction_indices: Indices, gt_indices: Indices
) -> NDArray[np.float64]:
    """Return the IoU of each pair of rows; for a crowd, the intersection over the prediction's area.

    The operations follow COCO's definition in order, so that an IoU at a threshold falls on the same side of it.
    Pairs with the same prediction must be adjacent.
    """
    prediction_areas = predictions.areas[prediction_indices]
    area_sums = prediction_areas + ground_truth.areas[gt_indices]
    if predictions.masks is None or ground_truth.masks is None:
        boxes = predictions.boxes.take(prediction_indices, 0)
        gt_boxes = ground_truth.boxes.take(gt_indices, 0)
        widths = np.minimum(boxes[:, 2], gt_boxes[:, 2]) - np.maximum(boxes[:, 0], gt_boxes[:, 0])
        heights = np.minimum(boxes[:, 3], gt_boxes[:, 3]) - np.maximum(boxes[:, 1], gt_boxes[:, 1])
        intersections = widths.clip(min=0) * heights.clip(min=0)
    else:
        mask_ious = _compute_pair_mask_ious(predictions.masks, ground_truth.masks, prediction_indices, gt_indices)
        intersections = np.rint(mask_ious * area_sums / (1 + mask_ious))  # exact, because it is a pixel count
    denominators = np.where(ground_truth.is_crowd[gt_indices], prediction_areas, area_sums - intersections)
    return np.divide(intersections, denominators, out=np.zeros(len(gt_indices)), where=denominators > 0)


def _compute_pair_mask_ious(
    masks: Sequence[Rle], gt_masks: Sequence[Rle], prediction_indices: Indices, gt_indices: Indices
) -> NDArray[np.float64]:
    starts = find_run_starts(prediction_indices)
    ious = [
        compute_mask_iou([masks[prediction_index]], [gt_masks[gt_index] for gt_index in candidates])[0]
        for prediction_index, candidates in zip(
            prediction_indices[starts], np.split(gt_indices, starts[1:]), strict=True
        )
    ]
    return np.concatenate(ious)
