import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from boxwright.nn.losses import compute_quality_focal_loss, merge_unlabeled_into_background, mined_class_loss


def test_mined_class_loss_selects_hardest_negatives():
    logits = torch.stack([torch.linspace(-3, 3, 100), torch.zeros(100)], 1).requires_grad_()
    target_scores = torch.zeros(100).index_fill(0, torch.tensor(99), 1)
    mined_class_loss(logits, target_scores, torch.tensor([0])).backward()
    assert logits.grad.any(1).nonzero().flatten().tolist() == [*range(32), 99]


def test_merge_unlabeled_into_background_changes_only_negatives():
    logits = torch.tensor([[0.1, 0.2, 0.7]] * 2).log()
    merged = merge_unlabeled_into_background(logits, torch.tensor([[False, True]] * 2), torch.tensor([False, True]))
    torch.testing.assert_close(merged.softmax(1), torch.tensor([[0.8, 0.2, 0], [0.1, 0.2, 0.7]]))


@given(st.floats(-100, 100), st.floats(0, 1))
def test_quality_focal_loss_matches_autograd_on_its_definition(logit, target):
    logits = torch.tensor([logit], dtype=torch.float64, requires_grad=True)
    targets = torch.tensor([target], dtype=torch.float64)
    expected = F.binary_cross_entropy_with_logits(logits, targets) * (logits.sigmoid() - targets).square()
    actual = compute_quality_focal_loss(logits, targets)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))
