"""Classification and box regression losses. IoU losses are in `boxwright.geometry`.

Each loss is 0 for an empty input, where a mean would be NaN.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

NEGATIVES_PER_POSITIVE = 3
MIN_MINED_NEGATIVES = 32


class _QualityFocalLoss(torch.autograd.Function):
    """With many classes, autograd and the `log1p` in PyTorch's cross-entropy take a quarter of a step on a CPU."""

    @staticmethod
    def forward(context: Any, logits: Tensor, target_scores: Tensor) -> Tensor:
        scores = logits.sigmoid()
        errors = scores - target_scores
        # softplus(x) = max(x, 0) - log(sigmoid(|x|)), which cannot overflow.
        cross_entropy = logits.relu().sub_(logits.abs().sigmoid_().log_()).addcmul_(logits, target_scores, value=-1)
        weighted_errors = cross_entropy.mul_(errors)
        slopes = scores.addcmul_(scores, scores, value=-1)
        context.save_for_backward(errors.pow(3).addcmul_(weighted_errors, slopes, value=2))
        return weighted_errors.mul_(errors)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return output_gradient * context.saved_tensors[0], None


def compute_quality_focal_loss(logits: Tensor, target_scores: Tensor) -> Tensor:
    """Return the elementwise quality focal loss (Li et al., "Generalized Focal Loss", 2020) with exponent 2.

    It is the binary cross-entropy times the squared error of the score. `target_scores` gets no gradient.
    """
    return _QualityFocalLoss.apply(logits, target_scores)


def objectness_loss(logits: Tensor, positive: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the mean binary cross-entropy of (K,) logits against the `positive` mask, with optional (K,) weights."""
    return F.binary_cross_entropy_with_logits(logits, positive.float(), weights, reduction="sum") / max(len(logits), 1)


def class_loss(logits: Tensor, positive: Tensor, labels: Tensor) -> Tensor:
    """Return the mean softmax cross-entropy of (K, 1 + C) logits, background first.

    `labels` has one entry for each true element of the (K,) mask `positive`.
    """
    target_indices = torch.zeros_like(positive, dtype=torch.int64).masked_scatter(positive, labels + 1)
    return F.cross_entropy(logits, target_indices, reduction="sum") / max(len(logits), 1)


def box_loss(offsets: Tensor, wanted: Tensor, *, sampled: int, beta: float = 1 / 9) -> Tensor:
    """Return the smooth L1 loss between the positives' predicted box deltas `offsets` and target deltas `wanted`.

    The sum is divided by `sampled`, the number of positives and negatives. The loss is quadratic below `beta`.
    """
    return F.smooth_l1_loss(offsets, wanted, reduction="sum", beta=beta) / max(sampled, 1)


def mined_class_loss(logits: Tensor, fit: Tensor, labels: Tensor) -> Tensor:
    """Return the softmax cross-entropy of (K, 1 + C) logits, background first, with hard negative mining.

    `fit` (K,) is the target probability of a row's class; the remainder is background. `labels` has one entry for each
    row whose `fit` is above 0.
    """
    negative_log_probabilities = -logits.log_softmax(1)
    is_positive = fit > 0
    target_scores = fit[is_positive]
    negative_losses = negative_log_probabilities[~is_positive, 0]
    class_terms = target_scores * negative_log_probabilities[is_positive].gather(1, labels[:, None] + 1)[:, 0]
    background_terms = (1 - target_scores) * negative_log_probabilities[is_positive, 0]
    positive_losses = class_terms + background_terms
    mined_count = min(max(NEGATIVES_PER_POSITIVE * len(target_scores), MIN_MINED_NEGATIVES), len(negative_losses))
    mined_losses = negative_losses.topk(mined_count).values
    return (positive_losses.sum() + mined_losses.sum()) / target_scores.sum().clamp(min=1)


def merge_unlabeled_into_background(logits: Tensor, is_unlabeled: Tensor, is_positive: Tensor) -> Tensor:
    """Move the probability of unlabeled classes to the background, in the negative rows of (..., 1 + C) logits.

    A negative's cross-entropy then accepts the background or any class in the (..., C) mask `is_unlabeled`.
    """
    is_merged = is_unlabeled & ~is_positive[..., None]
    min_logit = torch.finfo(logits.dtype).min / 2
    background_logits = logits.masked_fill(F.pad(~is_merged, (1, 0)), min_logit).logsumexp(-1, keepdim=True)
    return torch.cat([background_logits, logits[..., 1:].masked_fill(is_merged, min_logit)], -1)


def compute_negative_weights(class_probabilities: Tensor, is_unlabeled: Tensor) -> Tensor:
    """Weigh objectness negatives by the predicted probability that they are not of an unlabeled class.

    Both arguments are (..., C). Objectness is class-agnostic, and dropping every negative of a partially labeled image
    would leave none at all when each merged dataset lacks some class.
    """
    return 1 - (class_probabilities.detach() * is_unlabeled).sum(-1)
