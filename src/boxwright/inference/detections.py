"""The result of a detector on one image."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.geometry.masks import build_instance_map, paste_masks
from boxwright.images.decode_options import DEFAULT_DECODE_OPTIONS, DecodeOptions
from boxwright.images.decoding import ChannelOrder, Pixels, decode_image, decode_to_pillow_image
from boxwright.images.drawing import draw_boxes, draw_instance_masks
from boxwright.images.sources import ImageSource
from boxwright.images.video import read_frame
from boxwright.inference.outputs.csv_files import generate_detection_rows
from boxwright.inference.retained_images import RetainedImage

# The arrays with one row per detection, or None. Indexing, concatenation and serialization follow this tuple.
PER_DETECTION_FIELDS = ("boxes", "scores", "labels", "roi_masks", "track_ids")
PANDAS_DTYPES = {"image": "string", "frame": "Int64", "label": "string"}  # The other CSV columns are float64.
NOTEBOOK_IMAGE_SIZE = 1000


class ClassNames(list[str]):
    """A list of class names. Comparing it with a string gives a boolean mask, as an array of strings would."""

    def __eq__(self, other: object) -> Any:
        return np.array([name == other for name in self], bool) if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(frozen=True, eq=False)
class Detections:
    """The detections in one image, by descending score."""

    boxes: NDArray[np.float32]  # (K, 4): x1, y1, x2, y2 in pixels of the upright original
    scores: NDArray[np.float32]  # (K,)
    labels: NDArray[np.int64]  # (K,): indices into `classes`
    classes: tuple[str, ...] = field(repr=False)
    width: int
    height: int
    image: str | None = None  # the path of the image or video file, or the name of a live source
    roi_masks: NDArray[np.float32] | None = field(default=None, repr=False)  # (K, m, m), each spanning its box
    # (C,), from a sliding-window model: each class's highest score at any position and scale
    class_scores: NDArray[np.float32] | None = field(default=None, repr=False)
    imaging: DecodeOptions = field(default=DEFAULT_DECODE_OPTIONS, repr=False)  # how the image was decoded
    frame: int | None = None  # index in a video, from 0
    time: float | None = None  # in seconds
    channel_order: ChannelOrder = field(default="rgb", repr=False)  # of the source array, and of one passed to `draw`
    track_ids: NDArray[np.int64] | None = None  # (K,), from 1; set by a `Tracker`
    _retained_image: RetainedImage | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> Detections:
        """Select by an integer, a slice, indices or a boolean mask: `detections[detections.scores > 0.8]`."""
        indices = np.atleast_1d(np.arange(len(self))[index])
        if indices.ndim > 1:  # NumPy reads a scalar boolean, or None, as a new axis.
            raise BoxwrightError(
                f"Detections cannot be indexed with {index!r}. "
                f"Use an integer, a slice, indices or a boolean mask of length {len(self)}."
            )
        return replace(self, **{name: array[indices] for name, array in self._get_arrays().items()})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_retained_image": None}

    def _get_arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PER_DETECTION_FIELDS if getattr(self, name) is not None}

    @staticmethod
    def concatenate(parts: Sequence[Detections]) -> Detections:
        """Join the detections of one model in order, without sorting. Image-level fields come from the last part."""
        # An empty part does not know the mask resolution.
        nonempty_parts = [part for part in parts if len(part)] or parts[-1:]
        names = parts[-1]._get_arrays()
        arrays: Any = {name: np.concatenate([getattr(part, name) for part in nonempty_parts]) for name in names}
        return replace(parts[-1], **arrays)

    def to_record(self) -> dict[str, Any]:
        """Return the arrays, classes and size, to send to another process. `from_record` restores them."""
        return {**self._get_arrays(), "classes": self.classes, "width": self.width, "height": self.height}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Detections:
        """Restore the result of `to_record`, in which serialization may have turned `classes` into a list."""
        return replace(cls(**record), classes=tuple(record["classes"]))

    @property
    def names(self) -> ClassNames:
        """The class name of each detection. `detections[detections.names == "car"]` selects one class."""
        return ClassNames(self.classes[label] for label in self.labels)

    @cached_property
    def masks(self) -> NDArray[np.bool_] | None:
        """(K, height, width), or None for a model without masks. Computed on first use, since they can be large."""
        return None if self.roi_masks is None else paste_masks(self.roi_masks, self.boxes, (self.width, self.height))

    def object_map(self) -> NDArray[np.int32]:
        """Return (height, width): each pixel's detection index, or -1. Where masks overlap, the higher score wins."""
        return build_instance_map(self._require_roi_masks(), self.boxes, (self.width, self.height))

    def class_map(self) -> NDArray[np.int32]:
        """Return (height, width): each pixel's label, or -1."""
        return np.append(self.labels, -1).astype(np.int32)[self.object_map()]

    def encode_masks(self) -> list[dict[str, Any]]:
        """Return each mask as COCO RLE."""
        from boxwright.data.masks import encode_mask  # Its library would slow down every prediction's startup.

        return [
            encode_mask(paste_masks(roi_mask[None], box[None], (self.width, self.height))[0])
            for roi_mask, box in zip(self._require_roi_masks(), self.boxes, strict=True)
        ]

    def _require_roi_masks(self) -> NDArray[np.float32]:
        if self.roi_masks is None:
            raise BoxwrightError(
                "This model has no masks. "
                f"Train one with {format_parameter('family', 'faster-rcnn')} and {format_parameter('masks', True)}."
            )
        return self.roi_masks

    def summary(self) -> str:
        """Return the count of each class, as in "2 cat, 1 dog"."""
        return ", ".join(f"{count} {name}" for name, count in Counter(self.names).most_common()) or "nothing found"

    def to_json(self) -> dict[str, Any]:
        """Return the object that the `predict` command prints as JSON."""
        boxes = self.boxes.astype(float).round(2).tolist()
        scores = self.scores.astype(float).round(5).tolist()
        records: list[dict[str, Any]] = [
            {"label": name, "score": score, "box": box}
            for name, score, box in zip(self.names, scores, boxes, strict=True)
        ]
        if self.roi_masks is not None:
            for record, mask in zip(records, self.encode_masks(), strict=True):
                record["mask"] = mask
        if self.track_ids is not None:
            for record, track_id in zip(records, self.track_ids.tolist(), strict=True):
                record["track_id"] = track_id
        result: dict[str, Any] = {
            "image": self.image,
            "width": self.width,
            "height": self.height,
            "detections": records,
        }
        if self.frame is not None:
            result |= {"frame": self.frame, "time": round(self.time or 0, 4)}
        if self.class_scores is not None:
            class_scores = self.class_scores.astype(float).round(5).tolist()
            result["class_scores"] = dict(zip(self.classes, class_scores, strict=True))
        return result

    def to_pandas(self) -> Any:
        """Return a DataFrame with the columns of `detections.csv`, and any `track_id`. Its dtypes are fixed."""
        pandas = _import_optional_package("pandas")
        columns, *rows = generate_detection_rows([replace(self, roi_masks=None).to_json()])
        dtypes = dict.fromkeys(columns, "float64") | PANDAS_DTYPES
        table = pandas.DataFrame(rows, columns=columns).astype(dtypes)
        return table if self.track_ids is None else table.assign(track_id=self.track_ids)

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, with the class names in `data["class_name"]`."""
        return _import_optional_package("supervision").Detections(
            xyxy=self.boxes.copy(),
            mask=self.masks,
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": np.array(self.names, str)},
        )

    def attach_image(self, image: ImageSource | None) -> Detections:
        """Return a copy that retains `image` for drawing (see `RetainedImage`), or that retains none."""
        return replace(self, _retained_image=None if image is None else RetainedImage(image))

    def get_source_image(self) -> ImageSource | None:
        """Return the retained image, or else the path of a still image, or else None."""
        image = self._retained_image.get_image() if self._retained_image else None
        return self.image if image is None and self.frame is None else image

    def load_pixels(self, image: ImageSource | None = None) -> Pixels:
        """Return `image` as RGB; by default the source image, which is read again if it is no longer in memory."""
        source = self.get_source_image() if image is None else image
        if source is not None:
            return decode_image(source, options=self.imaging, channel_order=self.channel_order).pixels
        if self.image and self.frame is not None and Path(self.image).is_file():
            return read_frame(Path(self.image), self.frame)
        raise BoxwrightError("The image of these detections is no longer in memory. Pass it, as in draw(image).")

    def draw(self, picture: ImageSource | None = None) -> Image.Image:
        """Return the source image, or `picture`, with captioned boxes and any masks."""
        source = self.get_source_image() if picture is None else picture
        pixels: Pixels | Image.Image
        if self.roi_masks is not None:
            pixels = draw_instance_masks(self.load_pixels(source), self.object_map())
        elif source is not None:
            pixels = decode_to_pillow_image(source, self.imaging, self.channel_order)
        else:
            pixels = self.load_pixels()
        if self.track_ids is None:
            captions = [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)]
        else:
            captions = [f"{name} #{track_id}" for name, track_id in zip(self.names, self.track_ids, strict=True)]
        return draw_boxes(pixels, self.boxes, self.labels.tolist(), captions)

    def crop_images(self, image: ImageSource | None = None) -> list[Image.Image]:
        """Return each box's part of the source image, or of `image`. Boxes are rounded outward to whole pixels."""
        pixels = self.load_pixels(image)
        windows = np.hstack([np.floor(self.boxes[:, :2]), np.ceil(self.boxes[:, 2:])]).clip(min=0).astype(int)
        return [Image.fromarray(pixels[top:bottom, left:right]) for left, top, right, bottom in windows.tolist()]

    def _repr_png_(self) -> bytes | None:
        try:
            drawing = self.draw()
        except BoxwrightError:  # A notebook then shows the text representation.
            return None
        drawing.thumbnail((NOTEBOOK_IMAGE_SIZE, NOTEBOOK_IMAGE_SIZE))
        buffer = io.BytesIO()
        drawing.save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()


def _import_optional_package(name: str) -> Any:
    if not find_spec(name):
        raise BoxwrightError(f"to_{name}() needs {name}. Run: pip install {name}")
    return import_module(name)
