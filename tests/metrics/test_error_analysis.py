import numpy as np
import pytest

from boxwright.metrics.error_analysis import (
    ErrorType,
    classify_errors,
    compute_ap_loss_by_error_type,
    compute_confusion_matrices,
)
from boxwright.metrics.matching import match_predictions
from support.boxes import BOX_A, BOX_B, BOX_C, BOX_D, build_predictions, build_sample, generate_boxes


@pytest.fixture
def matches():
    """One prediction of each error type."""
    boxes = [[0, 50, 9, 59], BOX_A, BOX_A, BOX_B, [45, 0, 55, 10]]
    predictions = build_predictions(boxes, [0.9, 0.8, 0.7, 0.6, 0.5], [0, 0, 0, 1, 0])
    return match_predictions([build_sample([BOX_A, BOX_B, BOX_C, BOX_D])], [predictions], 2, 0.5)


def test_classify_errors_identifies_each_type(matches):
    actual = [ErrorType(value).name for value in classify_errors(matches).error_types]
    assert actual == ["BACKGROUND", "NONE", "DUPLICATE", "CLASSIFICATION", "LOCALIZATION"]


def test_ap_loss_is_gain_from_correcting_each_type(matches):
    expected = {
        ErrorType.BACKGROUND: 1 / 8,
        ErrorType.DUPLICATE: 0,
        ErrorType.CLASSIFICATION: 1 / 8,
        ErrorType.LOCALIZATION: 1 / 8,
        ErrorType.MISSED: 1 / 6 - 1 / 8,
    }
    assert compute_ap_loss_by_error_type(matches, classify_errors(matches)) == pytest.approx(expected)


def test_confusion_matrix_counts_each_object_once(matches):
    matrices = compute_confusion_matrices(matches, classify_errors(matches), np.arange(2), np.ones(5, int), 1)
    assert matrices.tolist() == [[[1, 1, 2], [0, 0, 0], [3, 0, 0]]]


@pytest.mark.parametrize("seed", range(3))
def test_confusion_matrices_equal_those_of_filtered_predictions(seed):
    rng = np.random.default_rng(seed)
    gt_boxes = generate_boxes(seed)
    sample = build_sample(gt_boxes, rng.integers(3, size=30))
    boxes = gt_boxes[rng.integers(30, size=90)] + rng.normal(0, 2, (90, 4))
    scores = rng.random(90)
    labels = rng.integers(3, size=90)

    def compute_matrices(keep_mask, shown_labels, thresholds):
        predictions = build_predictions(boxes[keep_mask], scores[keep_mask], labels[keep_mask])
        matches = match_predictions([sample], [predictions], 3, 0.5)
        counts = np.searchsorted(thresholds, matches.scores, "right")
        return compute_confusion_matrices(matches, classify_errors(matches), shown_labels, counts, len(thresholds))

    thresholds = [0.2, 0.5, 0.8]
    expected = np.concatenate([compute_matrices(scores >= value, np.arange(3), [0]) for value in thresholds])
    actual = compute_matrices(scores >= 0, np.array([0, 2]), thresholds)
    assert actual.tolist() == expected[:, [0, 2, 3]][:, :, [0, 2, 3]].tolist()
