import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from boxwright.training.config import AUGMENTATIONS
from boxwright.training.distributed.process_group import DistributedContext
from boxwright.training.loaders.batch import FINAL_PHASE_START
from boxwright.training.loaders.image_loader import ImageLoader
from support.white_boxes import (
    GEOMETRIC_AUGMENTATIONS,
    compute_box_mismatch,
    mark_unlabeled,
    rasterize_boxes,
    write_white_box_sample,
)


def create_loader(samples, **overrides):
    defaults = {"input_size": 256, "canvas_size": (256, 192), "batch_size": 4, "augmentations": AUGMENTATIONS}
    return ImageLoader(samples, **{**defaults, "seed": 0, **overrides})


def load_images(samples, step=5, progress=0, **overrides):
    return create_loader(samples, **overrides).load_batch(step, progress).images


@given(step=st.integers(0, 1000))
def test_image_loader_keeps_boxes_on_objects(samples, step):
    loader = create_loader(samples, canvas_size=(224, 192), augmentations=GEOMETRIC_AUGMENTATIONS)
    assert compute_box_mismatch(loader.load_batch(step, 0)) < 0.01


def test_image_loader_repeats_batch_for_same_seed_step_and_progress(samples):
    used_loader = create_loader(samples)
    used_loader.load_batch(9, 0.9)
    assert used_loader.load_batch(5, 0).images.equal(load_images(samples, step=5, progress=0))


@pytest.mark.parametrize("change", [{"seed": 1}, {"step": 6}, {"progress": FINAL_PHASE_START}])
def test_image_loader_varies_batch_with_seed_step_and_phase(samples, change):
    assert not load_images(samples, **change).equal(load_images(samples))


def test_image_loader_returns_original_image_without_augmentations(samples):
    np.testing.assert_array_equal(load_images(samples[:1], augmentations=())[0], Image.open(samples[0].path))


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_image_loader_applies_each_augmentation(samples, augmentation):
    augmented = load_images(samples[:1], batch_size=12, augmentations=[augmentation])
    assert not augmented.equal(load_images(samples[:1], batch_size=12, augmentations=()))


def test_image_loader_disables_mosaic_in_final_phase(samples):
    batch = create_loader(samples, batch_size=16).load_batch(0, FINAL_PHASE_START)
    assert len(batch.sample_indices) == 16


def test_image_loader_uses_final_canvas_in_final_phase(samples):
    assert load_images(samples, progress=FINAL_PHASE_START, final_canvas_size=(96, 64)).shape == (4, 64, 96, 3)


def test_image_loader_slices_global_batch_by_rank(samples):
    local_images = load_images(samples, batch_size=5, distributed=DistributedContext(rank=1, world_size=2))
    assert local_images.equal(load_images(samples, batch_size=5)[2:])


@pytest.mark.parametrize("step", range(3))
def test_image_loader_confines_unlabeled_class_to_its_image_in_mosaics(tmp_path, step):
    black = write_white_box_sample(tmp_path / "black.png", (256, 192), [])
    white = write_white_box_sample(tmp_path / "white.png", (256, 192), [(0, 0, 256, 192)])
    loader = create_loader([black, mark_unlabeled(white, (2,))], batch_size=8, augmentations=GEOMETRIC_AUGMENTATIONS)
    batch = loader.load_batch(step, 0)
    targets = batch.targets
    assert len(batch.sample_indices) > 8
    assert targets.unlabeled_labels.tolist() == [2] * batch.sample_indices.count(1)
    is_unlabeled = rasterize_boxes(batch.images, targets.unlabeled_batch_indices, targets.unlabeled_boxes)
    assert is_unlabeled.equal(batch.images[..., 0] == 255)
