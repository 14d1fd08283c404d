"""Linear discriminant analysis (LDA) of frozen backbone features, as a second classifier for few-shot training.

From a few dozen images, a head learns to localize objects much sooner than to tell their classes apart. Class means
with a shared covariance need no gradient steps and few examples.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

COVARIANCE_SHRINKAGE = 1.0  # added to the covariance's diagonal, in units of the mean variance
TEMPERATURE = 15.0  # LDA in hundreds of dimensions is overconfident.
MAX_LOGIT_PENALTY = 4.0  # limits the damage where the discriminant is wrong
UNFITTED_BIAS = -1e4


class LinearDiscriminant(nn.Module):
    """Lowers a cell's logit of each class by the margin with which LDA prefers another class.

    The logit of LDA's best class is unchanged, and so is that of a class without training examples.
    """

    weight: Tensor  # (C, D)
    bias: Tensor  # (C,)
    is_fitted: Tensor  # (C,) 0 or 1

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(class_count, channel_count))
        self.register_buffer("bias", torch.zeros(class_count))
        self.register_buffer("is_fitted", torch.zeros(class_count))

    def forward(self, features: Tensor, class_logits: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Adjust each level's (B, C, rows, columns) logits, given (B, D, H, W) features of the same images."""
        scores = F.conv2d(features, self.weight[..., None, None], self.bias)
        adjusted_logits = []
        for level in class_logits:
            level_scores = F.interpolate(scores, level.shape[-2:], mode="bilinear")
            penalties = (level_scores.amax(1, keepdim=True) - level_scores).clamp(max=MAX_LOGIT_PENALTY)
            adjusted_logits.append(level - penalties * self.is_fitted[:, None, None])
        return tuple(adjusted_logits)

    def reset_parameters(self) -> None:
        """Make `forward` the identity."""
        for buffer in self.buffers():
            buffer.zero_()

    def fit_classes(self, features: Tensor, labels: Tensor) -> None:
        """Fit to the (N, D) features of objects and their (N,) labels, with equal class priors."""
        self.reset_parameters()
        classes, class_indices = labels.unique(return_inverse=True)
        if not 1 < len(classes) < len(labels):
            return
        features = features.double()
        means = torch.stack([features[labels == label].mean(0) for label in classes])
        residuals = features - means[class_indices]
        covariance = residuals.T @ residuals / len(residuals)
        covariance.diagonal().add_(COVARIANCE_SHRINKAGE * covariance.diagonal().mean() + 1e-6)
        center = means.mean(0)
        weight = torch.linalg.solve(covariance, (means - center).T).T / TEMPERATURE
        bias = -((means + center) * weight).sum(1) / 2
        self.bias.fill_(UNFITTED_BIAS)
        self.weight[classes] = weight.to(self.weight)
        self.bias[classes] = bias.to(self.bias)
        self.is_fitted[classes] = 1
