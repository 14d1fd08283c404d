"""Evaluation of a trained model."""

import json
from dataclasses import replace

import numpy as np
import pytest

import boxwright
from boxwright.evaluation.precision_parity import measure_precision_parity
from support.shapes import CLASS_NAMES, draw_shapes, write_shapes


@pytest.fixture(scope="module")
def detector(trained_run_directory):
    return boxwright.load(trained_run_directory)


@pytest.fixture(scope="module")
def held_out_count(trained_run_directory):
    return len(json.loads((trained_run_directory / "split.json").read_text())["val"])


def test_evaluate_defaults_to_held_out_images(detector, shapes_dataset, held_out_count, caplog):
    metrics = boxwright.evaluate(shapes_dataset, detector)
    assert (metrics["split"], metrics["images"]) == ("held-out", held_out_count)
    assert metrics["AP"] == pytest.approx(detector.card.about["scores"]["AP"], abs=1e-3)
    assert not caplog.messages


def test_evaluate_warns_of_training_images(detector, shapes_dataset, held_out_count, caplog):
    assert boxwright.evaluate(shapes_dataset, detector, split="all")["trained_on_images"] == 80 - held_out_count
    assert "trained on" in caplog.text


def test_evaluate_matches_classes_by_name(detector, tmp_path):
    write_shapes(tmp_path, range(1000, 1010))
    expected = boxwright.evaluate(tmp_path, detector)["AP"]
    (tmp_path / "classes.txt").write_text("\n".join(CLASS_NAMES[::-1]))
    for path in tmp_path.glob("shapes*.txt"):
        path.write_text("\n".join(f"{2 - int(row[0])}{row[1:]}" for row in path.read_text().splitlines()))
    assert boxwright.evaluate(tmp_path, detector)["AP"] == pytest.approx(expected)


@pytest.mark.parametrize(("box_shift", "score_factor", "expected"), [(0, 1, True), (4, 1, False), (0, 0.8, False)])
def test_precision_parity_detects_moved_boxes_and_changed_scores(detector, box_shift, score_factor, expected):
    reference = [detector(draw_shapes(seed)[0]) for seed in range(1000, 1010)]
    candidate = [
        replace(detections, boxes=detections.boxes + box_shift, scores=detections.scores * score_factor)
        for detections in reference
    ]
    assert measure_precision_parity(reference, candidate, 0.3).is_within_tolerance() == expected


@pytest.mark.parametrize(("noise", "bias", "expected"), [(0.05, 0, True), (0.15, 0, False), (0, 0.05, False)])
def test_precision_parity_tolerates_inherent_noise_but_no_bias(detector, noise, bias, expected):
    reference = [detector(draw_shapes(seed)[0]) for seed in range(1000, 1010)]
    candidate = [
        replace(detections, scores=detections.scores + bias + noise * (-1) ** np.arange(index, index + len(detections)))
        for index, detections in enumerate(reference)
    ]
    assert measure_precision_parity(reference, candidate, 0).is_within_tolerance(0.1) == expected
