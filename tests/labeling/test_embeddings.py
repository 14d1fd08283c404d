import numpy as np
import pytest

from boxwright.labeling.embeddings import MAX_CHANNEL_COUNT, compute_embedding, stack_embeddings

SCORES = np.zeros((5, 2), np.float32)
BLACK = np.zeros((8, 8, 3), np.uint8)
WHITE = np.full((8, 8, 3), 255, np.uint8)


def test_compute_embedding_pools_mean_and_maximum():
    feature_map = np.array([[[[0, 4]], [[1, 1]]]], np.float32)
    assert compute_embedding(SCORES, [feature_map, SCORES], BLACK).features.tolist() == [2, 1, 4, 1]


def test_compute_embedding_bounds_length_of_wide_map():
    embedding = compute_embedding(SCORES, [np.zeros((1, 5000, 2, 2), np.float32)], BLACK)
    assert len(embedding.features) <= 2 * MAX_CHANNEL_COUNT


@pytest.mark.parametrize("shapes", [[(5, 4), (5, 4)], [(1, 2, 3, 3), (1, 4, 3, 3)]], ids=["absent", "inconsistent"])
def test_stack_embeddings_uses_colors_without_usable_features(shapes):
    images = zip(shapes, (BLACK, WHITE), strict=True)
    first, second = stack_embeddings([compute_embedding(SCORES, [np.zeros(shape)], pixels) for shape, pixels in images])
    assert np.linalg.norm(first - second) > 1
