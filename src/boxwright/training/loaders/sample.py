"""A dataset sample with the fields that only training uses."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from boxwright.data.dataset import Sample
from boxwright.geometry import covered_share
from boxwright.images.decoding import DecodedImage, Window


class ImageCrop(NamedTuple):
    """The region of an image file that a cropped sample shows."""

    image_size: tuple[int, int]  # (width, height) of the whole image
    window: Window


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class TrainingSample:
    """One training image with G objects. All boxes are xyxy pixels of the image, or of `crop` if there is one."""

    sample: Sample
    # (G,) objects that training treats as neither foreground nor background although they are not crowds:
    # low-confidence pseudo-labels, and objects that are too small on a downscaled tile.
    ignore: NDArray[np.bool_]
    proposals: NDArray[np.float32] | None = None  # (P, 4) from selective search
    mask_targets: NDArray[np.uint8] | None = None  # (G, m, m), each spanning its box
    crop: ImageCrop | None = None
    untiled_path: Path | None = None  # the image that a tile was cut from

    @classmethod
    def from_sample(cls, sample: Sample) -> TrainingSample:
        """Wrap `sample`, ignoring only its crowds."""
        return cls(sample=sample, ignore=np.zeros(len(sample.boxes), bool))

    @property
    def path(self) -> Path:
        return self.sample.path

    @property
    def size(self) -> tuple[int, int]:
        """(width, height) in pixels."""
        return self.sample.size

    @property
    def boxes(self) -> NDArray[np.float32]:
        return self.sample.boxes

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.sample.labels

    @property
    def unlabeled_classes(self) -> tuple[int, ...]:
        """Classes that are not annotated in this image, so that it supplies no negatives for them."""
        return self.sample.unlabeled_classes

    @property
    def is_ignored(self) -> NDArray[np.bool_]:
        """(G,) objects that are neither foreground nor background: crowds, and those marked in `ignore`."""
        return self.sample.crowd | self.ignore

    def filter_objects(self, keep_mask: NDArray[np.bool_]) -> TrainingSample:
        """Return a copy with only the objects for which the (G,) `keep_mask` is true."""
        return replace(
            self,
            sample=self.sample.filter_objects(keep_mask),
            ignore=self.ignore[keep_mask],
            mask_targets=None if self.mask_targets is None else self.mask_targets[keep_mask],
        )

    def crop_to_window(self, window: Window) -> TrainingSample:
        """Return the part of an uncropped sample inside the xyxy `window`, without proposals.

        Boxes are translated but not clipped, so that a loader can compute how much of each object is visible.
        """
        left, top, right, bottom = window
        visible = self.filter_objects(covered_share(self.boxes, np.array(window, np.float32)) > 0)
        boxes = visible.boxes - np.array([left, top, left, top], np.float32)
        sample = replace(visible.sample, size=(right - left, bottom - top), boxes=boxes, segmentations=None)
        return replace(visible, sample=sample, proposals=None, crop=ImageCrop(self.size, window))

    def decode_image(self, long_side: int) -> DecodedImage:
        """Decode the image with a long side of at least `long_side` pixels, or at full resolution if it is smaller."""
        if self.crop is None:
            return self.sample.decode_image(long_side)
        whole_long_side = round(long_side * max(self.crop.image_size) / max(self.size))
        return self.sample.decode_image(whole_long_side).crop_to_window(self.crop.window)
