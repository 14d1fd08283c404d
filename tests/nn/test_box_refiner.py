import pytest
import torch

from boxwright.geometry import iou, sides
from boxwright.nn.box_refiner import FEATURE_CHANNELS, UNREFINED_IOU, BoxRefiner, RefinementConfig
from support.networks import create_targets

BOX = torch.tensor([8.0, 8, 40, 40])


def refine_with_large_step(score, peak_score):
    torch.manual_seed(0)
    refiner = BoxRefiner(8)
    torch.nn.init.constant_(refiner.step.bias, 1000)
    config = RefinementConfig(iteration_count=2, min_score=0.1, min_peak_fraction=0.8, use_voting=False)
    features = torch.randn(1, FEATURE_CHANNELS, 8, 8)
    boxes, scores = refiner.refine_candidates(
        features, BOX[None, None], torch.tensor([[[score]]]), torch.tensor([[peak_score]]), config
    )
    return boxes[0, 0], scores.item()


def test_refine_candidates_keeps_edges_from_crossing():
    box, _ = refine_with_large_step(0.6, 0.6)
    assert 0 < sides(box).min() < 8


@pytest.mark.parametrize(("score", "peak_score"), [(0.01, 0.01), (0.7, 0.9)], ids=["low_score", "below_peak"])
def test_refine_candidates_skips_box(score, peak_score):
    box, actual_score = refine_with_large_step(score, peak_score)
    assert box.equal(BOX)
    assert actual_score == pytest.approx(score * UNREFINED_IOU)


def test_refine_candidates_votes_among_overlapping_boxes():
    refiner = BoxRefiner(8)
    for parameter in refiner.parameters():  # no displacement, and equal predicted IoUs
        torch.nn.init.zeros_(parameter)
    boxes = torch.tensor([[[0.0, 0, 40, 40], [4, 0, 44, 40], [20, 0, 60, 40]]])
    scores = torch.tensor([[0.9, 0.3, 0.5]])
    config = RefinementConfig(iteration_count=1, min_score=0.1, min_peak_fraction=1, use_voting=True)
    actual, _ = refiner.refine_candidates(
        torch.ones(1, FEATURE_CHANNELS, 8, 8), boxes, scores[..., None], scores, config
    )
    torch.testing.assert_close(actual[0], torch.tensor([[1.0, 0, 41, 40], [1, 0, 41, 40], [20, 0, 60, 40]]))


@pytest.mark.slow
def test_box_refiner_learns_to_move_edges_onto_object():
    torch.manual_seed(0)
    gt_boxes = torch.tensor([[48.0, 32, 160, 128]])
    features = torch.zeros(1, FEATURE_CHANNELS, 24, 24)
    features[..., 4:16, 6:20] = torch.randn(FEATURE_CHANNELS, 1, 1)
    refiner = BoxRefiner(8)
    optimizer = torch.optim.Adam(refiner.parameters(), 3e-3)
    for _ in range(120):
        optimizer.zero_grad()
        losses = refiner.compute_losses(features, gt_boxes[None], torch.ones(1, 1), create_targets(gt_boxes))
        sum(losses.values()).backward()
        optimizer.step()
    shifted_boxes = gt_boxes + torch.tensor([10, -8, 12, 9])
    refined_boxes, _ = refiner(features, torch.tensor([0]), shifted_boxes)
    assert iou(shifted_boxes, gt_boxes) < 0.72
    assert iou(refined_boxes, gt_boxes) > 0.88
