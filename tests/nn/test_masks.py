"""Masks in label files, training batches and metrics."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

import boxwright
from boxwright.data.image_metadata import resolve_image_sizes
from boxwright.data.masks import decode_mask
from boxwright.geometry.masks import build_instance_map, paste_masks
from boxwright.nn.mask_head import MASK_SIZE, project_masks_on_boxes
from boxwright.training.loaders.image_loader import ImageLoader
from boxwright.training.loaders.region_targets import attach_mask_targets
from boxwright.training.loaders.sample import TrainingSample

CORNERS = [20, 10, 100, 10, 20, 70]
RLE = coco_mask.merge(coco_mask.frPyObjects([CORNERS], 80, 120))
TRIANGLE = coco_mask.decode(RLE)


def write_dataset(directory, segmentation, orientation=1):
    directory = Path(directory)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(255 * TRIANGLE).convert("RGB").save(directory / "a.jpg", quality=100, exif=exif)
    if segmentation == "yolo":
        (directory / "a.txt").write_text("0 " + " ".join(map(str, np.divide(CORNERS, [120, 80] * 3))))
    elif segmentation == "voc":
        box = "<bndbox><xmin>21</xmin><ymin>11</ymin><xmax>100</xmax><ymax>70</ymax></bndbox>"
        size = "<size><width>120</width><height>80</height></size>"
        (directory / "a.xml").write_text(f"<annotation>{size}<object><name>a</name>{box}</object></annotation>")
        (directory / "SegmentationObject").mkdir()
        Image.fromarray(TRIANGLE).save(directory / "SegmentationObject/a.png")
    else:
        annotation = {"image_id": 1, "category_id": 1, "bbox": [20, 10, 80, 60], "segmentation": segmentation}
        images, categories = [{"id": 1, "file_name": "a.jpg", "width": 120, "height": 80}], [{"id": 1, "name": "a"}]
        (directory / "a.json").write_text(
            json.dumps({"images": images, "categories": categories, "annotations": [annotation]})
        )
    return resolve_image_sizes(boxwright.read_dataset(directory).samples)


def compute_run_lengths():
    changes = np.flatnonzero(np.diff(TRIANGLE.ravel("F"))) + 1
    return np.diff([0, *changes, TRIANGLE.size]).tolist()


@pytest.mark.parametrize(
    "segmentation",
    [
        "yolo",
        "voc",
        [CORNERS],
        {"size": [80, 120], "counts": RLE["counts"].decode()},
        {"size": [80, 120], "counts": compute_run_lengths()},
    ],
    ids=["yolo", "voc", "polygon", "compressed", "counts"],
)
def test_mask_formats_decode_identically(tmp_path, segmentation):
    (sample,) = write_dataset(tmp_path, segmentation)
    np.testing.assert_array_equal(decode_mask(sample.encode_masks()[0]), TRIANGLE)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_mask_follows_exif_orientation(tmp_path, orientation):
    from boxwright.images.decoding import decode_image

    (sample,) = write_dataset(tmp_path, [CORNERS], orientation)
    np.testing.assert_array_equal(decode_mask(sample.encode_masks()[0]), decode_image(sample.path).pixels[..., 0] > 127)


@pytest.mark.parametrize(
    "segmentation",
    [
        "text",
        {"size": [9, 9], "counts": [81]},
        {"size": [80, 120], "counts": [5, 99999]},
        {"size": [80, 120], "counts": "zzzzz1"},
        [],
    ],
)
def test_attach_mask_targets_rejects_invalid_segmentation(tmp_path, segmentation):
    samples = write_dataset(tmp_path, segmentation)
    with pytest.raises(boxwright.BoxwrightError, match=r"a\.json .*polygon|data has none"):
        attach_mask_targets(list(map(TrainingSample.from_sample, samples)))


@pytest.fixture(scope="module")
def masked_samples(tmp_path_factory):
    return attach_mask_targets(
        list(map(TrainingSample.from_sample, write_dataset(tmp_path_factory.mktemp("masks"), "yolo")))
    )


@given(st.integers(0, 999))
def test_mask_targets_align_with_augmented_image(masked_samples, step):
    batch = ImageLoader(
        masked_samples,
        input_size=240,
        canvas_size=(224, 160),
        batch_size=1,
        augmentations=("mosaic", "scale", "flip"),
        seed=0,
    ).load_batch(step, 0)
    images, targets = batch.images, batch.targets
    roi_masks = project_masks_on_boxes(targets.masks, targets.mask_boxes, targets.boxes)
    assert roi_masks.shape[1:] == (MASK_SIZE, MASK_SIZE)
    pasted_mask = torch.from_numpy(paste_masks(roi_masks.numpy(), targets.boxes.numpy(), (224, 160)).any(0))
    assert (pasted_mask != (images[0, ..., 0] > 127)).float().mean() < 0.015


def test_instance_map_prefers_higher_score():
    boxes = np.float32([[1, 0, 3, 1], [2, 0, 9, 1]])
    assert build_instance_map(np.ones((2, 4, 4), np.float32), boxes, (5, 1)).tolist() == [[-1, 0, 0, 1, 1]]


def test_mask_ap_matches_published_value(shared_data_directory):
    directory = shared_data_directory / "metrics/cocoapi"
    metrics = boxwright.evaluate(
        directory, predictions=directory / "instances_val2014_fakesegm100_results.json", masks=True
    )
    assert metrics["AP"] == pytest.approx(0.319545, abs=1e-6)
