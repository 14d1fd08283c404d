from dataclasses import replace

import numpy as np

from boxwright.artifacts.card import PreprocessConfig
from boxwright.nn.sampling import SamplerConfig
from boxwright.training.loaders.crop_loader import CropLoader
from boxwright.training.loaders.image_loader import ImageLoader
from support.white_boxes import mark_unlabeled

OBJECT_PROPOSAL = [20, 36, 108, 124]  # inside the landscape sample's box
BACKGROUND_PROPOSAL = [150, 20, 250, 120]
CROP_SIZE = 16


def load_crops(samples):
    samples = [replace(sample, proposals=np.float32([OBJECT_PROPOSAL, BACKGROUND_PROPOSAL])) for sample in samples]
    image_loader = ImageLoader(
        samples, input_size=256, canvas_size=(256, 192), batch_size=len(samples), augmentations=(), seed=0
    )
    loader = CropLoader(
        image_loader,
        preprocess_config=PreprocessConfig(256, 1, crop=CROP_SIZE),
        sampler_config=SamplerConfig(8, 0.5, 0.5, (0.0, 0.5)),
        seed=0,
    )
    return loader.load_batch(0, 0)


def compute_is_white(batch):
    return (batch.images.float().mean((1, 2, 3)) > 127).tolist()


def test_crop_loader_gives_targets_only_to_object_crops(samples):
    batch = load_crops(samples[:1])
    assert compute_is_white(batch) == [True, True, False]  # the ground truth box, and both proposals
    assert batch.targets.batch_indices.tolist() == [0, 1]


def test_crop_loader_samples_no_crop_in_ignored_object(samples):
    batch = load_crops([replace(samples[0], ignore=np.array([True]))])
    assert compute_is_white(batch) == [False]
    assert len(batch.targets.labels) == 0


def test_crop_loader_marks_unlabeled_classes_in_crops_of_their_image(samples):
    batch = load_crops([samples[0], mark_unlabeled(samples[0], (1, 2))])
    targets = batch.targets
    first_crop = 3 * batch.sample_indices.index(1)
    rows = list(zip(targets.unlabeled_batch_indices.tolist(), targets.unlabeled_labels.tolist(), strict=True))
    assert rows == [(first_crop + offset, label) for offset in range(3) for label in (1, 2)]
    assert targets.unlabeled_boxes.tolist() == [[0, 0, CROP_SIZE, CROP_SIZE]] * 6
