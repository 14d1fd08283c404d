import torch
from torchvision.models.detection.roi_heads import fastrcnn_loss

from boxwright.geometry import iou
from boxwright.nn.roi_heads import ROI_BOX_CODER, PoolingOptions, RoiPredictions, compute_roi_losses
from boxwright.nn.sampling import match_and_sample
from support.networks import create_targets


def create_random_boxes(count):
    corners = torch.rand(count, 2) * 60 + 20
    return torch.cat([corners, corners + 4 + torch.rand(count, 2) * 60], 1)


def test_compute_roi_losses_matches_torchvision():
    torch.manual_seed(0)
    options = PoolingOptions(examples=32)
    targets = create_targets(create_random_boxes(3), [1, 0, 1])
    sample = match_and_sample([create_random_boxes(400)], targets, options.sampler_config)
    best_ious, gt_indices = iou(sample.boxes[:, None], targets.boxes).max(1)
    logits = torch.randn(32, 3)
    box_deltas = torch.randn(32, 3, 4)
    labels = (targets.labels[gt_indices] + 1) * (best_ious >= 0.5)
    target_deltas = ROI_BOX_CODER.encode(targets.boxes[gt_indices], sample.boxes)
    losses = compute_roi_losses(RoiPredictions(logits, box_deltas[:, 1:], []), sample, targets, options)
    expected = fastrcnn_loss(logits, box_deltas.flatten(1), [labels], [target_deltas])
    assert sample.is_positive.any()
    torch.testing.assert_close((losses["class"], losses["box"]), expected)
