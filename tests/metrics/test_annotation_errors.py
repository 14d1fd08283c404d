import pytest

from boxwright.metrics.annotation_errors import find_annotation_errors
from boxwright.metrics.error_analysis import ErrorType, classify_errors
from boxwright.metrics.matching import match_predictions
from support.boxes import BOX_A, BOX_B, BOX_C, BOX_D, build_predictions, build_sample

SHIFTED_BOX_A = [5, 0, 15, 10]
ENLARGED_BOX_A = [0, 0, 10, 30]


def find_error_names(gt_boxes, gt_labels, *prediction_columns, lowest_score=0.01, clean_boxes=(BOX_A, BOX_B)):
    """Name the errors in one image, which follows 20 whose objects are `clean_boxes` and a low-scoring prediction."""
    samples = [build_sample(clean_boxes, [0, 1])] * 20 + [build_sample(), build_sample(gt_boxes, gt_labels)]
    predictions = [build_predictions([BOX_A, BOX_B], [0.9, 0.8], [0, 1])] * 20
    predictions += [build_predictions([BOX_D], [lowest_score]), build_predictions(*prediction_columns)]
    matches = match_predictions(samples, predictions, 3, 0.5)
    errors = classify_errors(matches)
    contradicting_indices, spurious_gt_indices = find_annotation_errors(matches, errors)
    names = [ErrorType(value).name for value in errors.error_types[contradicting_indices]]
    return names + ["SPURIOUS"] * len(spurious_gt_indices)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        pytest.param(([], [], [BOX_A]), "BACKGROUND", id="missing"),
        pytest.param(([BOX_A], [1], [BOX_A]), "CLASSIFICATION", id="wrong-class"),
        pytest.param(([SHIFTED_BOX_A], [0], [BOX_A]), "LOCALIZATION", id="shifted"),
        pytest.param(([BOX_C], [0], []), "SPURIOUS", id="spurious"),
    ],
)
def test_find_annotation_errors_lists_planted_error_once(image, expected):
    assert find_error_names(*image) == [expected]


@pytest.mark.parametrize(
    "image",
    [
        pytest.param(([], [], [BOX_A], [0.6]), id="unconfident-background"),
        pytest.param(([], [], [BOX_A, BOX_A], [0.9, 0.5], [0, 1]), id="ambiguous-background"),
        pytest.param(([BOX_A], [1], [BOX_A, BOX_A], [0.9, 0.2], [0, 1]), id="label-is-runner-up"),
        pytest.param(([BOX_A], [0], [ENLARGED_BOX_A]), id="oversized-prediction"),
        pytest.param(([[0, 0, 3, 3]], [0], []), id="small-undetected-object"),
        pytest.param(([BOX_C], [2], []), id="class-unknown-to-model"),
    ],
)
def test_find_annotation_errors_omits_typical_model_error(image):
    assert find_error_names(*image) == []


def test_find_annotation_errors_infers_no_spurious_label_from_filtered_predictions():
    assert find_error_names([BOX_C], [0], [], lowest_score=0.3) == []


def test_find_annotation_errors_is_empty_for_inaccurate_model():
    assert find_error_names([], [], [BOX_A], clean_boxes=(SHIFTED_BOX_A, BOX_C)) == []
