import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.measure import label, regionprops

import boxwright
from boxwright.data.dataset import Sample
from boxwright.geometry import iou
from boxwright.metrics.proposal_recall import compute_proposal_metrics
from boxwright.proposals.modes import MODES
from boxwright.proposals.region_merging import merge_regions
from boxwright.proposals.segmentation import compute_sorted_edges, segment_graph
from boxwright.proposals.selective_search import build_hierarchies
from boxwright.proposals.visualization import cut_hierarchy
from support.shapes import draw_shapes


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_segment_graph_with_small_scale_finds_connected_components(height, width, seed):
    intensities = np.random.default_rng(seed).integers(1, 4, (height, width))
    image = np.repeat(intensities[..., None] * 60, 3, 2).astype(np.float32)
    labels, pairs = segment_graph(*compute_sorted_edges(image), intensities.size, 1.0, 0)
    expected = label(intensities, connectivity=1).ravel()
    assert len(set(zip(labels, expected, strict=True))) == len(set(labels)) == expected.max()
    grid = labels.reshape(intensities.shape)
    adjacent_labels = [
        *zip(grid[1:].flat, grid[:-1].flat, strict=True),
        *zip(grid[:, 1:].flat, grid[:, :-1].flat, strict=True),
    ]
    assert set(map(frozenset, pairs.tolist())) == {frozenset(pair) for pair in adjacent_labels if pair[0] != pair[1]}


@pytest.mark.parametrize("region_count", [1, 2, 9, 20])
def test_hierarchy_levels_are_connected_regions_with_tight_boxes(region_count):
    hierarchy = next(build_hierarchies(np.array(draw_shapes(3)[0]), "hsv", MODES["single"]))
    regions = cut_hierarchy(hierarchy, region_count) + 1
    assert label(regions, connectivity=1).max() == region_count
    for region in regionprops(regions):
        assert hierarchy.boxes[region.label - 1][[1, 0, 3, 2]].tolist() == list(region.bbox)


@pytest.mark.parametrize(
    ("terms", "first"),
    [((1, 0, 0, 0), {0, 1}), ((0, 1, 0, 0), {1, 2}), ((0, 0, 1, 0), {2, 3}), ((0, 0, 0, 1), {3, 4})],
)
def test_merge_regions_follows_each_similarity_term(terms, first):
    histograms = np.zeros((5, 168), np.float32)
    histograms[range(5), [0, 0, 1, 2, 3]] = histograms[range(5), [100, 101, 101, 102, 103]] = 1
    sizes = np.int32([50, 50, 5, 5, 90])
    boxes = np.int32([[0, 0, 40, 40], [0, 0, 40, 40], [0, 0, 30, 30], [0, 0, 3, 3], [0, 0, 10, 10]])
    _, parents = merge_regions(
        sizes, boxes, histograms, np.int32([[0, 1], [1, 2], [2, 3], [3, 4]]), tuple(map(bool, terms))
    )
    assert set(np.flatnonzero(parents == 5)) == first


@pytest.mark.parametrize("mode", MODES)
def test_selective_search_finds_shapes_without_duplicates(mode):
    image, objects = draw_shapes(7)
    boxes = boxwright.selective_search(image, mode)
    assert iou(np.float32([box for _, box in objects])[:, None], boxes).max(1).min() > 0.8
    assert len(np.unique(boxes, axis=0)) == len(boxes)


def test_selective_search_order_depends_only_on_seed():
    image, _ = draw_shapes(7)
    boxes = boxwright.selective_search(image)
    np.testing.assert_array_equal(boxes, boxwright.selective_search(image, threads=1))
    assert not np.array_equal(boxes, boxwright.selective_search(image, seed=1))


@pytest.mark.parametrize("size", [(1, 1), (300, 200), (3000, 1), (6000, 4000)])
def test_selective_search_gives_one_box_for_uniform_image(size):
    assert boxwright.selective_search(Image.new("RGB", size, "teal")).round().tolist() == [[0, 0, *size]]


def test_proposal_metrics_average_recall_by_object_and_mabo_by_class():
    sample = Sample.from_boxes(Path("a"), (99, 99), [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]], [0, 0, 1])
    boxes = np.float32([[0, 0, 10, 10]] * 10 + [[40, 0, 50, 4], [20, 0, 30, 6]])
    first, last = compute_proposal_metrics([sample], [boxes])["curve"]
    assert first == pytest.approx({"limit": 10, "boxes": 10, "recall": 1 / 3, "MABO": 0.25})
    assert last == pytest.approx({"limit": 50, "boxes": 12, "recall": 2 / 3, "MABO": 0.6})


def test_evaluate_proposals_reuses_cache(shapes_dataset, monkeypatch):
    scores = boxwright.evaluate_proposals(shapes_dataset, "single")
    monkeypatch.setattr("boxwright.proposals.cache.selective_search", None)
    assert scores["recall"] > 0.95
    assert boxwright.evaluate_proposals(shapes_dataset, "single") == scores


@pytest.mark.slow
def test_propose_command_continues_after_unreadable_image(run_cli, shapes_dataset, tmp_path):
    (tmp_path / "broken.jpg").write_text("not an image")
    result = run_cli(
        "propose", tmp_path / "broken.jpg", shapes_dataset / "shapes0.jpg", "--json", "--out", tmp_path / "out"
    )
    line = json.loads(result.stdout)
    assert result.returncode == 1
    assert "broken.jpg" in result.stderr
    assert line["boxes"] == boxwright.selective_search(line["image"]).tolist()
    assert Image.open(next((tmp_path / "out").rglob("shapes0.jpg"))).size == (4 * 256, 2 * 192)


FIRST_CALL_SCRIPT = """
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba.core import dispatcher

from boxwright.proposals.modes import MODES
from boxwright.proposals.selective_search import build_hierarchies

compiling_threads = set()
original_compile = dispatcher.Dispatcher.compile
barrier = threading.Barrier(4)

def record_compile(self, signature):
    compiling_threads.add(threading.get_ident())
    return original_compile(self, signature)

def search(color_space):
    barrier.wait()
    return list(build_hierarchies(np.zeros((32, 32, 3), np.uint8), color_space, MODES["fast"]))

dispatcher.Dispatcher.compile = record_compile
with ThreadPoolExecutor(4) as executor:
    list(executor.map(search, ["hsv", "lab", "rgi", "hue"]))
print(len(compiling_threads))
"""


@pytest.mark.slow
def test_build_hierarchies_loads_kernels_on_one_thread():
    result = subprocess.run([sys.executable, "-c", FIRST_CALL_SCRIPT], capture_output=True, text=True, timeout=300)
    assert result.stdout.strip() == "1", result.stderr
