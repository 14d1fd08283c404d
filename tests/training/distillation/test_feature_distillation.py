import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from boxwright.geometry import Placement
from boxwright.training.distillation.feature_distillation import (
    DISTILLATION_CHANNELS,
    FeatureDistillationLoss,
    TeacherFeatureMap,
    TeacherFeatures,
)
from boxwright.training.loaders.image_loader import ImageLoader
from support.white_boxes import GEOMETRIC_AUGMENTATIONS, write_white_box_samples


def compute_whiteness_map(sample):
    is_white = np.asarray(Image.open(sample.path).convert("L").reduce(16)) > 127
    return TeacherFeatureMap(np.repeat(is_white[..., None], 100, 2).astype(np.float16), Placement((1 / 16, 1 / 16)))


def load_batch(samples, feature_maps, augmentations):
    loader = ImageLoader(
        samples,
        input_size=256,
        canvas_size=(224, 192),
        batch_size=16,
        augmentations=augmentations,
        seed=0,
        teacher_features=TeacherFeatures(feature_maps),
    )
    return loader.load_batch(0, 0)


def test_teacher_features_follow_images_into_mosaics(tmp_path):
    samples = write_white_box_samples(tmp_path)
    batch = load_batch(samples, map(compute_whiteness_map, samples), GEOMETRIC_AUGMENTATIONS)
    valid_mask = batch.teacher_features.any(1)
    is_white = batch.images[:, 8::16, 8::16, 0] > 127
    first_component = batch.teacher_features[:, -1]
    assert abs(np.corrcoef(first_component[valid_mask], is_white[valid_mask])[0, 1]) > 0.9


def test_teacher_features_are_zero_for_images_without_map(tmp_path):
    samples = write_white_box_samples(tmp_path)
    batch = load_batch(samples, [compute_whiteness_map(samples[0])], ())
    assert batch.teacher_features.any((1, 2, 3)).tolist() == [index == 0 for index in batch.sample_indices]


@pytest.mark.parametrize(("sign", "expected_distance"), [(1, 0), (-1, 2)])
def test_distillation_loss_sums_cosine_distance_over_valid_cells(sign, expected_distance):
    torch.manual_seed(0)
    loss = FeatureDistillationLoss([DISTILLATION_CHANNELS])
    features = torch.randn(1, DISTILLATION_CHANNELS, 2, 3)
    teacher_features = sign * F.normalize(loss.readers[0](features), dim=1).detach()
    teacher_features[..., 0] = 0
    assert loss([features], teacher_features)[0].tolist() == pytest.approx([4 * expected_distance, 4], abs=1e-4)
