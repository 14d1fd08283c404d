"""Precision and recall of the report's likely annotation errors, on label errors planted in a validation split."""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np

import boxwright
from boxwright.evaluation.runner import collect_evaluation_inputs
from boxwright.geometry import iou
from boxwright.metrics.annotation_errors import find_annotation_errors
from boxwright.metrics.error_analysis import classify_errors
from boxwright.metrics.matching import match_predictions

PLANTED_TYPES = ("missing", "spurious", "wrong class", "shifted")
SHIFT_RANGE = (0.35, 0.7)  # of the box's width or height, which leaves an IoU of 0.48 to 0.18
SEED_COUNT = 10


def shift_box(box, image_size, rng):
    """Move `box` along one axis, toward the side that has more room, and clip it to the image."""
    axis = rng.integers(2)
    direction = 1 if box[axis] + box[axis + 2] < image_size[axis] else -1
    shifted = box.copy()
    shifted[axis::2] += direction * rng.uniform(*SHIFT_RANGE) * (box[axis + 2] - box[axis])
    return shifted.clip(0, np.tile(image_size, 2))


def plant_errors(sample, class_count, error_rate, rng):
    """Return the corrupted sample, and the (type, affected boxes) of each planted error."""
    boxes = list(sample.boxes.copy())
    labels = list(sample.labels)
    removed_indices = []
    planted = []
    for index in np.flatnonzero(sample.is_evaluated & (rng.random(len(boxes)) < error_rate)):
        box = sample.boxes[index]
        error_type = rng.choice(PLANTED_TYPES)
        affected_boxes = [box]
        if error_type == "missing":
            removed_indices.append(index)
        elif error_type == "wrong class":
            labels[index] = (labels[index] + rng.integers(1, class_count)) % class_count
        elif error_type == "shifted":
            boxes[index] = shift_box(box, sample.size, rng)
            affected_boxes.append(boxes[index])
        else:
            size = box[2:] - box[:2]
            corner = rng.random(2) * (sample.size - size)
            affected_boxes = [np.concatenate([corner, corner + size])]
            boxes += affected_boxes
            labels.append(rng.integers(class_count))
        planted.append((str(error_type), np.array(affected_boxes)))
    padding = (0, len(boxes) - len(sample.boxes))
    corrupted = replace(
        sample.from_boxes(sample.path, sample.size, boxes, labels),
        crowd=np.pad(sample.crowd, padding),
        difficult=np.pad(sample.difficult, padding),
    )
    return corrupted.filter_objects(np.isin(np.arange(len(boxes)), removed_indices, invert=True)), planted


def list_flagged_boxes(matches):
    """Return the (image index, box) of each likely annotation error: its predicted box, or else its labeled one."""
    errors = find_annotation_errors(matches, classify_errors(matches))
    flagged = [
        (matches.image_indices[index], matches.predictions.boxes[matches.prediction_indices[index]])
        for index in errors.contradicting_indices
    ]
    ground_truth = matches.ground_truth
    return flagged + [(ground_truth.image_indices[i], ground_truth.boxes[i]) for i in errors.spurious_gt_indices]


def measure(samples, predictions, class_count, error_rate, list_flagged=list_flagged_boxes):
    """An entry is correct if it has an IoU of 0.5 with a planted error that no earlier entry has."""
    planted_counts = Counter()
    found_counts = Counter()
    flagged_count = 0
    for seed in range(SEED_COUNT):
        rng = np.random.default_rng(seed)
        corrupted, planted = zip(*(plant_errors(s, class_count, error_rate, rng) for s in samples), strict=True)
        planted_counts.update(error_type for errors in planted for error_type, _ in errors)
        for image_index, box in list_flagged(match_predictions(corrupted, predictions, class_count, 0.5)):
            flagged_count += 1
            for position, (error_type, affected_boxes) in enumerate(planted[image_index]):
                if iou(affected_boxes, box).max() >= 0.5:
                    found_counts[error_type] += 1
                    del planted[image_index][position]
                    break
    recalls = ", ".join(f"{name} {found_counts[name] / max(planted_counts[name], 1):.2f}" for name in PLANTED_TYPES)
    return (
        f"error rate {error_rate:.0%}: {flagged_count / SEED_COUNT:.1f} listed, "
        f"precision {found_counts.total() / max(flagged_count, 1):.2f}, "
        f"recall {found_counts.total() / max(planted_counts.total(), 1):.2f} ({recalls})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="voc-fast")
    arguments = parser.parse_args()
    dataset = boxwright.read_dataset(arguments.data)
    samples = dataset.split("val")[1::2]  # The rules' constants were chosen on the other half of VOC's.
    predictions = collect_evaluation_inputs(boxwright.load(arguments.model), samples, dataset.names).predictions
    for error_rate in (0, 0.02, 0.05, 0.1):
        print(measure(samples, predictions, len(dataset.names), error_rate))


if __name__ == "__main__":
    main()
