"""The region proposal network, which predicts objectness and box deltas at every anchor.

Ren et al., "Faster R-CNN: Towards Real-Time Object Detection with Region Proposal Networks", 2015, section 3.1.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from boxwright.geometry import BoxCoder, anchor_shapes, anchors_at, centres
from boxwright.nn.anchor_points import create_cell_boxes, flatten_levels, get_pyramid_levels
from boxwright.nn.layers import ConvBlockFactory, create_output_layer
from boxwright.nn.losses import box_loss, objectness_loss
from boxwright.nn.pooling import get_map_size
from boxwright.nn.sampling import SampledProposals, SamplerConfig, match_and_sample
from boxwright.nn.targets import Targets

BOX_CODER = BoxCoder()
ANCHOR_SAMPLER = SamplerConfig(
    batch_size_per_image=256,
    positive_fraction=0.5,
    positive_iou=0.7,
    negative_iou_range=(0.0, 0.3),
    allow_low_quality_matches=True,
)
NMS_IOU = 0.7
PRE_NMS_ANCHORS_PER_PROPOSAL = 6
BOX_LOSS_WEIGHT = 4.0


class RegionProposalNetwork(nn.Module):
    """`anchor_sizes` are in pixels on the finest level, and double on each following level."""

    anchor_shapes: Tensor

    def __init__(
        self,
        channels: int,
        strides: Sequence[int],
        anchor_sizes: Sequence[float],
        aspect_ratios: Sequence[float],
        blocks: ConvBlockFactory,
    ) -> None:
        super().__init__()
        self.strides = strides
        shapes = torch.from_numpy(anchor_shapes(anchor_sizes, aspect_ratios))
        self.register_buffer("anchor_shapes", shapes, persistent=False)
        # The towers are not shared, because each level needs its own normalization statistics.
        self.towers = nn.ModuleList(blocks.create_separable(channels, channels) for _ in strides)
        self.output = create_output_layer(channels, 5 * len(shapes), 0.0)

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Return a (B, 5 A, rows, columns) map for each level: a logit and four deltas for each of A anchors."""
        return tuple(self.output(tower(level)) for tower, level in zip(self.towers, feature_maps, strict=True))

    def _flatten_outputs(self, rpn_outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return (N, 4) anchors, (B, N) objectness logits and (B, N, 4) box deltas."""
        anchors = []
        for level in get_pyramid_levels(rpn_outputs, self.strides):
            points = centres(create_cell_boxes([level], 1, rpn_outputs[0].device))
            anchors.append(anchors_at(points, self.anchor_shapes * (level.stride / self.strides[0])))
        predictions = flatten_levels(rpn_outputs).reshape(rpn_outputs[0].shape[0], -1, 5)
        return torch.cat(anchors), predictions[..., 0], predictions[..., 1:]

    @torch.no_grad()
    def generate_proposals(self, rpn_outputs: Sequence[Tensor], max_count: int) -> list[Tensor]:
        """Return between 1 and `max_count` boxes for each image, by descending objectness."""
        from torchvision.ops import nms

        anchors, logits, box_deltas = self._flatten_outputs(rpn_outputs)
        image_limits = get_map_size(rpn_outputs[0]).repeat(2) * self.strides[0]
        pre_nms_count = torch.scalar_tensor(logits.shape[1]).clamp(max=PRE_NMS_ANCHORS_PER_PROPOSAL * max_count).long()
        proposals = []
        for batch_index in range(len(logits)):
            top_logits, indices = logits[batch_index].topk(pre_nms_count)  # type: ignore[arg-type]
            boxes = BOX_CODER.decode(box_deltas[batch_index, indices], anchors[indices])
            boxes = torch.minimum(boxes.clamp(min=0), image_limits)
            boxes = torch.cat([boxes[:, :2], torch.maximum(boxes[:, 2:], boxes[:, :2] + 1)], 1)
            # ONNX NMS drops scores of 0, to which a sigmoid can round.
            keep_indices = nms(boxes, top_logits.sigmoid() + 1e-6, NMS_IOU)
            proposals.append(boxes[keep_indices[:max_count]])
        return proposals

    def compute_losses(
        self,
        rpn_outputs: Sequence[Tensor],
        targets: Targets,
        weigh_negatives: Callable[[SampledProposals], Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Return the objectness and box regression losses over a balanced sample of anchors.

        `weigh_negatives` returns the objectness weight that each sampled anchor has if it is a negative.
        """
        anchors, logits, box_deltas = self._flatten_outputs(rpn_outputs)
        sample = match_and_sample([anchors] * len(logits), targets, ANCHOR_SAMPLER)
        indices = (sample.batch_indices, sample.candidate_indices)
        target_deltas = BOX_CODER.encode(targets.boxes[sample.gt_indices], sample.boxes[sample.is_positive])
        weights = weigh_negatives(sample).masked_fill(sample.is_positive, 1) if weigh_negatives else None
        classification_loss = objectness_loss(logits[indices], sample.is_positive, weights)
        regression_loss = box_loss(box_deltas[indices][sample.is_positive], target_deltas, sampled=len(sample.boxes))
        return {"objectness": classification_loss, "anchor": BOX_LOSS_WEIGHT * regression_loss}
