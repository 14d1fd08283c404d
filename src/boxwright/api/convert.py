"""`boxwright.convert`"""

import logging
from pathlib import Path
from typing import Any

from boxwright.data.dataset import Dataset
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.data.loading import DatasetSources, read_dataset
from boxwright.data.mask_provenance import write_mask_provenance
from boxwright.data.review_status import create_review_marker, list_unreviewed_images, write_review_marker
from boxwright.data.writers import WRITERS, write_dataset
from boxwright.data.writers.base import assign_image_names
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.filesystem import StrPath, create_directory_atomically, require_empty_directory, require_outside_inputs
from boxwright.labeling.box_masks import SAM_WEIGHTS, BoxSegmenter, add_masks_from_boxes
from boxwright.validation import require_choice, require_extra

log = logging.getLogger(__name__)


def convert(
    data: DatasetSources,
    to: str,
    out: StrPath,
    *,
    masks: bool = False,
    masks_from_boxes: bool = False,
    device: str | None = None,
    **dataset_options: Any,
) -> list[str]:
    """Write a dataset and its images into a new or empty directory. Return warnings about what was not preserved.

    `masks` writes polygons instead of boxes in YOLO, CVAT and LabelMe. `masks_from_boxes` implies it, and gives each
    object without a mask a model-labelled one from SAM 2.1, which runs on `device`. Further arguments are those of
    `read_dataset`.
    """
    format_name = to.lower()
    output_directory = Path(out)
    require_choice("to", format_name, WRITERS)
    if masks_from_boxes and format_name == "label-studio":
        raise BoxwrightError(
            f"{format_parameter('to', to)} stores no masks. "
            f"Choose another format for {format_parameter('masks_from_boxes', True)}."
        )
    if device and not masks_from_boxes:
        raise BoxwrightError(
            f"{format_parameter('device', device)} requires {format_parameter('masks_from_boxes', True)}."
        )
    dataset = read_dataset(data, **dataset_options)
    require_outside_inputs(output_directory, dataset.input_paths)

    # Segmenting can take hours, so no staging directory exists meanwhile: a killed process would leave it behind.
    require_empty_directory(output_directory)
    dataset = _resolve_available_sizes(dataset)
    warnings: list[str] = []
    if masks_from_boxes:
        dataset, warnings = add_masks_from_boxes(dataset, _load_segmenter(device))
    with create_directory_atomically(output_directory) as staging_directory:
        warnings += write_dataset(dataset, format_name, staging_directory, masks=masks or masks_from_boxes)
        image_names = assign_image_names(dataset)
        write_mask_provenance(staging_directory, dataset, image_names)
        unreviewed_names = [image_names[path] for path in list_unreviewed_images(dataset) if path in image_names]
        if unreviewed_names:
            written_dataset = read_dataset(staging_directory, format=format_name, lenient=True)
            write_review_marker(staging_directory, create_review_marker(written_dataset, unreviewed_names, "a model"))
    for warning in warnings:
        log.warning(warning)
    return warnings


def _load_segmenter(device_name: str | None) -> BoxSegmenter:
    require_extra("import", "torch", "transformers")
    from boxwright.models.sam import SamSegmenter
    from boxwright.training.devices.selection import has_fast_bfloat16, select_device

    device = select_device(device_name)
    return SamSegmenter(SAM_WEIGHTS, device, bfloat16=has_fast_bfloat16(device))


def _resolve_available_sizes(dataset: Dataset) -> Dataset:
    """Resolve image sizes. An image may be missing if its labels declare its size."""
    samples = list(dict.fromkeys(sample for split in dataset.splits.values() for sample in split))
    allow_missing = all(min(sample.size) > 0 or sample.path.is_file() for sample in samples)
    resolved_samples = dict(zip(samples, resolve_image_sizes(samples, allow_missing=allow_missing), strict=True))
    return dataset.map_samples(resolved_samples.__getitem__)
