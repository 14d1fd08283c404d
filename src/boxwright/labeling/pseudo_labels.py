"""Converting a model's detections to annotations."""

from dataclasses import dataclass, replace
from pathlib import Path

from boxwright.data.dataset import Sample
from boxwright.data.masks import Rle, create_mask_source_array
from boxwright.inference.detections import Detections


@dataclass(frozen=True)
class PredictedMaskSource:
    """A `MaskSource` for a mask that is already encoded at the image's size."""

    rle: Rle

    def __call__(self, size: tuple[int, int]) -> Rle:
        return self.rle


def create_pseudo_labeled_sample(detections: Detections, image_path: Path, *, include_masks: bool = False) -> Sample:
    """Return a sample with one object for each detection, in the same order, labeled with the model's classes."""
    sample = Sample.from_boxes(image_path, (detections.width, detections.height), detections.boxes, detections.labels)
    sample = sample.with_decode_options(detections.imaging)
    if not include_masks or detections.roi_masks is None:
        return sample
    mask_sources = [PredictedMaskSource(rle) for rle in detections.encode_masks()]
    return replace(sample, segmentations=create_mask_source_array(mask_sources))
