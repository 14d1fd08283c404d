from dataclasses import replace

import numpy as np
import pytest

from boxwright.metrics import bootstrap
from boxwright.metrics.summary import compute_metrics
from support.boxes import BOX_A, BOX_B, BOX_C, build_box_grid, build_predictions, build_sample


def convert_inclusive_xywh(rows):
    return np.hstack([rows[:, :2] - 1, rows[:, :2] + rows[:, 2:]])


def test_voc_metrics_match_published_values(shared_data_directory):
    samples = []
    predictions = []
    for path in sorted((shared_data_directory / "metrics/seven-images/groundtruths").iterdir()):
        gt_rows = np.loadtxt(path, usecols=range(1, 5), ndmin=2)
        detection_rows = np.loadtxt(path.parents[1] / "detections" / path.name, usecols=range(1, 6), ndmin=2)
        samples.append(build_sample(convert_inclusive_xywh(gt_rows)))
        predictions.append(build_predictions(convert_inclusive_xywh(detection_rows[:, 1:]), detection_rows[:, 0]))
    metrics = compute_metrics(samples, predictions, ["person"], 0.3)
    assert (metrics["voc_all_point"], metrics["voc_11_point"]) == pytest.approx((0.2457, 0.2684), abs=5e-5)


@pytest.mark.parametrize("boxes", [[BOX_A], [BOX_B, BOX_A]], ids=["undetected", "detected"])
def test_metrics_ignore_difficult_object(boxes):
    sample = replace(build_sample([BOX_A, BOX_B]), difficult=np.array([False, True]))
    metrics = compute_metrics([sample], [build_predictions(boxes)], ["cat", "absent"])
    assert (metrics["AP"], metrics["voc_11_point"], metrics["objects"]) == pytest.approx((1, 1, 1))


def test_metrics_ignore_prediction_inside_crowd():
    sample = replace(build_sample([BOX_A, [15, 0, 90, 90]]), crowd=np.array([False, True]))
    metrics = compute_metrics([sample], [build_predictions([BOX_B, BOX_A])], ["cat"])
    assert (metrics["AP"], metrics["voc_all_point"]) == (1, 1)


def test_metrics_are_zero_without_predictions():
    metrics = compute_metrics([build_sample([BOX_A])] * 2, [build_predictions()] * 2, ["cat"], interval=True)
    assert (metrics["AP"], metrics["voc_all_point"], metrics["AP_interval"]) == (0, 0, [0, 0])


def test_metrics_are_undefined_without_objects():
    metrics = compute_metrics([build_sample()], [build_predictions([BOX_A])], ["cat"], interval=True)
    assert (metrics["AP"], metrics["voc_all_point"], metrics["classes"]["cat"]["AP"]) == (None, None, None)


def test_metrics_ignore_predictions_of_unlabeled_class():
    samples = [replace(build_sample([BOX_A]), unlabeled_classes=(1,)), build_sample([BOX_A], [1])]
    predictions = [build_predictions([BOX_A, BOX_B], labels=[0, 1]), build_predictions([BOX_A], [0.8], [1])]
    dog = compute_metrics(samples, predictions, ["cat", "dog"])["classes"]["dog"]
    assert (dog["AP"], dog["voc_all_point"], dog["count_bias"]) == (1, 1, 0)


def test_count_errors_average_over_images_that_label_the_class():
    samples = [replace(build_sample(), unlabeled_classes=(0,)), build_sample([BOX_A, BOX_B])]
    metrics = compute_metrics(samples, [build_predictions(), build_predictions([BOX_A])], ["cat"])
    assert metrics["classes"]["cat"]["count_bias"] == -1


@pytest.fixture
def counting_metrics():
    samples = [build_sample([BOX_A, BOX_B]), build_sample([BOX_A]), build_sample(), build_sample()]
    predictions = [
        build_predictions([BOX_A]),
        build_predictions([BOX_A, BOX_B, BOX_C], [0.9, 0.8, 0.1]),
        build_predictions([BOX_A], [0.6]),
        build_predictions(),
    ]
    return compute_metrics(samples, predictions, ["cat"], score_thresholds=[0.5])


def test_count_errors_use_score_threshold(counting_metrics):
    cat = counting_metrics["classes"]["cat"]
    assert (cat["count_bias"], cat["count_mae"]) == (1 / 4, 3 / 4)


def test_false_positives_average_over_empty_images(counting_metrics):
    assert counting_metrics["false_alarms_per_empty_image"] == 1 / 2


def evaluate_jittered_boxes(rng, boxes, image_count, *, interval):
    predictions = [
        build_predictions(boxes + rng.uniform(0, 4, (len(boxes), 1)) * [1, 0, 1, 0], rng.random(len(boxes)))
        for _ in range(image_count)
    ]
    return compute_metrics([build_sample(boxes)] * image_count, predictions, ["cat"], interval=interval)


def test_interval_width_matches_sampling_variation():
    rng = np.random.default_rng(0)
    metrics = evaluate_jittered_boxes(rng, build_box_grid(1), 60, interval=True)
    repetitions = [evaluate_jittered_boxes(rng, build_box_grid(1), 60, interval=False) for _ in range(60)]
    for key in ("AP", "AP50"):
        low, high = metrics[f"{key}_interval"]
        assert low < metrics[key] < high
        assert high - low == pytest.approx(3.92 * np.std([repetition[key] for repetition in repetitions]), rel=0.3)


def test_interval_from_binned_curve_is_close_to_exact(monkeypatch):
    binned = evaluate_jittered_boxes(np.random.default_rng(0), build_box_grid(100), 30, interval=True)
    monkeypatch.setattr(bootstrap, "MAX_CURVE_POINTS", 10_000)
    exact = evaluate_jittered_boxes(np.random.default_rng(0), build_box_grid(100), 30, interval=True)
    assert binned["AP_interval"] == pytest.approx(exact["AP_interval"], abs=1e-3)


def test_interval_from_one_image_with_objects_spans_every_value():
    samples = [build_sample([BOX_A, BOX_B]), build_sample()]
    metrics = compute_metrics(samples, [build_predictions([BOX_A]), build_predictions()], ["a"], interval=True)
    assert metrics["AP50_interval"] == [0, 1]
