"""Training samples of white boxes on black, so that a batch's pixels show where its boxes must be."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw

from boxwright.artifacts.card import GraphSpec
from boxwright.data.dataset import Sample
from boxwright.training.features.extractor import FeatureExtractor
from boxwright.training.loaders.sample import TrainingSample

GEOMETRIC_AUGMENTATIONS = ("mosaic", "scale", "flip", "vertical_flip", "rotate90")
FEATURE_STRIDE = 16


def write_white_box_sample(path, size, boxes):
    image = Image.new("RGB", size)
    for x1, y1, x2, y2 in boxes:
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), fill="white")
    image.save(path)
    return TrainingSample.from_sample(Sample.from_boxes(path, size, boxes, [0] * len(boxes)))


def write_white_box_samples(directory):
    """Write one landscape and one portrait image, with one box each."""
    return [
        write_white_box_sample(directory / "landscape.png", (256, 192), [(16, 32, 112, 128)]),
        write_white_box_sample(directory / "portrait.png", (160, 256), [(64, 128, 144, 240)]),
    ]


def mark_unlabeled(sample, labels):
    return replace(sample, sample=replace(sample.sample, unlabeled_classes=labels))


def rasterize_boxes(images, batch_indices, boxes):
    """Return a (B, H, W) mask of the pixels that the boxes cover."""
    mask = torch.zeros(images.shape[:3], dtype=torch.bool)
    for batch_index, (x1, y1, x2, y2) in zip(batch_indices, boxes.round().long(), strict=True):
        mask[batch_index, y1:y2, x1:x2] = True
    return mask


def compute_box_mismatch(batch):
    """Return the fraction of pixels that are either white or in a target box, but not both."""
    is_in_box = rasterize_boxes(batch.images, batch.targets.batch_indices, batch.targets.boxes)
    return (is_in_box != (batch.images[..., 0] > 127)).float().mean()


class PoolingExtractor(FeatureExtractor):
    """A backbone that averages each cell's pixels, and records the images that it receives."""

    def __init__(self, identity="pooling"):
        super().__init__(GraphSpec("backbone", ("image",), ("features",)), identity, self.run_session, 2)
        self.inputs = []

    def run_session(self, tensors):
        self.inputs.append(tensors["image"])
        pixels = torch.tensor(tensors["image"]).permute(0, 3, 1, 2).float()
        return {"features": F.avg_pool2d(pixels, FEATURE_STRIDE).numpy()}
