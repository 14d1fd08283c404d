import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from boxwright.nn.pooling import pool_regions, sample_points

STRIDES = (8, 16, 32)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))
def test_sample_points_matches_grid_sample_with_border_padding(batch_size, height, width):
    torch.manual_seed(0)
    features = torch.randn(batch_size, 5, height, width)
    map_size = torch.tensor([width, height]).float()
    points = (torch.rand(batch_size, 30, 2) * 2 - 0.5) * map_size
    expected = F.grid_sample(features, (2 * points / map_size - 1)[:, None], padding_mode="border", align_corners=False)
    actual = sample_points(features, torch.arange(batch_size), points)
    torch.testing.assert_close(actual, expected[:, :, 0].transpose(1, 2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["pyramid", "single_level", "max"])
@pytest.mark.parametrize(("box_size", "level"), [(40, 0), (130, 1), (300, 2)])
def test_pool_regions_matches_torchvision(box_size, level, variant):
    feature_maps = [torch.randn(2, 3, 384 // stride, 448 // stride) for stride in STRIDES]
    boxes = torch.tensor([[33.0, 41, 33 + box_size, 41 + box_size]] * 2)
    batch_indices = torch.tensor([1, 0])
    reference_arguments = (feature_maps[level], torch.cat([batch_indices[:, None], boxes], 1), 5, 1 / STRIDES[level])
    if variant == "max":
        actual = pool_regions(feature_maps, STRIDES, batch_indices, boxes, 5, "max")
        expected = ops.roi_pool(*reference_arguments)
    elif variant == "pyramid":
        actual = pool_regions(feature_maps, STRIDES, batch_indices, boxes, 5)
        expected = ops.roi_align(*reference_arguments, sampling_ratio=1, aligned=True)
    else:
        actual = pool_regions([feature_maps[level]], [STRIDES[level]], batch_indices, boxes, 5)
        expected = ops.roi_align(*reference_arguments, sampling_ratio=2, aligned=True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))
def test_sample_points_in_training_matches_grid_sample_and_its_gradient(batch_size, height, width):
    torch.manual_seed(0)
    features = torch.randn(batch_size, 5, height, width, requires_grad=True)
    map_size = torch.tensor([width, height]).float()
    points = (torch.rand(batch_size, 30, 2) * 2 - 0.5) * map_size
    grid = (2 * points / map_size - 1)[:, None]
    expected = F.grid_sample(features, grid, padding_mode="border", align_corners=False)[:, :, 0].transpose(1, 2)
    actual = sample_points(features, torch.arange(batch_size), points)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(samples.square().sum(), features) for samples in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
