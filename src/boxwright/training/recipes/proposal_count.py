"""Faster R-CNN's proposal count, which limits the number of objects that it can detect in an image."""

from collections.abc import Sequence
from dataclasses import replace

from boxwright.geometry import covered_share, sides
from boxwright.geometry.tiles import compute_tile_windows
from boxwright.models import ModelSpec
from boxwright.models.faster_rcnn import DEFAULT_PROPOSAL_COUNTS
from boxwright.proposals.modes import MAX_PROPOSALS
from boxwright.training.loaders.sample import TrainingSample

PROPOSALS_PER_OBJECT = 3  # The RPN's NMS leaves several proposals on an object, and some on the background.


def fit_proposal_count(spec: ModelSpec, samples: Sequence[TrainingSample], tile_size: int) -> ModelSpec:
    """Return `spec` with at least the proposals that the densest of `samples`, or of their tiles, needs."""
    if spec.family != "faster-rcnn":
        return spec
    max_object_count = max(_count_objects_in_densest_view(sample, tile_size) for sample in samples)
    required_count = min(PROPOSALS_PER_OBJECT * max_object_count, MAX_PROPOSALS)
    if required_count <= (spec.options.get("proposals") or DEFAULT_PROPOSAL_COUNTS[spec.preset]):
        return spec
    return replace(spec, options={**spec.options, "proposals": required_count})


def _count_objects_in_densest_view(sample: TrainingSample, tile_size: int) -> int:
    if not tile_size:
        return len(sample.boxes)
    windows = compute_tile_windows(sample.size, tile_size)
    # The coarser levels are only there for objects that no tile contains.
    tile_windows = windows[sides(windows).max(1) <= tile_size]
    return max(int((covered_share(sample.boxes, window) > 0).sum()) for window in tile_windows)
