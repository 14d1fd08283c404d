"""Prediction files: COCO results, and the JSON Lines output of `predict`."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from boxwright.data.category_numbering import MAX_EVIDENCE_PREDICTIONS, infer_category_numbering, match_best_predictions
from boxwright.data.dataset import ObjectClass, Sample
from boxwright.data.masks import CocoMaskSource, Rle, compute_mask_box
from boxwright.data.parsing import (
    JSON_ERRORS,
    IdLookup,
    decode_json,
    decode_json_chunks,
    read_bytes,
    read_file_prefix,
    stack_boxes,
)
from boxwright.data.path_names import parse_portable_path
from boxwright.data.prediction_images import ImageReference, match_image_references
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list
from boxwright.filesystem import escape_surrogates
from boxwright.geometry import convert
from boxwright.geometry.arrays import Indices
from boxwright.geometry.suppression import ScoredBoxes

log = logging.getLogger(__name__)

type Box = tuple[float, float, float, float]

FORMAT_NAME = "COCO results or JSON output of predict"
MISSING_BOX = (np.nan, np.nan, np.nan, np.nan)
MIN_MATCHED_FRACTION = 0.05  # of the highest-scoring COCO results; fewer suggests that they are for other images
# A file name that is not UTF-8 is written with lone surrogates, which msgspec rejects. They are decoded as private-use
# characters and then restored.
LONE_SURROGATE_ESCAPE = re.compile(rb"\\udc(?<!\\ud[89ab]..\\udc)(?=[89a-f][0-9a-f])")
RESTORED_SURROGATES = {0xF700 + byte: 0xDC00 + byte for byte in range(0x80, 0x100)}


class _CocoResult(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: Annotated[int, msgspec.Meta(ge=-(2**63), lt=2**63 - 1)]
    score: float
    bbox: Box = MISSING_BOX


class _NamedCocoResult(msgspec.Struct):
    file_name: str | None = None  # Ultralytics adds it.


class _Detection(msgspec.Struct, gc=False):
    label: str
    score: float
    box: Box


class _ImageRecord(msgspec.Struct):
    image: str
    detections: list[msgspec.Raw]
    width: int = 0
    height: int = 0


@dataclass(frozen=True, kw_only=True)
class _Rows:
    """All detections in a file. An image or class that the dataset lacks has the index -1."""

    raw_records: list[msgspec.Raw]
    image_indices: Indices
    labels: Indices
    boxes: NDArray[np.float64]
    scores: NDArray[np.float64]


class PredictionFile(NamedTuple):
    predictions: list[ScoredBoxes]  # for each sample
    masks: list[list[Rle]] | None
    missing_image_count: int = 0  # images with objects that COCO results never mention
    category_numbering: str | None = None  # if it is not the dataset's


def is_coco_results(path: Path) -> bool:
    """Return whether the file is a JSON array instead of JSON Lines."""
    return read_file_prefix(path).startswith(b"[")


def read_predictions(
    path: Path, samples: Sequence[Sample], classes: Sequence[ObjectClass], *, include_masks: bool = False
) -> PredictionFile:
    """Read each sample's predictions, in file order."""
    category_numbering = None
    missing_image_count = 0
    if is_coco_results(path):
        rows, category_numbering = _read_coco_results(path, samples, classes)
        missing_image_count = _count_missing_images(path, rows, samples)
    else:
        rows = _read_json_lines(path, samples, classes)
    if not np.isfinite(rows.scores).all():
        raise BoxwrightError(f"{path} has the score {rows.scores[~np.isfinite(rows.scores)][0]}, which is not finite.")
    order = np.flatnonzero((rows.image_indices >= 0) & (rows.labels >= 0))
    order = order[np.argsort(rows.image_indices[order], kind="stable")]
    offsets = np.searchsorted(rows.image_indices[order], np.arange(len(samples) + 1)).tolist()
    spans = [slice(start, stop) for start, stop in pairwise(offsets)]
    boxes = rows.boxes.take(order, 0)
    scores = rows.scores[order]
    labels = rows.labels[order]
    predictions = [ScoredBoxes(boxes[span], scores[span], labels[span]) for span in spans]
    masks = None
    if include_masks:
        masks = [[_read_mask(path, rows, index, samples) for index in order[span].tolist()] for span in spans]
    return PredictionFile(predictions, masks, missing_image_count, category_numbering)


def _read_mask(path: Path, rows: _Rows, index: int, samples: Sequence[Sample]) -> Rle:
    sample = samples[rows.image_indices[index]]
    mask = CocoMaskSource(path, rows.raw_records[index])(sample.size)
    if mask is None:
        missing_fields = "a box or a mask" if np.isnan(rows.boxes[index, 0]) else "a mask"
        raise BoxwrightError(f"{path} has a detection without {missing_fields} for the image {sample.path.name}.")
    return mask


def _stack_field(records: Sequence[object], field: str, dtype: type[np.generic]) -> NDArray[Any]:
    return np.fromiter(map(attrgetter(field), records), dtype, len(records))


def _report_unknown_images(path: Path, unknown_images: Sequence[str], *, has_known_images: bool) -> None:
    if not unknown_images:
        return
    examples = format_truncated_list(unknown_images)
    if not has_known_images:
        raise BoxwrightError(
            f"{path} is for other images ({examples}) than those being evaluated. "
            f"Check the dataset and {format_parameter('split')}."
        )
    log.warning(
        "Ignored the predictions in %s for %d images outside the split: %s", path, len(unknown_images), examples
    )


def _report_unknown_classes(path: Path, rows: _Rows, unknown_classes: Sequence[object]) -> None:
    if not unknown_classes:
        return
    examples = format_truncated_list(unknown_classes)
    if not ((rows.image_indices >= 0) & (rows.labels >= 0)).any():
        raise BoxwrightError(f"{path} has none of the dataset's classes, only {examples}.")
    log.warning("Ignored the predictions in %s of classes that the dataset lacks: %s", path, examples)


def _get_result_id(sample: Sample) -> int | str:
    """Return COCO's image id, or the file stem for a dataset in another format."""
    return escape_surrogates(sample.path.stem) if sample.id is None else sample.id


def _read_coco_results(
    path: Path, samples: Sequence[Sample], classes: Sequence[ObjectClass]
) -> tuple[_Rows, str | None]:
    """Return the rows, and a description of their category numbering if it is not the dataset's."""
    image_lookup = IdLookup((_get_result_id(sample), index) for index, sample in enumerate(samples))
    if len(image_lookup) < len(samples):
        raise BoxwrightError(
            f"Cannot match {path} to the images, because the {len(samples)} images have only {len(image_lookup)} "
            f"distinct ids. Choose a single {format_parameter('split')}."
        )
    raw_records = decode_json(read_bytes(path), list[msgspec.Raw], path, FORMAT_NAME)
    chunks = (
        (
            image_lookup.map_field(records, "image_id"),
            _stack_field(records, "category_id", np.int64),
            convert(stack_boxes(records, "bbox"), "xywh", "xyxy"),
            _stack_field(records, "score", np.float64),
        )
        for records in decode_json_chunks(raw_records, _CocoResult, path, FORMAT_NAME)
    )
    image_indices, category_ids, boxes, scores = map(np.concatenate, zip(*chunks, strict=True))
    _report_unknown_images(path, image_lookup.unknown_ids, has_known_images=bool((image_indices >= 0).any()))
    rows = _Rows(raw_records=raw_records, image_indices=image_indices, labels=category_ids, boxes=boxes, scores=scores)
    _require_matching_file_names(path, rows, samples)
    for index in np.flatnonzero((image_indices >= 0) & np.isnan(boxes[:, 0])).tolist():
        boxes[index] = convert(compute_mask_box(_read_mask(path, rows, index, samples)), "xywh", "xyxy")

    matched_indices, gt_labels = match_best_predictions(samples, image_indices, boxes, scores)
    _check_matched_fraction(path, rows, samples, len(matched_indices))
    numbering = infer_category_numbering(path, classes, category_ids, category_ids[matched_indices], gt_labels)
    rows = replace(rows, labels=numbering.map_ids(category_ids))
    _report_unknown_classes(path, rows, np.unique(category_ids[rows.labels < 0]).tolist())
    return rows, numbering.description


def _require_matching_file_names(path: Path, rows: _Rows, samples: Sequence[Sample]) -> None:
    """Reject results for another split or dataset that reuses the image ids, if they state their file names."""
    for image_index, row_index in zip(*np.unique(rows.image_indices, return_index=True), strict=True):
        file_name = decode_json(bytes(rows.raw_records[row_index]), _NamedCocoResult, path, FORMAT_NAME).file_name
        sample = samples[image_index]
        if image_index < 0 or not file_name or sample.id is None:
            continue
        if parse_portable_path(file_name).stem.casefold() != sample.path.stem.casefold():
            raise BoxwrightError(
                f"{path} is for other images: its image_id {sample.id} is {file_name}, but the dataset's is "
                f"{sample.path.name}. Check the dataset and {format_parameter('split')}."
            )


def _check_matched_fraction(path: Path, rows: _Rows, samples: Sequence[Sample], matched_count: int) -> None:
    """Warn if the results barely overlap the objects, the only sign of other images that have the same ids."""
    object_count = sum(len(sample.boxes) for sample in samples)
    possible_count = min(object_count, int((rows.image_indices >= 0).sum()), MAX_EVIDENCE_PREDICTIONS)
    if matched_count < MIN_MATCHED_FRACTION * possible_count:
        log.warning(
            "Only %d of the highest-scoring boxes in %s match an object of any class. The file may be for other "
            "images with the same ids, or its boxes may not be [x, y, width, height] in pixels.",
            matched_count,
            path,
        )


def _count_missing_images(path: Path, rows: _Rows, samples: Sequence[Sample]) -> int:
    """Warn about images with objects but no results. The format cannot tell whether the model processed them."""
    unmentioned = np.setdiff1d(np.arange(len(samples)), rows.image_indices).tolist()
    missing_names = [samples[index].path.name for index in unmentioned if samples[index].is_evaluated.any()]
    if missing_names:
        log.warning(
            "%s has no predictions for %d of the %d images (%s), so their objects count as false negatives. "
            "If the file is incomplete, the metrics are too low.",
            path,
            len(missing_names),
            len(samples),
            format_truncated_list(missing_names),
        )
    return len(missing_names)


def _read_json_lines(path: Path, samples: Sequence[Sample], classes: Sequence[ObjectClass]) -> _Rows:
    try:
        records = msgspec.json.Decoder(_ImageRecord).decode_lines(
            LONE_SURROGATE_ESCAPE.sub(rb"\\uf7", read_bytes(path))
        )
    except JSON_ERRORS as error:
        raise BoxwrightError(f"{path} is not valid {FORMAT_NAME}: {error}.") from error
    detections_by_image = [record.detections for record in _select_sample_records(path, records, samples)]
    raw_records = [detection for detections in detections_by_image for detection in detections]
    label_lookup = IdLookup((category.name, label) for label, category in enumerate(classes))
    chunks = (
        (
            label_lookup.map_field(detections, "label"),
            stack_boxes(detections, "box"),
            _stack_field(detections, "score", np.float64),
        )
        for detections in decode_json_chunks(raw_records, _Detection, path, FORMAT_NAME)
    )
    labels, boxes, scores = map(np.concatenate, zip(*chunks, strict=True))
    image_indices = np.repeat(np.arange(len(samples)), list(map(len, detections_by_image)))
    rows = _Rows(raw_records=raw_records, image_indices=image_indices, labels=labels, boxes=boxes, scores=scores)
    _report_unknown_classes(path, rows, sorted(label_lookup.unknown_ids))
    return rows


def _select_sample_records(
    path: Path, records: Sequence[_ImageRecord], samples: Sequence[Sample]
) -> list[_ImageRecord]:
    """Return each sample's record. `predict` writes one for every image, so a missing one means a partial file."""
    references = [
        ImageReference(record.image.translate(RESTORED_SURROGATES), (record.width, record.height)) for record in records
    ]
    matches = match_image_references(path, references, samples)
    matched_indices = {index for indices in matches.values() for index in indices}
    unknown_images = [reference.path for index, reference in enumerate(references) if index not in matched_indices]
    _report_unknown_images(path, unknown_images, has_known_images=bool(matches))
    missing_paths = [sample.path for index, sample in enumerate(samples) if index not in matches]
    if missing_paths:
        raise BoxwrightError(
            f"{path} is incomplete: it has no line for {len(missing_paths)} of the {len(samples)} images "
            f"({format_truncated_list(missing_paths)}). "
            f"Run predict on all of them, or check {format_parameter('split')}."
        )
    for sample_index, (first_index, *other_indices) in matches.items():
        if any(records[index].detections != records[first_index].detections for index in other_indices):
            raise BoxwrightError(
                f"{path} has {len(other_indices) + 1} lines with different detections for "
                f"{samples[sample_index].path}. Keep one line for each image."
            )
    return [records[matches[index][0]] for index in range(len(samples))]


def encode_coco_results(
    samples: Sequence[Sample],
    predictions: Sequence[ScoredBoxes],
    masks: Sequence[Sequence[Rle]] | None,
    classes: Sequence[ObjectClass],
) -> bytes:
    """Return a COCO results file with the dataset's own image and category ids."""
    records = []
    for image_index, (sample, image) in enumerate(zip(samples, predictions, strict=True)):
        image_id = _get_result_id(sample)
        xywh_boxes = convert(image.boxes.astype(float), "xyxy", "xywh").round(3).tolist()
        scores = image.scores.tolist()
        for index, label in enumerate(image.labels.tolist()):
            category_id = classes[label].id
            if category_id < 0:  # The split's annotation file lacks this class.
                continue
            record = {
                "image_id": image_id,
                "category_id": category_id,
                "bbox": xywh_boxes[index],
                "score": scores[index],
            }
            if masks:
                record["segmentation"] = masks[image_index][index]
            records.append(record)
    return msgspec.json.encode(records)
