import numpy as np
import pytest

from boxwright import Detections
from boxwright.labeling import ranking
from boxwright.labeling.embeddings import ImageEmbedding, stack_embeddings
from boxwright.labeling.ranking import compute_uncertainty, impute_empty_uncertainties, rank_images


def create_embeddings(points):
    empty = np.zeros(0, np.float32)
    return [ImageEmbedding(empty, np.array(point, np.float32, ndmin=1), empty) for point in points]


def rank_nonempty_images(embeddings, uncertainties, labeled_embeddings, greedy_count):
    return rank_images(embeddings, uncertainties, np.zeros(len(embeddings), bool), labeled_embeddings, greedy_count)


@pytest.mark.parametrize(
    ("scores", "expected"), [([], 0), ([1.0], 0), ([0.4], 1 / 3), ([0.7, 0.2], 1 / 3), ([0.4] * 10, 1)]
)
def test_compute_uncertainty_peaks_at_threshold(scores, expected):
    count = len(scores)
    detections = Detections(np.zeros((count, 4)), np.array(scores), np.zeros(count, int), ("cat",), 10, 10)
    assert compute_uncertainty(detections, np.array([0.4])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("uncertainties", "is_empty", "expected"),
    [([0, 0.9, 0.2, 0.6], [True, True, False, False], [0.5, 0.9, 0.2, 0.6]), ([0, 0.3], [True, True], [1, 1])],
)
def test_impute_empty_uncertainties_raises_only_empty_images(uncertainties, is_empty, expected):
    assert impute_empty_uncertainties(np.array(uncertainties), np.array(is_empty)) == pytest.approx(expected)


def test_rank_images_puts_duplicate_of_selected_image_last():
    assert rank_nonempty_images(create_embeddings([0, 0, 1]), np.array([0.9, 0.8, 0.1]), [], 3) == [0, 2, 1]


def test_rank_images_prefers_distance_from_labeled_images():
    assert rank_nonempty_images(create_embeddings([1, 9]), np.array([0.9, 0.5]), create_embeddings([0]), 2) == [1, 0]


def test_rank_images_prefers_uncertainty_at_equal_distance():
    assert rank_nonempty_images(create_embeddings([-1, 1]), np.array([0.2, 0.5]), create_embeddings([0]), 2) == [1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_rank_images_matches_exhaustive_greedy_search(seed):
    rng = np.random.default_rng(seed)
    embeddings = create_embeddings(rng.normal(size=(43, 5)))
    uncertainties = rng.random(40)
    points = stack_embeddings(embeddings)
    distances = ((points[:40, None] - points) ** 2).sum(2)
    weights = uncertainties + ranking.UNCERTAINTY_OFFSET
    centers = [40, 41, 42]
    for _ in range(10):
        centers.append(min(range(40), key=lambda index: weights @ distances[:, [*centers, index]].min(1)))
    assert rank_nonempty_images(embeddings[:40], uncertainties, embeddings[40:], 10)[:10] == centers[3:]


def test_rank_images_covers_every_cluster_of_subsampled_pool(monkeypatch):
    monkeypatch.setattr(ranking, "MAX_REFERENCE_COUNT", 20)
    cluster_indices = np.repeat(range(4), [150, 40, 9, 1])
    points = np.eye(4)[cluster_indices] + np.random.default_rng(0).normal(0, 0.001, (200, 4))
    order = rank_nonempty_images(create_embeddings(points), np.full(200, 0.5), [], 4)
    assert sorted(cluster_indices[order[:4]]) == [0, 1, 2, 3]
    assert sorted(order) == list(range(200))


@pytest.mark.parametrize("greedy_count", [5, 50])
def test_rank_images_gives_similar_empty_images_their_proportion(greedy_count):
    is_empty = np.arange(50) < 10
    points = np.random.default_rng(0).normal(size=(50, 20)) * np.where(is_empty, 0.1, 1)[:, None]
    order = rank_images(create_embeddings(points), np.full(50, 0.5), is_empty, [], greedy_count)
    assert (is_empty[order].cumsum() >= np.arange(1, 51) // 5).all()


def test_rank_images_gives_no_quota_to_duplicate_empty_images():
    is_empty = np.arange(8) < 4
    order = rank_images(create_embeddings([0, 0, 0, 0, 1, 2, 3, 4]), np.full(8, 0.5), is_empty, [], 8)
    assert order[-3:] == [1, 2, 3]
