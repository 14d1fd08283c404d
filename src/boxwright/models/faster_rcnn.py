"""Faster R-CNN (Ren et al., 2015): Fast R-CNN with a region proposal network. With a mask head it is Mask R-CNN."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

import torch
from msgspec import Meta
from torch import Tensor, nn

from boxwright.artifacts.tensor_names import PROPOSALS
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.layers import select_block_factory
from boxwright.nn.losses import compute_negative_weights
from boxwright.nn.mask_head import MaskHead
from boxwright.nn.network import ExportSpec, Head, PositiveFloats
from boxwright.nn.roi_heads import (
    MIN_ROI_STEP_COUNT,
    PoolingOptions,
    PoolingRoiHead,
    compute_roi_losses,
    decode_roi_predictions,
)
from boxwright.nn.roi_neck import RoiFeatureNeck
from boxwright.nn.rpn import RegionProposalNetwork
from boxwright.nn.sampling import SampledProposals, add_ground_truth_to_proposals, match_and_sample
from boxwright.nn.targets import Targets
from boxwright.proposals.modes import MAX_PROPOSALS

DEFAULT_PROPOSAL_COUNTS = {"fast": 100, "accurate": 300}  # by preset
TRAINING_PROPOSAL_COUNT = 100
PYRAMID_ANCHOR_SIZES = (28.0, 56.0)
SINGLE_LEVEL_ANCHOR_SIZES = (32.0, 64.0, 128.0, 256.0)


@dataclass(frozen=True)
class FasterRcnnOptions(PoolingOptions):
    anchor_sizes: PositiveFloats | None = None  # in pixels, on the finest level
    anchor_ratios: PositiveFloats = (0.5, 1.0, 2.0)
    proposals: Annotated[int, Meta(ge=1, le=MAX_PROPOSALS)] | None = None
    masks: bool = False

    def get_anchor_sizes(self) -> tuple[float, ...]:
        return self.anchor_sizes or (PYRAMID_ANCHOR_SIZES if self.pyramid else SINGLE_LEVEL_ANCHOR_SIZES)


class FasterRcnnOutputs(NamedTuple):
    feature_maps: tuple[Tensor, ...]
    rpn_outputs: tuple[Tensor, ...]


class FasterRcnnHead(Head[FasterRcnnOutputs]):
    nms_iou = 0.5
    has_region_layers = True
    min_step_count = MIN_ROI_STEP_COUNT

    def __init__(self, backbone: Backbone, class_count: int, preset: str, options: FasterRcnnOptions) -> None:
        super().__init__()
        self.options = options
        self.export_spec = ExportSpec(extra_output_names=(PROPOSALS,), has_masks=options.masks)
        self.proposal_count = options.proposals or DEFAULT_PROPOSAL_COUNTS[preset]
        self.maps = RoiFeatureNeck(backbone, preset, options.pyramid)
        channels = self.maps.out_channels
        strides = self.maps.strides
        anchor_sizes = options.get_anchor_sizes()
        blocks = select_block_factory(backbone.is_transformer)
        self.proposer = RegionProposalNetwork(channels, strides, anchor_sizes, options.anchor_ratios, blocks)
        self.roi = PoolingRoiHead(channels, strides, class_count, options)
        self.mask_head = MaskHead(channels, strides, class_count) if options.masks else None

    def forward(self, image: Tensor, *features: Tensor) -> FasterRcnnOutputs:
        feature_maps = self.maps(image, features)
        return FasterRcnnOutputs(feature_maps, self.proposer(feature_maps))

    def get_yolo_modules(self) -> dict[str, str]:
        return {"maps.pyramid": "pyramid"} if self.maps.pyramid else {}

    def get_class_specific_layers(self) -> list[nn.Module]:
        layers = self.roi.get_class_specific_layers()
        if self.mask_head:
            layers.append(self.mask_head.classes)
        return layers

    def decode_outputs(self, outputs: FasterRcnnOutputs) -> tuple[Tensor, ...]:
        (proposals,) = self.proposer.generate_proposals(outputs.rpn_outputs, self.proposal_count)
        boxes, scores = decode_roi_predictions(self.roi.predict_regions(outputs.feature_maps, proposals), proposals)
        return boxes, scores, proposals[None]

    def predict_masks(self, outputs: FasterRcnnOutputs, boxes: Tensor, labels: Tensor) -> Tensor:
        assert self.mask_head
        return self.mask_head(outputs.feature_maps, torch.zeros_like(labels), boxes, labels).sigmoid()

    def compute_losses(self, outputs: FasterRcnnOutputs, targets: Targets) -> dict[str, Tensor]:
        """Return the losses of approximate joint training: no gradient passes through proposal coordinates."""
        feature_maps = outputs.feature_maps
        proposals = self.proposer.generate_proposals(outputs.rpn_outputs, TRAINING_PROPOSAL_COUNT)
        proposals = add_ground_truth_to_proposals(proposals, targets)
        sample = match_and_sample(proposals, targets, self.options.sampler_config)
        predictions = self.roi.predict_regions(feature_maps, sample.boxes, sample.batch_indices)
        losses = compute_roi_losses(predictions, sample, targets, self.options)
        if self.mask_head:
            losses["mask"] = self.mask_head.compute_loss(feature_maps, sample, targets)
        weigh_negatives = None
        if targets.has_unlabeled_regions:
            weigh_negatives = partial(self._weigh_negative_anchors, feature_maps, targets)
        return losses | self.proposer.compute_losses(outputs.rpn_outputs, targets, weigh_negatives)

    @torch.no_grad()
    def _weigh_negative_anchors(
        self, feature_maps: Sequence[Tensor], targets: Targets, anchors: SampledProposals
    ) -> Tensor:
        """Discount the anchors that the RoI head assigns to a class that is unlabeled there."""
        logits = self.roi.predict_regions(feature_maps, anchors.boxes, anchors.batch_indices).logits
        is_unlabeled = targets.find_unlabeled_classes(anchors.batch_indices, anchors.boxes, logits.shape[1] - 1)
        return compute_negative_weights(logits.softmax(1)[:, 1:], is_unlabeled)
