import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import boxwright
from boxwright.geometry import area, covered_share
from boxwright.geometry.tiles import MIN_OVERLAP_FRACTION, compute_tile_windows, merge_tile_detections
from support.shapes import CLASS_NAMES, HEIGHT, WIDTH, draw_shapes


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(100, 900), st.floats(0, 1), st.floats(0, 1))
def test_tile_windows_contain_every_small_object(width, height, tile_size, x_fraction, y_fraction):
    windows = compute_tile_windows((width, height), tile_size)
    object_size = np.minimum(MIN_OVERLAP_FRACTION * tile_size - 1, (width, height))
    corner = (x_fraction, y_fraction) * ((width, height) - object_size)
    finest_windows = windows[(windows[:, 2:] - windows[:, :2]).max(1) <= tile_size]
    assert covered_share(np.append(corner, corner + object_size), finest_windows).max() > 0.9999


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(100, 900))
def test_tile_windows_are_unique_and_end_with_whole_image(width, height, tile_size):
    windows = compute_tile_windows((width, height), tile_size)
    assert windows[-1].tolist() == [0, 0, width, height]
    assert len(np.unique(windows, axis=0)) == len(windows)


@pytest.mark.parametrize("levels", ["all", "finest"])
def test_merge_tile_detections_restores_objects_across_seams(levels):
    boxes = np.float32(
        [[90, 10, 110, 30], [10, 60, 390, 70], [130, 120, 280, 260], [300, 300, 320, 320], [321, 300, 340, 320]]
    )
    windows = compute_tile_windows((400, 400), 100)
    if levels == "finest":
        windows = windows[area(windows) == 100**2]
    parts = np.clip(boxes[:, None], windows[:, [0, 1, 0, 1]], windows[:, [2, 3, 2, 3]]).astype(np.float32)
    is_visible = area(parts) > 0
    part_windows = np.broadcast_to(windows, parts.shape)[is_visible]
    scores = np.full(len(part_windows), 0.9)
    labels = np.zeros(len(part_windows), int)
    merged = merge_tile_detections(parts[is_visible], scores, labels, part_windows, (400, 400), 100)
    assert sorted(merged.boxes.tolist()) == sorted(boxes.tolist())


def create_mosaic_dataset(first_seeds, grid_size):
    images, boxes, labels = [], [], []
    for first_seed in first_seeds:
        images.append(Image.new("RGB", (grid_size * WIDTH, grid_size * HEIGHT)))
        boxes.append([])
        labels.append([])
        for index in range(grid_size**2):
            image, objects = draw_shapes(first_seed + index)
            left = index % grid_size * WIDTH
            top = index // grid_size * HEIGHT
            images[-1].paste(image, (left, top))
            boxes[-1] += [np.add(box, (left, top, left, top)) for _, box in objects]
            labels[-1] += [label for label, _ in objects]
    return boxwright.dataset_from_arrays(images, boxes, labels, CLASS_NAMES)


def test_tiling_detects_objects_too_small_for_one_view(trained_run_directory):
    dataset = create_mosaic_dataset([1000], 6)
    assert boxwright.evaluate(dataset, trained_run_directory)["AP50"] < 0.3
    assert boxwright.evaluate(dataset, trained_run_directory, tile=256)["AP50"] > 0.85


def test_model_trained_on_tiles_predicts_on_tiles(trained_run_directory, tmp_path):
    dataset = create_mosaic_dataset([0, 20, 40], 3)
    options = {"tile": 256, "size": 160, "epochs": 2, "device": "cpu"}
    detector = boxwright.train(dataset, tmp_path, start_from=trained_run_directory, **options)
    assert detector.card.views.tile == 256
    assert detector.card.about["scores"]["AP50"] > 0.7
    path = create_mosaic_dataset([1000], 5).samples[0].path
    assert len(detector(path)) > 40 > len(detector(path, tile=0))
