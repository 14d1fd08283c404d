"""Generating instance masks from boxes with a promptable segmentation model."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import msgspec
import numpy as np
from numpy.typing import NDArray

from boxwright.artifacts.card import HubFile
from boxwright.cache_paths import get_mask_cache_directory
from boxwright.data.dataset import Dataset, Sample
from boxwright.data.duplicates import compute_content_hash
from boxwright.data.mask_provenance import ModelLabeledMask
from boxwright.data.masks import PatchMaskSource, Rle, create_mask_source_array
from boxwright.filesystem import write_atomically
from boxwright.geometry import area, clip
from boxwright.images.decoding import Pixels, Window
from boxwright.progress import track_progress

# Maps an image, and (N, 4) xyxy boxes in fractions of its size, to N maps of mask logits that span the image.
type BoxSegmenter = Callable[[Pixels, NDArray[np.float32]], Iterable[NDArray[np.float32]]]

SAM_WEIGHTS = HubFile(
    repository="facebook/sam2.1-hiera-tiny",
    revision="de431c4043854a71d8101e17995dfe596bf101a5",
    filename="model.safetensors",
    sha256="48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
)
MIN_WINDOW_SIZE = 1024  # SAM's input size, in pixels
MAX_WINDOW_TO_BOX_RATIO = 32  # An object then spans at least 8 of the 256 cells of SAM's output.


def add_masks_from_boxes(dataset: Dataset, segmenter: BoxSegmenter) -> tuple[Dataset, list[str]]:
    """Give a model-labelled mask to each object that has none, except crowds. Return the dataset and warnings.

    The samples' sizes must be resolved. Each image's masks are cached, so an interrupted call resumes when repeated.
    """
    samples = dict.fromkeys(sample for split in dataset.splits.values() for sample in split)
    indices_by_sample = {sample: _find_objects_without_mask(sample) for sample in samples if sample.path.is_file()}
    pending_samples = [sample for sample, indices in indices_by_sample.items() if len(indices)]
    segmented_samples = {}
    empty_objects = set()
    for sample in track_progress(pending_samples, "Segmenting", len(pending_samples)):
        object_indices = indices_by_sample[sample]
        boxes = clip(sample.boxes[object_indices], sample.size)
        mask_sources = sample.segmentation_list
        for object_index, rle in zip(object_indices, _load_or_segment(sample, boxes, segmenter), strict=True):
            if rle is None:
                empty_objects.add((sample.path, object_index))
            else:
                mask_sources[object_index] = ModelLabeledMask(rle, SAM_WEIGHTS.repository)
        segmented_samples[sample] = replace(sample, segmentations=create_mask_source_array(mask_sources))
    warnings = []
    if empty_objects:
        warnings.append(f"{len(empty_objects)} objects have no mask, because the model found nothing in their boxes.")
    return dataset.map_samples(lambda sample: segmented_samples.get(sample, sample)), warnings


def _find_objects_without_mask(sample: Sample) -> NDArray[np.intp]:
    has_no_mask = np.array([rle is None for rle in sample.encode_masks()], bool)
    is_visible = area(clip(sample.boxes, sample.size)) > 0
    return np.flatnonzero(has_no_mask & is_visible & ~sample.crowd)


def _load_or_segment(sample: Sample, boxes: NDArray[np.float32], segmenter: BoxSegmenter) -> list[Rle | None]:
    cache_path = _get_cache_path(sample, boxes)
    with suppress(OSError, msgspec.DecodeError):  # The entry is missing or corrupt.
        return msgspec.json.decode(cache_path.read_bytes(), type=list[Rle | None])
    masks = _segment_image(sample, boxes, segmenter)
    write_atomically(cache_path, msgspec.json.encode(masks), durable=False)
    return masks


def _get_cache_path(sample: Sample, boxes: NDArray[np.float32]) -> Path:
    inputs = (SAM_WEIGHTS.sha256, compute_content_hash(sample.path), sample.imaging, sample.size, boxes.tolist())
    return get_mask_cache_directory() / f"{hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:32]}.json"


def _segment_image(sample: Sample, boxes: NDArray[np.float32], segmenter: BoxSegmenter) -> list[Rle | None]:
    image = sample.decode_image(max(sample.size))
    masks: list[Rle | None] = [None] * len(boxes)
    for window, box_indices in assign_boxes_to_windows(boxes, sample.size):
        crop = image.crop_to_window(window)
        relative_boxes = (boxes[box_indices] - np.tile(window[:2], 2)) / np.tile(crop.size, 2)
        logit_maps = segmenter(crop.pixels, relative_boxes.astype(np.float32))
        for box_index, logits in zip(box_indices, logit_maps, strict=True):
            masks[box_index] = _encode_mask_in_box(logits, window, boxes[box_index], sample.size)
    return masks


def assign_boxes_to_windows(
    boxes: NDArray[np.float32], image_size: tuple[int, int]
) -> Iterator[tuple[Window, NDArray[np.intp]]]:
    """Yield windows of the image and the indices of the boxes to segment in each. The (N, 4) boxes must be clipped.

    The window is the whole image, unless a box would be too small after downscaling that to the model's input.
    """
    box_sizes = (boxes[:, 2:] - boxes[:, :2]).max(1)
    is_pending = np.ones(len(boxes), bool)
    for index in np.argsort(box_sizes):
        if not is_pending[index]:
            continue
        window_size = np.minimum(max(MIN_WINDOW_SIZE, int(MAX_WINDOW_TO_BOX_RATIO * box_sizes[index])), image_size)
        centered_origin = ((boxes[index, :2] + boxes[index, 2:] - window_size) / 2).astype(int)
        origin = centered_origin.clip(0, image_size - window_size)
        far_corner = origin + window_size
        is_inside = (boxes[:, :2] >= origin).all(1) & (boxes[:, 2:] <= far_corner).all(1)
        yield (*origin.tolist(), *far_corner.tolist()), np.flatnonzero(is_pending & is_inside)
        is_pending &= ~is_inside


def _encode_mask_in_box(
    logits: NDArray[np.float32], window: Window, box: NDArray[np.float32], image_size: tuple[int, int]
) -> Rle | None:
    """Upsample `logits`, which span `window`, only inside `box`. Return None if the mask is empty there."""
    origin = np.floor(box[:2]).astype(int)
    patch_size = np.ceil(box[2:]).astype(int) - origin
    scale = np.divide(logits.shape[::-1], np.subtract(window[2:], window[:2]))
    offset = (origin - window[:2] + 0.5) * scale - 0.5  # Both grids have their values at pixel centers.
    patch_to_logits = np.column_stack([np.diag(scale), offset])
    patch = cv2.warpAffine(
        logits,
        patch_to_logits,
        patch_size.tolist(),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    if patch.max() <= 0:
        return None
    left, top = origin.tolist()
    return PatchMaskSource(left, top, lambda: patch)(image_size)
