"""Reconciling samples with their image files: true size, EXIF orientation and intensity range.

An image whose EXIF orientation transposes it has two coordinate frames: that of the stored pixels, and the upright
one. Labeling tools differ in which they use, and none records its choice.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from boxwright.data.dataset import Problem, ProblemType, Sample, log_problems
from boxwright.data.masks import Size, create_mask_source_array, orient_mask
from boxwright.errors import BoxwrightError, format_parameter, format_truncated_list
from boxwright.geometry import Placement
from boxwright.images.decoding import read_image_header, sample_intensities
from boxwright.images.orientation import ImageHeader

SIZE_MISMATCH = ProblemType(
    "image-size-mismatch", "images are not the size that their labels declare; boxes are read as pixels of the image"
)
BOXES_ROTATED = ProblemType(
    "exif-boxes-rotated", "images were labeled without their EXIF orientation; their boxes are rotated to match it"
)
BOXES_UPRIGHT = ProblemType(
    "exif-boxes-upright", "images declare their size before EXIF orientation, but their boxes are upright and are kept"
)
FRAME_AMBIGUOUS = ProblemType(
    "exif-frame-ambiguous",
    "images have an EXIF orientation that keeps their size, and may also have been labeled without it",
)

MAX_OVERHANG_FRACTION = 0.03  # of the image's width or height, for a box that still fits a coordinate frame
MAX_SAMPLED_IMAGES = 48
CLIPPED_FRACTION = 1e-4  # at each end of the range, so that a hot pixel does not darken every image


def try_read_image_header(path: Path) -> ImageHeader | None:
    """Return None for a missing or unreadable image, which is reported when its pixels are needed."""
    try:
        return read_image_header(path)
    except BoxwrightError:
        return None


def fits_only_transposed(far_corners: ArrayLike, sizes: ArrayLike) -> NDArray[np.bool_]:
    """Test whether points lie outside an image, but inside it once its width and height are exchanged.

    `far_corners` is (..., 2): the largest x and y of some boxes. `sizes` is (..., 2): width and height.
    """
    limits = np.multiply(sizes, 1 + MAX_OVERHANG_FRACTION)
    return np.greater(far_corners, limits).any(-1) & np.less_equal(far_corners, limits[..., ::-1]).all(-1)


def boxes_fit_only_transposed(boxes: ArrayLike, size: Size) -> bool:
    """Apply `fits_only_transposed` to all the (N, 4) xyxy boxes of one image."""
    far_corner = np.reshape(boxes, (-1, 4))[:, 2:].max(0, initial=0)
    return bool(fits_only_transposed(far_corner, size))


def is_stored_size(size: Size, header: ImageHeader | None) -> bool:
    """Test whether `size` is the image's size before its EXIF orientation, and differs from the upright size."""
    return header is not None and header.orientation.transpose and header.size != size == header.size[::-1]


def infer_label_frame_size(boxes: ArrayLike, header: ImageHeader) -> Size:
    """For labels that declare no size: return the stored size if the boxes fit only that, or else the upright size."""
    if header.orientation.transpose and boxes_fit_only_transposed(boxes, header.size):
        return header.size[::-1]
    return header.size


def resolve_image_size(sample: Sample) -> tuple[Sample, list[Problem]]:
    """Return the sample with its image's upright size, and boxes and masks in the upright frame."""
    header = read_image_header(sample.path, sample.imaging.page)
    if sample.size == header.size:
        return sample, []
    label_path = sample.label_path or sample.path
    frame_size = sample.size if min(sample.size) > 0 else infer_label_frame_size(sample.boxes, header)
    problems = []
    if is_stored_size(frame_size, header):
        if len(sample.boxes):
            message = (
                f"The boxes of {sample.path.name} refer to its stored {frame_size[0]}×{frame_size[1]} pixels, "
                "so they are rotated by its EXIF orientation."
            )
            problems.append(Problem(BOXES_ROTATED, label_path, message))
        return _rotate_to_upright(sample, header), problems
    if frame_size != header.size:
        message = "{} is declared as {}×{}, but is {}×{}.".format(sample.path.name, *frame_size, *header.size)
        problems.append(Problem(SIZE_MISMATCH, label_path, message))
    return replace(sample, size=header.size), problems


def resolve_image_sizes(samples: Sequence[Sample], *, allow_missing: bool = False) -> list[Sample]:
    """Apply `resolve_image_size` to every sample and log the problems.

    An unreadable image is an error. So is a missing one, unless `allow_missing` returns its sample unchanged.
    """
    missing_paths = {sample.path for sample in samples if not sample.path.is_file()}
    if missing_paths and not allow_missing:
        raise BoxwrightError(
            f"{len(missing_paths)} labeled images are missing: {format_truncated_list(sorted(missing_paths))}. "
            f"Name their directory with {format_parameter('images')}."
        )
    resolved_samples = []
    problems = []
    for sample in samples:
        resolved_sample, sample_problems = (sample, []) if sample.path in missing_paths else resolve_image_size(sample)
        resolved_samples.append(resolved_sample)
        problems += sample_problems
    log_problems([*problems, *find_ambiguous_frames(samples, problems)])
    return resolved_samples


def find_ambiguous_frames(samples: Sequence[Sample], problems: Sequence[Problem]) -> list[Problem]:
    """If `problems` show that the labeling tool ignores EXIF, report the oriented images whose size cannot show it."""
    if not any(problem.problem_type == BOXES_ROTATED for problem in problems):
        return []
    ambiguous_problems = []
    for sample in samples:
        header = try_read_image_header(sample.path) if len(sample.boxes) else None
        if header and any(header.orientation) and not is_stored_size(header.size[::-1], header):
            message = f"The boxes of {sample.path.name} are read as upright, unlike those of other images."
            ambiguous_problems.append(Problem(FRAME_AMBIGUOUS, sample.path, message))
    return ambiguous_problems


def _rotate_to_upright(sample: Sample, header: ImageHeader) -> Sample:
    """Apply a transposing EXIF orientation to the boxes and masks."""
    width, height = header.size
    orientation = header.orientation
    scale_x, offset_x = (-1, width) if orientation.flip_horizontal else (1, 0)
    scale_y, offset_y = (-1, height) if orientation.flip_vertical else (1, 0)
    transposed_boxes = sample.boxes[:, [1, 0, 3, 2]]
    boxes = Placement((scale_x, scale_y), (offset_x, offset_y)).to_view(transposed_boxes)
    segmentations = sample.segmentations
    if segmentations is not None:
        segmentations = create_mask_source_array(
            source and partial(orient_mask, source, orientation) for source in segmentations
        )
    return replace(sample, size=header.size, boxes=boxes, segmentations=segmentations, coco_rows=None)


def estimate_intensity_range(samples: Sequence[Sample]) -> tuple[float, float] | None:
    """Estimate one (black, white) level for all images of over 8 bits, from up to `MAX_SAMPLED_IMAGES` images.

    Returns None if none of the sampled images has over 8 bits.
    """
    quantiles = []
    for sample in samples[:: len(samples) // MAX_SAMPLED_IMAGES + 1]:
        values = sample_intensities(sample.path, sample.imaging)
        if values.size:
            quantiles += np.quantile(values, [CLIPPED_FRACTION, 1 - CLIPPED_FRACTION], method="nearest").tolist()
    if not quantiles or min(quantiles) == max(quantiles):
        return None
    return float(min(quantiles)), float(max(quantiles))
