"""Matching anchors or proposals to ground truth, and sampling a balanced set of positives and negatives."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from boxwright.geometry import Matches, centres, iou, match
from boxwright.geometry.boxes import contains_points
from boxwright.nn.targets import Targets


class SamplerConfig(NamedTuple):
    batch_size_per_image: int
    positive_fraction: float  # an upper bound
    positive_iou: float
    negative_iou_range: tuple[float, float]
    allow_low_quality_matches: bool = False


class SampledProposals(NamedTuple):
    """K sampled anchors or proposals, P of which are positive."""

    batch_indices: Tensor  # (K,)
    candidate_indices: Tensor  # (K,) indices into the candidates of the image
    boxes: Tensor  # (K, 4)
    is_positive: Tensor  # (K,)
    gt_indices: Tensor  # (P,) indices into the targets


def sample_matches(
    matches: Matches, count: int, positive_share: float, random: torch.Generator | None = None
) -> Tensor:
    """Return up to `count` random indices: positives up to the fraction `positive_share`, then negatives."""
    return _sample_counted_matches(matches, _count_matches(matches).tolist(), count, positive_share, random)


def _count_matches(matches: Matches) -> Tensor:
    return torch.stack([matches.positive.sum(), matches.negative.sum()])


def _sample_counted_matches(
    matches: Matches, match_counts: Sequence[int], count: int, positive_fraction: float, rng: torch.Generator | None
) -> Tensor:
    """Given the numbers of positives and negatives, the host need not wait for a GPU."""

    def sample_indices(mask: Tensor, true_count: int, max_count: int) -> Tensor:
        indices = mask.nonzero_static(size=true_count)[:, 0]
        return indices[torch.randperm(true_count, generator=rng)[:max_count]]

    positive_count, negative_count = match_counts
    positive_indices = sample_indices(matches.positive, positive_count, max(round(count * positive_fraction), 1))
    negative_indices = sample_indices(matches.negative, negative_count, count - len(positive_indices))
    return torch.cat([positive_indices, negative_indices])


def _group_objects_by_image(targets: Targets, image_count: int) -> list[tuple[Tensor, Tensor]]:
    """Return the indices of each image's objects, and those of its ignored boxes."""
    keys = 2 * targets.batch_indices + targets.is_ignored
    groups = keys.argsort(stable=True).split(keys.bincount(minlength=2 * image_count).tolist())
    return list(zip(groups[::2], groups[1::2], strict=True))


def _match_candidates(boxes: Tensor, gt_boxes: Tensor, ignored_boxes: Tensor, config: SamplerConfig) -> Matches:
    ious = iou(boxes[:, None], gt_boxes)
    matches = match(ious, config.positive_iou, config.negative_iou_range, keep_best=config.allow_low_quality_matches)
    is_ignored = contains_points(ignored_boxes, centres(boxes)[:, None], include_edges=True).any(1)
    return matches._replace(negative=matches.negative & ~is_ignored)


@torch.no_grad()
def match_and_sample(
    candidates: Sequence[Tensor], targets: Targets, config: SamplerConfig, rng: torch.Generator | None = None
) -> SampledProposals:
    """Sample from the (N, 4) candidates of each image. A candidate centered in an ignored box is never a negative."""
    groups = _group_objects_by_image(targets, len(candidates))
    image_matches = [
        _match_candidates(boxes, targets.boxes[gt_indices], targets.boxes[ignored_indices], config)
        for boxes, (gt_indices, ignored_indices) in zip(candidates, groups, strict=True)
    ]
    match_counts = torch.stack([_count_matches(matches) for matches in image_matches]).tolist()
    image_samples = []
    for batch_index, matches in enumerate(image_matches):
        indices = _sample_counted_matches(
            matches, match_counts[batch_index], config.batch_size_per_image, config.positive_fraction, rng
        )
        gt_indices = F.pad(groups[batch_index][0], (0, 1))  # padded for an image without objects
        image_samples.append(
            SampledProposals(
                batch_indices=torch.full_like(indices, batch_index),
                candidate_indices=indices,
                boxes=candidates[batch_index][indices],
                is_positive=matches.positive[indices],
                gt_indices=gt_indices[matches.truth[indices]],
            )
        )
    sample = SampledProposals._make(map(torch.cat, zip(*image_samples, strict=True)))
    return sample._replace(gt_indices=sample.gt_indices[sample.is_positive])


def add_ground_truth_to_proposals(proposals: Sequence[Tensor], targets: Targets) -> list[Tensor]:
    """Append each image's ground-truth boxes to its proposals, so that every object has a positive."""
    groups = _group_objects_by_image(targets, len(proposals))
    return [torch.cat([boxes, targets.boxes[indices]]) for boxes, (indices, _) in zip(proposals, groups, strict=True)]
