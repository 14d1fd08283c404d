from dataclasses import replace

import torch

from support.networks import create_targets

BOXES = torch.tensor([[0.0, 0, 20, 20], [60, 0, 80, 20]])
TARGETS = replace(
    create_targets([]),
    unlabeled_boxes=torch.tensor([[0.0, 0, 50, 50], [50, 0, 100, 50]]),
    unlabeled_labels=torch.tensor([2, 0]),
    unlabeled_batch_indices=torch.tensor([1, 1]),
)


def test_find_unlabeled_classes_matches_image_and_region():
    is_unlabeled = TARGETS.find_unlabeled_classes(torch.tensor([0, 0, 1, 1]), BOXES.repeat(2, 1), 3)
    assert is_unlabeled.nonzero().tolist() == [[2, 2], [3, 0]]


def test_find_unlabeled_classes_on_grid_matches_image_and_region():
    assert TARGETS.find_unlabeled_classes_on_grid(2, BOXES, 3).nonzero().tolist() == [[1, 0, 2], [1, 1, 0]]
