import torch
from hypothesis import given
from hypothesis import strategies as st

from boxwright.geometry import Matches
from boxwright.models.rcnn import RcnnOptions
from boxwright.nn.sampling import match_and_sample, sample_matches
from support.networks import create_targets


@given(st.integers(0, 50), st.integers(0, 50))
def test_sample_matches_caps_positives_and_fills_with_negatives(positive_count, negative_count):
    labels = torch.tensor([1] * positive_count + [0] * negative_count + [2] * 9)
    indices = sample_matches(Matches(labels, labels == 1, labels == 0), 32, 0.25)
    expected_positives = min(positive_count, 8)
    assert labels[indices].tolist() == [1] * expected_positives + [0] * min(negative_count, 32 - expected_positives)
    assert len(indices.unique()) == len(indices)


def test_match_and_sample_excludes_rcnn_crops_inside_crowd():
    proposals = torch.tensor([[10.0, 10, 30, 30], [0, 0, 50, 50], [100, 100, 130, 130]])
    sample = match_and_sample(
        [proposals], create_targets([0, 0, 50, 50], is_ignored=True), RcnnOptions().sampler_config
    )
    assert sample.boxes.tolist() == [[100, 100, 130, 130]]
    assert sample.is_positive.tolist() == [False]
