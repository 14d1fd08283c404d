"""Building a dataset from in-memory images and boxes."""

import io
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from boxwright.data.archives import cache_image_bytes
from boxwright.data.dataset import UNSPLIT, Dataset, ObjectClass, Sample, normalize_split_name
from boxwright.errors import BoxwrightError
from boxwright.filesystem import require_existing_path
from boxwright.geometry import area
from boxwright.images.decoding import decode_image, read_image_header
from boxwright.images.sources import ImageSource


def dataset_from_arrays(
    images: Sequence[ImageSource],
    boxes: Sequence[ArrayLike],
    labels: Sequence[Sequence[str] | ArrayLike],
    names: Sequence[str] | None = None,
    splits: Sequence[str] | None = None,
) -> Dataset:
    """Build a dataset from one entry per image in each of `images`, `boxes`, `labels` and `splits`.

    An image is a path, a PIL image or an RGB uint8 array; the last two are saved in the cache directory. Its boxes
    are (N, 4) xyxy in pixels. Each of its N labels is a class name or an index into `names`.
    """
    if splits is None:
        splits = [UNSPLIT] * len(images)
    if not len(images) == len(boxes) == len(labels) == len(splits) > 0:
        raise BoxwrightError(
            "images, boxes, labels and splits must have the same nonzero length, "
            f"not {len(images)}, {len(boxes)}, {len(labels)} and {len(splits)}."
        )
    label_lists = [np.ravel(image_labels).tolist() for image_labels in labels]
    if names is None:
        names = list(map(str, sorted({label for image_labels in label_lists for label in image_labels})))
        label_lists = [list(map(str, image_labels)) for image_labels in label_lists]
    class_indices = {key: index for index, name in enumerate(names) for key in (index, name)}

    samples_by_split = defaultdict(list)
    for image_index, image_labels in enumerate(label_lists):
        image_boxes = np.asarray(boxes[image_index], np.float32)
        if image_boxes.size != 4 * len(image_labels):
            raise BoxwrightError(
                f"boxes[{image_index}] must have shape ({len(image_labels)}, 4), one box for each label, "
                f"not {image_boxes.shape}."
            )
        if not np.isfinite(image_boxes).all() or not (area(image_boxes.reshape(-1, 4)) > 0).all():
            raise BoxwrightError(f"boxes[{image_index}] must be finite, with x1 < x2 and y1 < y2.")
        for label in image_labels:
            if label not in class_indices:
                raise BoxwrightError(f"labels[{image_index}] contains {label!r}, which is no name or index of names.")
        path = _materialize_image(images[image_index], image_index)
        label_indices = [class_indices[label] for label in image_labels]
        sample = Sample.from_boxes(path, read_image_header(path).size, image_boxes, label_indices)
        samples_by_split[normalize_split_name(splits[image_index])].append(sample)
    classes = tuple(ObjectClass(name, index) for index, name in enumerate(names))
    return Dataset(Path("arrays"), "arrays", classes, dict(samples_by_split))


def _materialize_image(image: ImageSource, image_index: int) -> Path:
    if isinstance(image, str | os.PathLike):
        return require_existing_path(image)
    buffer = io.BytesIO()
    Image.fromarray(decode_image(image).pixels).save(buffer, "PNG", compress_level=1)
    # The held-out split is a hash of file names, so changing this name would prevent saved runs from resuming.
    return cache_image_bytes(buffer.getvalue(), f"picture{image_index}.png")
