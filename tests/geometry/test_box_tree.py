import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxwright.geometry import box_tree, iou
from boxwright.geometry.box_tree import BoxTree
from boxwright.geometry.matching import find_best_matches
from support.boxes import build_box_grid


def generate_keyed_boxes(rng, count):
    corners = rng.integers(0, 60, (count, 2))
    boxes = np.hstack([corners, corners + np.ceil(rng.lognormal(1.5, 1, (count, 2)))])
    return boxes, rng.choice([-3, 5, 5, 5, 9], count)


@given(st.integers(0, 2**31), st.integers(0, 300), st.integers(0, 300))
def test_find_best_overlaps_matches_dense_matrix(seed, box_count, query_count):
    rng = np.random.default_rng(seed)
    boxes, keys = generate_keyed_boxes(rng, box_count)
    queries, query_keys = generate_keyed_boxes(rng, query_count)
    expected = find_best_matches(iou(queries[:, None], boxes) * (query_keys[:, None] == keys))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(box_tree, "PAIR_CHUNK_SIZE", 100)
        actual = BoxTree(boxes, keys).find_best_overlaps(queries, query_keys, lambda i, j: iou(queries[i], boxes[j]))
    np.testing.assert_array_equal(actual, expected)


def test_find_intersecting_pairs_yields_only_intersecting_boxes():
    boxes = build_box_grid(5000)
    keys = np.zeros(len(boxes), int)
    pairs = np.concatenate(list(BoxTree(boxes, keys).find_intersecting_pairs(boxes + 1, keys)), axis=1)
    np.testing.assert_array_equal(pairs, [np.arange(5000), np.arange(5000)])
