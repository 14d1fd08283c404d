"""Writing a dataset in a label format."""

from collections.abc import Callable
from pathlib import Path

from boxwright.data.dataset import Dataset
from boxwright.data.writers.base import WriterContext
from boxwright.data.writers.coco import write_coco
from boxwright.data.writers.cvat import write_cvat
from boxwright.data.writers.label_studio import write_label_studio
from boxwright.data.writers.labelme import write_labelme
from boxwright.data.writers.voc import write_voc
from boxwright.data.writers.yolo import write_yolo
from boxwright.images.decoding import read_image_header
from boxwright.images.orientation import Orientation

WRITERS: dict[str, Callable[[WriterContext], None]] = {
    "coco": write_coco,
    "voc": write_voc,
    "yolo": write_yolo,
    "cvat": write_cvat,
    "labelme": write_labelme,
    "label-studio": write_label_studio,
}


def write_dataset(dataset: Dataset, format_name: str, directory: Path, *, masks: bool = False) -> list[str]:
    """Write labels and copies of the images into an empty directory. Return warnings about what was not preserved.

    The samples' sizes must be resolved. `masks` selects polygons in formats that store either a box or a polygon.
    """
    context = WriterContext(dataset, directory, masks)
    samples = dataset.samples
    existing_samples = [sample for sample in samples if sample.path.is_file()]
    warnings = context.conversion_warnings
    warnings["images were renamed, to make their names unique and portable"] = sum(
        path.name != name for path, name in context.image_names.items()
    )
    warnings["images are missing, so only their labels were written"] = len(samples) - len(existing_samples)
    warnings["images have an EXIF orientation, which other programs must apply for the boxes to fit"] = sum(
        read_image_header(sample.path, sample.imaging.page).orientation != Orientation() for sample in existing_samples
    )
    warnings["images come from a dataset that lacks some classes, which other programs will treat as background"] = sum(
        bool(sample.unlabeled_classes) for sample in samples
    )
    WRITERS[format_name](context)
    return [f"{count} {description}." for description, count in warnings.items() if count]
