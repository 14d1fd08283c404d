"""Attaching what the region-based families need beyond boxes: proposals and mask targets."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import Sample
from boxwright.data.masks import decode_mask
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.geometry.masks import crop_and_resize_mask
from boxwright.training.distributed.process_group import DistributedContext
from boxwright.training.loaders.sample import TrainingSample
from boxwright.validation import require_extra

log = logging.getLogger(__name__)

MASK_TARGET_SIZE = 56  # twice the predicted masks' size, so that a proposal on part of an object still has detail
DEFAULT_PROPOSAL_COUNT = 2000


def attach_proposals(
    samples: Sequence[TrainingSample],
    mode: str,
    proposal_count: int,
    distributed: DistributedContext,
    is_deadline_exceeded: Callable[[], bool],
) -> list[TrainingSample]:
    """Attach up to `proposal_count` selective search proposals to each sample.

    Samples that are not searched by the deadline are dropped, but the result always includes one with an object.
    """
    require_extra("regions", "numba", "sklearn")
    from boxwright.proposals.cache import load_or_compute_proposals

    def search_shard(shard: Sequence[Sample]) -> Iterator[NDArray[np.float32]]:
        return (boxes[:proposal_count].copy() for boxes in load_or_compute_proposals(shard, mode))

    first_annotated_index = next(index for index, sample in enumerate(samples) if len(sample.boxes))
    proposals = distributed.map_sharded(
        [sample.sample for sample in samples],
        search_shard,
        lambda index: index >= first_annotated_index and is_deadline_exceeded(),
    )
    if len(proposals) < len(samples):
        log.warning(
            "Training uses only %d of the %d images: there was no time to run selective search on more.",
            len(proposals),
            len(samples),
        )
    return [replace(sample, proposals=boxes) for sample, boxes in zip(samples, proposals, strict=False)]


def attach_mask_targets(samples: Sequence[TrainingSample]) -> list[TrainingSample]:
    """Attach each object's mask, resampled to span its box. An object without a mask gets zeros, and no mask loss."""
    mask_targets = [_compute_mask_targets(sample.sample) for sample in samples]
    if not any(masks.any() for masks in mask_targets):
        raise BoxwrightError(
            f"{format_parameter('masks', True)} needs COCO polygons or RLE, YOLO polygons or VOC's SegmentationObject, "
            "and the training data has none."
        )
    return [replace(sample, mask_targets=masks) for sample, masks in zip(samples, mask_targets, strict=True)]


def _compute_mask_targets(sample: Sample) -> NDArray[np.uint8]:
    masks = np.zeros((len(sample.boxes), MASK_TARGET_SIZE, MASK_TARGET_SIZE), np.uint8)
    for index, rle in enumerate(sample.encode_masks()):
        if rle:
            masks[index] = crop_and_resize_mask(decode_mask(rle), sample.boxes[index], MASK_TARGET_SIZE)
    return masks
