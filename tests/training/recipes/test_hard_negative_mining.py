import numpy as np
import pytest

from boxwright.training.recipes import linear_fit


@pytest.mark.parametrize(("round_count", "rejects_hard_negatives"), [(1, False), (4, True)])
def test_fit_hard_negative_svm_mines_rare_hard_negatives(monkeypatch, round_count, rejects_hard_negatives):
    monkeypatch.setattr(linear_fit, "NEGATIVES_PER_ROUND", 100)
    monkeypatch.setattr(linear_fit, "MINING_ROUND_COUNT", round_count)
    centers = np.repeat([[20, 20], [20, -5], [-20, 0]], [100, 100, 100_000], 0)
    features = (centers + np.random.default_rng(0).normal(size=centers.shape)).astype(np.float32)
    is_positive = np.arange(len(features)) < 100
    weights, bias = linear_fit.fit_hard_negative_svm(features, is_positive, ~is_positive)
    mean_margin = (features[100:200] @ weights + bias).mean()
    assert (mean_margin < -0.5) == rejects_hard_negatives
