"""The mask branch of Mask R-CNN (He et al., 2017), which segments the object in a box from its pooled features."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boxwright.geometry import sides
from boxwright.nn.layers import ChannelNorm, ConvBlockFactory, create_output_layer
from boxwright.nn.pooling import compute_bin_centers, pool_regions
from boxwright.nn.sampling import SampledProposals
from boxwright.nn.targets import Targets

POOLED_SIZE = 14
MASK_SIZE = 28
HIDDEN_CHANNELS = 48
MASKS_PER_IMAGE = 6


def project_masks_on_boxes(masks: Tensor, mask_boxes: Tensor, boxes: Tensor) -> Tensor:
    """Resample uint8 (K, m, m) masks that span `mask_boxes` to (K, MASK_SIZE, MASK_SIZE) targets that span `boxes`."""
    points = compute_bin_centers(boxes, MASK_SIZE) - mask_boxes[:, None, None, :2]
    grid = 2 * points / sides(mask_boxes)[:, None, None] - 1
    return F.grid_sample(masks[:, None] / 255, grid, align_corners=False)[:, 0]


class MaskHead(nn.Module):
    def __init__(self, in_channels: int, strides: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.strides = strides
        blocks = ConvBlockFactory(ChannelNorm)  # A step may have too few boxes for batch statistics.
        # Four coordinate channels (x, y, x², y²) help to separate an object from its neighbors.
        self.layers = nn.Sequential(
            blocks.create_conv(in_channels + 4, HIDDEN_CHANNELS, relu=True),
            blocks.create_residual(HIDDEN_CHANNELS, kernel_size=5),
            blocks.create_residual(HIDDEN_CHANNELS),
            nn.ConvTranspose2d(HIDDEN_CHANNELS, HIDDEN_CHANNELS // 2, 2, 2),
            nn.ReLU(),
        )
        self.classes = create_output_layer(HIDDEN_CHANNELS // 2, class_count, 0.0)

    def forward(self, feature_maps: Sequence[Tensor], batch_indices: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        """Return (K, MASK_SIZE, MASK_SIZE) logits. Only the mask of each box's own class is computed."""
        pooled = pool_regions(feature_maps, self.strides, batch_indices, boxes, POOLED_SIZE)
        coordinates = compute_bin_centers(boxes.new_tensor([[-2, -2, 2, 2]]), POOLED_SIZE)
        coordinates = coordinates.permute(0, 3, 1, 2).expand(pooled.shape[0], -1, -1, -1)
        pooled = torch.cat([pooled, coordinates, coordinates.square()], 1).contiguous(memory_format=torch.channels_last)
        weights = self.classes.weight[labels]
        biases = self.classes.get_parameter("bias")[labels, None, None]
        return (self.layers(pooled) * weights).sum(1) + biases

    def compute_loss(self, feature_maps: Sequence[Tensor], sample: SampledProposals, targets: Targets) -> Tensor:
        """Return the binary cross-entropy over a random subset of the positives whose object has a mask."""
        has_mask = targets.masks.flatten(1).any(1)[sample.gt_indices]
        indices = has_mask.nonzero()[:, 0]
        indices = indices[torch.randperm(len(indices))[: MASKS_PER_IMAGE * len(feature_maps[0])]]
        if not len(indices):
            return feature_maps[0].new_zeros((), dtype=torch.float32)
        batch_indices = sample.batch_indices[sample.is_positive][indices]
        boxes = sample.boxes[sample.is_positive][indices]
        gt_indices = sample.gt_indices[indices]
        target_masks = project_masks_on_boxes(targets.masks[gt_indices], targets.mask_boxes[gt_indices], boxes)
        logits = self(feature_maps, batch_indices, boxes, targets.labels[gt_indices])
        return F.binary_cross_entropy_with_logits(logits, target_masks)
