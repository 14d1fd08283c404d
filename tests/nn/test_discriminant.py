import pytest
import torch
from torch.distributions import MultivariateNormal

from boxwright.nn import discriminant as discriminant_module
from boxwright.nn.discriminant import TEMPERATURE, LinearDiscriminant

LABELS = torch.tensor([0, 2] * 20)  # Class 1 has no example.
FEATURES = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)) + LABELS[:, None]


def compute_logit_changes(discriminant):
    """Return (N, C), for a map with one cell per row of `FEATURES`."""
    (logits,) = discriminant(FEATURES.T[None, :, None], (torch.zeros(1, 3, 1, len(FEATURES)),))
    return logits[0, :, 0].T


@pytest.fixture
def fitted_discriminant(monkeypatch):
    monkeypatch.setattr(discriminant_module, "COVARIANCE_SHRINKAGE", 0)
    discriminant = LinearDiscriminant(3, 3)
    discriminant.fit_classes(FEATURES, LABELS)
    return discriminant


def test_discriminant_penalty_is_the_gaussian_log_likelihood_ratio(fitted_discriminant):
    classes = [FEATURES[label == LABELS] for label in (0, 2)]
    covariance = sum(features.T.cov(correction=0) for features in classes) / 2
    densities = torch.stack(
        [MultivariateNormal(features.mean(0), covariance).log_prob(FEATURES) for features in classes]
    )
    expected = (densities - densities.amax(0)).T / TEMPERATURE
    torch.testing.assert_close(compute_logit_changes(fitted_discriminant)[:, [0, 2]], expected, atol=1e-4, rtol=1e-4)


def test_discriminant_leaves_class_without_examples_unchanged(fitted_discriminant):
    assert not compute_logit_changes(fitted_discriminant)[:, 1].any()


@pytest.mark.parametrize("labels", [[], [0, 0, 0], [0, 1]])
def test_discriminant_is_the_identity_without_enough_examples(fitted_discriminant, labels):
    fitted_discriminant.fit_classes(FEATURES[: len(labels)], torch.tensor(labels, dtype=torch.int64))
    assert not compute_logit_changes(fitted_discriminant).any()
