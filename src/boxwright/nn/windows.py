"""A fully convolutional window classifier, which scores every window of an image in one pass.

Sermanet et al., "OverFeat: Integrated Recognition, Localization and Detection using Convolutional Networks", 2014.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boxwright.geometry import covered_share, iou
from boxwright.geometry.matching import find_best_matches
from boxwright.nn.anchor_points import create_cell_boxes, flatten_levels, get_pyramid_levels
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.backbones.plain_cnn import ClassifierSpec, PlainCnn, create_conv_relu
from boxwright.nn.layers import create_output_layer, select_block_factory, upsample_to
from boxwright.nn.losses import merge_unlabeled_into_background, mined_class_loss
from boxwright.nn.network import Head, Options
from boxwright.nn.targets import Targets
from boxwright.nn.window_geometry import WindowGeometry

FUSED_CHANNELS = 128  # of the sum of two levels of a pretrained backbone
FEATURE_STRIDE = 16  # of the finer of those levels, in a standard backbone without `small_window`
BACKGROUND_BIAS = 5.0
MAX_IGNORED_COVERAGE = 0.7  # A window covered by an ignored box beyond this fraction is not a negative.


def create_offset_pool(pool_size: int, use_offsets: bool) -> nn.MaxPool2d:
    """Create the max pooling layer before the classifier.

    OverFeat pools at each of `pool_size`² offsets, classifies each result and interleaves the outputs. Pooling at
    stride 1 and dilating the next convolution by `pool_size` gives the same map in one pass.
    """
    return nn.MaxPool2d(pool_size, 1 if use_offsets else pool_size)


def create_classifier_layers(
    in_channels: int, spec: ClassifierSpec, use_offsets: bool, use_batch_norm: bool = False
) -> nn.Sequential:
    """Create the hidden fully connected layers, as convolutions that follow `create_offset_pool`."""
    layers = nn.Sequential()
    for index, channels in enumerate(pairwise((in_channels, *spec.hidden_channels))):
        kernel_size = spec.kernel_size if index == 0 else 1
        dilation = spec.pool_size if index == 0 and use_offsets else 1
        if use_batch_norm:
            convolution = nn.Conv2d(*channels, kernel_size, dilation=dilation, bias=False)
            layers.extend([convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(inplace=True)])
        else:
            layers.extend(create_conv_relu(*channels, kernel_size, dilation=dilation))
    return layers


@dataclass(frozen=True)
class WindowOptions(Options):
    finetune: bool | None = None  # None: only with the `fast` preset, since a large backbone is better frozen
    small_window: bool = False  # Read the levels at strides 8 and 16, which halves the window and its stride.

    def should_fine_tune(self, backbone: Backbone, preset: str) -> bool:
        if isinstance(backbone, PlainCnn):
            return True
        return preset == "fast" if self.finetune is None else self.finetune


class WindowLogits(NamedTuple):
    background: Tensor  # (B, 1, rows, columns)
    classes: Tensor  # (B, C, rows, columns)


class WindowTargets(NamedTuple):
    """Each field is (B, N)."""

    scores: Tensor  # the target probability of the matched object's class; 0 for a negative
    gt_indices: Tensor  # defined where `scores` is above 0
    is_valid: Tensor  # false for a negative on an ignored box


class WindowHead[Outputs = Any](Head[Outputs]):
    """`spec` applies to pretrained backbones; a `PlainCnn` has its own. `use_padding` adds border windows."""

    windows: WindowGeometry

    def __init__(
        self,
        backbone: Backbone,
        class_count: int,
        spec: ClassifierSpec,
        *,
        use_offsets: bool,
        use_padding: bool,
        use_fine_levels: bool,
    ) -> None:
        super().__init__()
        backbone.require_convolutional("A sliding window")
        self.has_plain_backbone = isinstance(backbone, PlainCnn)
        self._levels = slice(2) if use_fine_levels else slice(-2, None)
        feature_stride = backbone.strides[self._levels][0]
        if isinstance(backbone, PlainCnn):
            spec = backbone.classifier_spec
            self.channels = backbone.channels[0]
            self.window_size = backbone.min_input_size
            self.padding = 0
        else:
            window_cells = spec.pool_size * spec.kernel_size
            self.channels = FUSED_CHANNELS
            self.window_size = window_cells * feature_stride
            self.padding = (window_cells - 1) // 2 if use_padding else 0
            blocks = select_block_factory(is_transformer=False)
            level_channels = backbone.channels[self._levels]
            self.laterals = nn.ModuleList(blocks.create_conv(count, FUSED_CHANNELS) for count in level_channels)
        self.classifier_spec = spec
        self.stride = feature_stride if use_offsets else feature_stride * spec.pool_size
        self.first_center = self.window_size / 2 - self.padding * feature_stride
        self.pool = create_offset_pool(spec.pool_size, use_offsets)
        self.hidden = create_classifier_layers(self.channels, spec, use_offsets, not self.has_plain_backbone)
        self.background = create_output_layer(spec.hidden_channels[-1], 1, BACKGROUND_BIAS)
        self.classes = create_output_layer(spec.hidden_channels[-1], class_count, 0.0)

    def pool_features(self, features: Sequence[Tensor]) -> Tensor:
        """Fuse two levels of the backbone, and apply the classifier's max pooling."""
        if self.has_plain_backbone:
            return self.pool(features[0])
        levels = features[self._levels]
        fused, *coarse_levels = (lateral(level) for lateral, level in zip(self.laterals, levels, strict=True))
        for level in coarse_levels:
            fused = fused + upsample_to(level, fused)
        fused = F.relu(fused)
        return self.pool(F.pad(fused, (self.padding,) * 4) if self.padding else fused)

    def classify_windows(self, pooled: Tensor) -> WindowLogits:
        hidden = self.hidden(pooled)
        return WindowLogits(self.background(hidden), self.classes(hidden))

    def get_class_specific_layers(self) -> list[nn.Module]:
        return [self.classes]

    def create_window_boxes(self, logits: WindowLogits) -> Tensor:
        """Return a square of `windows.object_size` pixels at the center of each window, as (N, 4) boxes."""
        levels = get_pyramid_levels([logits.background], [self.stride])
        boxes = create_cell_boxes(levels, self.windows.object_size / self.stride, logits.background.device)
        return boxes + (self.first_center - self.stride / 2)

    def score_boxes(self, logits: WindowLogits, boxes: Tensor) -> tuple[Tensor, ...]:
        """Return (B, N, 4) boxes as (1, B N, 4), their (1, B N, C) scores, and the (B, rows, columns, C) score map."""
        score_map = torch.cat(list(logits), 1).float().permute(0, 2, 3, 1).softmax(3)[..., 1:]
        return boxes.flatten(0, 1)[None], score_map.flatten(0, 2)[None], score_map

    def compute_class_loss(self, logits: WindowLogits, matches: WindowTargets, targets: Targets) -> Tensor:
        """Return the cross-entropy over the positive windows and the hardest negatives."""
        flat_logits = flatten_levels([torch.cat(list(logits), 1)])
        is_positive = matches.scores > 0
        if targets.has_unlabeled_regions:
            batch_size, class_count = logits.classes.shape[:2]
            window_boxes = self.create_window_boxes(logits)
            is_unlabeled = targets.find_unlabeled_classes_on_grid(batch_size, window_boxes, class_count)
            flat_logits = merge_unlabeled_into_background(flat_logits, is_unlabeled, is_positive)
        labels = targets.labels[matches.gt_indices[is_positive]]
        return mined_class_loss(flat_logits[matches.is_valid], matches.scores[matches.is_valid], labels)


@torch.no_grad()
def window_targets(windows: Tensor, count: int, targets: Targets, ramp: tuple[float, float]) -> WindowTargets:
    """Match the same (N, 4) windows in each of `count` images to the ground truth.

    The target score rises linearly from 0 to 1 over the IoU range `ramp`, so the best-aligned window scores highest.
    """
    min_iou, max_iou = ramp
    is_in_image = (targets.batch_indices == torch.arange(count, device=windows.device)[:, None])[:, None]
    ious = iou(windows[:, None], targets.boxes)
    best_ious, gt_indices = find_best_matches(ious * (is_in_image & ~targets.is_ignored))
    scores = ((best_ious - min_iou) / (max_iou - min_iou)).clamp(0, 1)
    is_overlapping = (ious > min_iou) | (covered_share(windows[:, None], targets.boxes) > MAX_IGNORED_COVERAGE)
    is_ignored = (is_overlapping & is_in_image & targets.is_ignored).any(2)
    return WindowTargets(scores, gt_indices.clamp(min=0), (scores > 0) | ~is_ignored)
