"""Untrained networks and small training targets."""

import torch

from boxwright.data.dataset import ObjectClass
from boxwright.models import ModelSpec, build_network, get_preset
from boxwright.nn.targets import Targets


def create_spec(family, preset="fast", backbone=None, options=None):
    return ModelSpec(
        family=family,
        preset=preset,
        backbone=backbone or get_preset(family, preset).backbone,
        options=options or {},
        classes=(ObjectClass("a", 0), ObjectClass("b", 1)),
    )


def build_untrained_network(spec):
    torch.manual_seed(0)
    return build_network(spec, pretrained=False)


def create_targets(boxes, labels=None, *, is_ignored=False, proposals=((0, 0, 50, 50),)):
    """Return the targets of one image. The default label is 0."""
    boxes = torch.as_tensor(boxes, dtype=torch.float32).view(-1, 4)
    zeros = torch.zeros(len(boxes), dtype=torch.int64)
    return Targets(
        batch_indices=zeros,
        boxes=boxes,
        labels=zeros if labels is None else torch.tensor(labels),
        is_ignored=torch.full((len(boxes),), is_ignored),
        proposals=torch.tensor(proposals, dtype=torch.float32),
        proposal_batch_indices=torch.zeros(len(proposals), dtype=torch.int64),
    )
