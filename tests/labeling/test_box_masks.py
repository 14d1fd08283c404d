import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image

import boxwright
from boxwright.api import convert as convert_module
from boxwright.data.mask_provenance import PROVENANCE_FILE_NAME
from boxwright.data.masks import compute_mask_box, compute_mask_iou
from boxwright.labeling.box_masks import add_masks_from_boxes, assign_boxes_to_windows
from support.shapes import write_shapes


class BrightnessSegmenter:
    """Segments the bright pixels, which are the generated shapes, whatever the boxes are."""

    def __init__(self, max_call_count=100):
        self.call_count = 0
        self.max_call_count = max_call_count

    def __call__(self, pixels, relative_boxes):
        if self.call_count == self.max_call_count:
            raise KeyboardInterrupt
        self.call_count += 1
        logits = cv2.resize(pixels.mean(2, dtype=np.float32), (256, 256), interpolation=cv2.INTER_AREA) - 127.5
        return [logits] * len(relative_boxes)


@pytest.fixture
def segmenter(monkeypatch, tmp_path):
    segmenter = BrightnessSegmenter()
    monkeypatch.setenv("BOXWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(convert_module, "_load_segmenter", lambda device: segmenter)
    return segmenter


@pytest.fixture
def box_directory(tmp_path):
    return write_shapes(tmp_path / "boxes", range(3))


def read_masks(directory):
    samples = sorted(boxwright.read_dataset(directory).samples, key=lambda sample: sample.path.name)
    return [mask for sample in samples for mask in sample.encode_masks()]


def compute_min_iou(directory, seeds, tmp_path):
    expected = read_masks(write_shapes(tmp_path / "polygons", seeds, polygons=True))
    return compute_mask_iou(read_masks(directory), expected).max(0).min()


@pytest.mark.parametrize("format_name", ["coco", "voc", "yolo", "cvat", "labelme"])
def test_masks_from_boxes_writes_masks_and_provenance(segmenter, box_directory, tmp_path, format_name):
    output_directory = tmp_path / "output"
    boxwright.convert(box_directory, format_name, output_directory, masks_from_boxes=True)
    records = json.loads((output_directory / PROVENANCE_FILE_NAME).read_text())
    assert compute_min_iou(output_directory, range(3), tmp_path) > 0.85
    assert sum(map(len, records.values())) == len(read_masks(output_directory))


def test_masks_from_boxes_keeps_and_does_not_mark_existing_masks(segmenter, box_directory, tmp_path):
    expected = read_masks(write_shapes(tmp_path / "polygons", [5], polygons=True))
    boxwright.convert([tmp_path / "polygons", box_directory], "coco", tmp_path / "output", masks_from_boxes=True)
    annotations = json.loads((tmp_path / "output/annotations/instances_all.json").read_text())["annotations"]
    assert read_masks(tmp_path / "output")[-len(expected) :] == expected
    assert sum("mask_labelled_by_model" not in annotation for annotation in annotations) == len(expected)


def test_convert_keeps_mask_provenance(segmenter, box_directory, tmp_path):
    boxwright.convert(box_directory, "coco", tmp_path / "coco", masks_from_boxes=True)
    boxwright.convert(tmp_path / "coco", "yolo", tmp_path / "yolo", masks=True)
    expected = (tmp_path / "coco" / PROVENANCE_FILE_NAME).read_text()
    assert (tmp_path / "yolo" / PROVENANCE_FILE_NAME).read_text() == expected


def test_masks_from_boxes_resumes_after_interruption(segmenter, box_directory, tmp_path):
    segmenter.max_call_count = 2
    with pytest.raises(KeyboardInterrupt):
        boxwright.convert(box_directory, "coco", tmp_path / "output", masks_from_boxes=True)
    segmenter.max_call_count = 100
    boxwright.convert(box_directory, "coco", tmp_path / "output", masks_from_boxes=True)
    assert segmenter.call_count == 3
    assert all(read_masks(tmp_path / "output"))


def test_masks_from_boxes_refuses_format_without_masks(box_directory, tmp_path):
    with pytest.raises(boxwright.BoxwrightError, match="stores no masks"):
        boxwright.convert(box_directory, "label-studio", tmp_path / "output", masks_from_boxes=True)


def test_add_masks_from_boxes_skips_crowds(segmenter, box_directory):
    dataset = boxwright.read_dataset(box_directory).map_samples(lambda sample: replace(sample, crowd=~sample.crowd))
    add_masks_from_boxes(dataset, segmenter)
    assert segmenter.call_count == 0


def test_add_masks_from_boxes_warns_of_empty_mask(segmenter):
    dataset = boxwright.dataset_from_arrays([Image.new("RGB", (40, 30))], [[[5, 5, 20, 20]]], [["cat"]])
    _, warnings = add_masks_from_boxes(dataset, segmenter)
    assert warnings == ["1 objects have no mask, because the model found nothing in their boxes."]


def test_add_masks_from_boxes_locates_small_object_in_large_image(segmenter):
    image = Image.new("RGB", (3000, 1500))
    image.paste("white", (2004, 904, 2020, 916))
    dataset = boxwright.dataset_from_arrays([image], [[[2000, 900, 2024, 920]]], [["cat"]])
    (sample,) = add_masks_from_boxes(dataset, segmenter)[0].samples
    assert compute_mask_box(sample.encode_masks()[0]) == [2004, 904, 16, 12]


@pytest.mark.parametrize("image_size", [(640, 480), (5000, 300), (4000, 3000)])
def test_assign_boxes_to_windows_assigns_each_box_once(image_size):
    corners = np.random.default_rng(0).random((50, 2)) * image_size
    sizes = np.geomspace(0.01, 4000, 50)[:, None]
    boxes = np.hstack([corners, np.minimum(corners + sizes, image_size)]).astype(np.float32)
    indices = np.concatenate([indices for _, indices in assign_boxes_to_windows(boxes, image_size)])
    assert sorted(indices) == list(range(50))


@pytest.mark.slow
def test_masks_from_boxes_segments_shapes_with_sam(tmp_path):
    pytest.importorskip("transformers")
    boxwright.convert(write_shapes(tmp_path / "boxes", [0]), "coco", tmp_path / "output", masks_from_boxes=True)
    assert compute_min_iou(tmp_path / "output", [0], tmp_path) > 0.85
