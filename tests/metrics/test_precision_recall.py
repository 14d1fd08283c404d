import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_curve

from boxwright import BoxwrightError
from boxwright.metrics.precision_recall import Objective, parse_objective, select_operating_point

scored_outcomes = st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1).filter(
    lambda rows: any(is_true_positive for _, is_true_positive in rows)
)


@given(scored_outcomes)
def test_best_f1_matches_scikit_learn(rows):
    tenths, is_true_positive = map(np.array, zip(*sorted(rows, reverse=True), strict=True))
    scores = tenths / 10
    point = select_operating_point(Objective("f1"), scores, is_true_positive, int(is_true_positive.sum()))
    precisions, recalls, _ = precision_recall_curve(is_true_positive, scores)
    assert point.f1 == pytest.approx((2 * precisions * recalls / (precisions + recalls + 1e-12)).max())
    assert is_true_positive[scores >= point.threshold].mean() == pytest.approx(point.precision)


@pytest.mark.parametrize(
    ("goal", "expected_threshold", "is_reachable"),
    [
        ("f1", 0.55, True),
        ("count", 0.45, True),
        ("recall=0.8", 0.1, True),
        ("precision=0.9", 0.75, True),
        ("recall=1", 0.1, False),
    ],
)
def test_select_operating_point_meets_objective(goal, expected_threshold, is_reachable):
    is_true_positive = np.array([1, 1, 0, 1, 0, 0, 0, 1], bool)
    point = select_operating_point(parse_objective(goal), np.arange(9, 1, -1) / 10, is_true_positive, 5)
    assert point.threshold == pytest.approx(expected_threshold)
    assert point.is_target_reached == is_reachable


@pytest.mark.parametrize("goal", ["speed", "recall", "recall=95", "f1=0.5"])
def test_parse_objective_rejects_invalid_goal(goal):
    with pytest.raises(BoxwrightError, match=f"goal='{goal}'"):
        parse_objective(goal)
