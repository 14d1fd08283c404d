import copy

import pytest
import torch
from torch import nn

from boxwright.training.optimizer import (
    MOMENTUM,
    WEIGHT_DECAY,
    Muon,
    build_optimizers,
    compute_lr_multiplier,
    flatten_optimizer_states,
    load_optimizer_states,
    orthogonalize_matrices,
)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_module():
    return nn.Sequential(
        nn.Conv2d(4, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.Conv2d(8, 2, 1)
    )


def run_steps(module, optimizers, step_count):
    images = torch.linspace(-1, 1, 4 * 64).reshape(1, 4, 8, 8).sin()
    for _ in range(step_count):
        module.zero_grad()
        module(images).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(("progress", "expected"), [(0, 0.1), (0.015, 0.6), (0.03, 1), (0.4, 1), (0.7, 0.5), (1, 0)])
def test_lr_multiplier_warms_up_holds_and_decays(progress, expected):
    assert compute_lr_multiplier(progress) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(8, 32), (32, 8)])
def test_orthogonalize_matrices_approximates_the_polar_factor(shape):
    matrices = torch.randn(3, *shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    errors = torch.linalg.matrix_norm(orthogonalize_matrices(matrices) - left @ right, ord=2)
    assert errors.max() < 0.35  # The iteration leaves singular values between about 0.68 and 1.2.


def test_orthogonalize_matrices_keeps_zero():
    assert not orthogonalize_matrices(torch.zeros(1, 4, 6)).any()


def test_muon_matches_pytorch():
    initial = torch.randn(16, 36)
    actual = nn.Parameter(initial.reshape(16, 4, 3, 3).clone())
    expected = nn.Parameter(initial.clone())
    optimizer = Muon([{"params": [actual], "lr": 0.01}], bfloat16=False)
    reference = torch.optim.Muon(
        [expected], lr=0.01, weight_decay=WEIGHT_DECAY, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        expected.grad = torch.randn(16, 36)
        actual.grad = expected.grad.reshape(actual.shape).clone()
        optimizer.step()
        reference.step()
    error = (actual.flatten(1) - expected).norm() / (expected - initial).norm()
    assert error < 0.05  # PyTorch iterates in bfloat16.


def test_build_optimizers_assigns_only_normalized_dense_convolutions_to_muon():
    module = create_module()
    muon, adam = build_optimizers([(module, 0.1)], bfloat16=False)
    names = {parameter: name for name, parameter in module.named_parameters()}
    groups = [[names[parameter] for parameter in group["params"]] for group in muon.param_groups + adam.param_groups]
    assert groups == [["0.weight"], ["2.weight", "3.weight"], ["1.weight", "1.bias", "3.bias"]]
    assert [group["weight_decay"] for group in adam.param_groups] == [WEIGHT_DECAY, 0]


def test_build_optimizers_omits_frozen_parameters():
    optimizers = build_optimizers([(create_module().requires_grad_(False), 0.1)], bfloat16=False)
    assert not [group for optimizer in optimizers for group in optimizer.param_groups if group["params"]]


def test_optimizer_states_restore_exactly():
    module = create_module()
    optimizers = build_optimizers([(module, 0.01)], bfloat16=False)
    run_steps(module, optimizers, 2)
    restored_module = copy.deepcopy(module)
    restored_optimizers = build_optimizers([(restored_module, 0.01)], bfloat16=False)
    load_optimizer_states(restored_optimizers, copy.deepcopy(flatten_optimizer_states(optimizers)))
    run_steps(module, optimizers, 2)
    run_steps(restored_module, restored_optimizers, 2)
    torch.testing.assert_close(restored_module.state_dict(), module.state_dict(), rtol=0, atol=0)
