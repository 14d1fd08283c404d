"""Box refinement: sample features across each edge of a box, move the edge, and predict the resulting IoU.

Regressing an edge from the features at that edge is easier to learn than regressing it from a distant cell. The refiner
is class-agnostic, so it transfers to other datasets.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boxwright.geometry import iou, iou_loss, sides
from boxwright.geometry.matching import find_best_matches
from boxwright.nn.pooling import get_map_size, sample_points
from boxwright.nn.targets import Targets

FEATURE_CHANNELS = 32
HIDDEN_CHANNELS = 64
# Sampling positions and edge displacements are fractions of the box size.
ACROSS_EDGE_POSITIONS = (-0.2, -0.1, 0.0, 0.1, 0.2)  # positive is inward
ALONG_EDGE_POSITIONS = (0.125, 0.375, 0.625, 0.875)
INTERIOR_POINTS = ((0.5, 0.5), (0.3, 0.3), (0.7, 0.3), (0.3, 0.7), (0.7, 0.7))
DISPLACEMENT_SCALE = 0.05
MAX_DISPLACEMENT = 0.4  # below 0.5, so that opposite edges cannot cross

UNREFINED_IOU = 0.3  # the predicted IoU assumed for a box that is not refined
MAX_REFINED_BOXES = 4000
VOTING_IOU = 0.7
MAX_VOTERS = 1000

SAMPLES_PER_IMAGE = 32
JITTER_STD = 0.07
MIN_POSITIVE_IOU = 0.3  # A sample is regressed toward an object above this IoU.
LOSS_WEIGHT = 2.0


class RefinementConfig(NamedTuple):
    """The speed and accuracy trade-off of refinement at inference."""

    iteration_count: int
    min_score: float
    min_peak_fraction: float  # A box below this fraction of its best neighbor's score would be removed by NMS.
    use_voting: bool  # Replace each box with the weighted mean of the boxes that overlap it by `VOTING_IOU`.


def _create_sampling_points() -> Tensor:
    """Return points in the unit box: those of the left, top, right and bottom edges, then the interior ones."""
    across, along = torch.cartesian_prod(torch.tensor(ACROSS_EDGE_POSITIONS), torch.tensor(ALONG_EDGE_POSITIONS)).T
    edges = ((across, along), (along, across), (1 - across, along), (along, 1 - across))
    return torch.cat([*(torch.stack(edge, 1) for edge in edges), torch.tensor(INTERIOR_POINTS)])


class BoxRefiner(nn.Module):
    """Refines boxes from one (B, FEATURE_CHANNELS, H / stride, W / stride) feature map."""

    points: Tensor

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.register_buffer("points", _create_sampling_points(), persistent=False)
        self.context = nn.Linear(FEATURE_CHANNELS, 4 * FEATURE_CHANNELS)
        self.profile = nn.Linear(2 * len(ACROSS_EDGE_POSITIONS) * FEATURE_CHANNELS, HIDDEN_CHANNELS)
        self.layout = nn.Linear(4, HIDDEN_CHANNELS)
        self.step = nn.Linear(HIDDEN_CHANNELS, 1)
        self.rating = nn.Sequential(
            nn.Linear(4 * HIDDEN_CHANNELS, HIDDEN_CHANNELS), nn.ReLU(), nn.Linear(HIDDEN_CHANNELS, 1)
        )
        nn.init.normal_(self.step.weight, std=0.01)

    def forward(self, features: Tensor, batch_indices: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the refined (K, 4) boxes, and the (K,) logits of their predicted IoUs."""
        box_sizes = sides(boxes).clamp(min=2)
        points = (boxes[:, None, :2] + self.points * box_sizes[:, None]) / self.stride
        samples = sample_points(features.float(), batch_indices, points)
        edge_shape = (-1, 4, len(ACROSS_EDGE_POSITIONS), len(ALONG_EDGE_POSITIONS), FEATURE_CHANNELS)
        edge_samples = samples[:, : -len(INTERIOR_POINTS)].reshape(edge_shape)
        context = self.context(samples[:, -len(INTERIOR_POINTS) :].mean(1)).view(-1, 4, 1, 1, FEATURE_CHANNELS)
        edge_samples = F.relu(edge_samples + context)
        profiles = torch.cat([edge_samples.amax(3), edge_samples.mean(3)], 3).flatten(2)

        normal_sizes = box_sizes.repeat(1, 2)  # the box size perpendicular to each edge
        image_size = get_map_size(features) * self.stride
        border_distances = torch.cat([boxes[:, :2], image_size - boxes[:, 2:]], 1)
        border_distances = (border_distances / normal_sizes * 4).clamp(-1.2, 1.2)
        log_sizes = (normal_sizes / 48).log()
        layout = torch.stack([log_sizes, log_sizes[:, [1, 0, 1, 0]], border_distances, border_distances.abs()], 2)
        edge_features = F.relu(F.layer_norm(self.profile(profiles) + self.layout(layout), (HIDDEN_CHANNELS,)))

        displacements = DISPLACEMENT_SCALE * self.step(edge_features)[..., 0]
        inward_pixels = displacements.clamp(-MAX_DISPLACEMENT, MAX_DISPLACEMENT) * normal_sizes
        refined_boxes = boxes + inward_pixels * boxes.new_tensor([1, 1, -1, -1])
        return refined_boxes, self.rating(edge_features.flatten(1))[:, 0]

    def refine_candidates(
        self, features: Tensor, boxes: Tensor, scores: Tensor, peak_scores: Tensor, config: RefinementConfig
    ) -> tuple[Tensor, Tensor]:
        """Refine the high-scoring (B, N, 4) boxes, and multiply all (B, N, C) scores by the predicted IoU.

        `peak_scores` (B, N) is the maximum score in the neighborhood of each box's cell.
        """
        max_scores = scores.amax(2).flatten()
        flat_boxes = boxes.flatten(0, 1)
        is_selected = max_scores >= (config.min_peak_fraction * peak_scores.flatten()).clamp(min=config.min_score)
        # At least one box is processed, because ONNX runtimes fail on empty batches.
        selected_count = is_selected.sum().clamp(1, MAX_REFINED_BOXES)
        indices = (max_scores * is_selected).topk(selected_count).indices  # type: ignore[arg-type]
        refined_boxes = flat_boxes[indices]
        batch_indices = indices // boxes.shape[1]
        for _ in range(config.iteration_count):
            refined_boxes, iou_logits = self(features, batch_indices, refined_boxes)
        refined_ious = iou_logits.sigmoid()
        if config.use_voting:
            refined_boxes = _apply_box_voting(refined_boxes, batch_indices, max_scores[indices] * refined_ious)
        predicted_ious = torch.full_like(max_scores, UNREFINED_IOU).scatter(0, indices, refined_ious)
        predicted_ious = predicted_ious.where(is_selected, UNREFINED_IOU)
        output_boxes = flat_boxes.scatter(0, indices[:, None].expand(-1, 4), refined_boxes)
        output_boxes = output_boxes.where(is_selected[:, None], flat_boxes)
        return output_boxes.view(boxes.shape), scores * predicted_ious.view(scores.shape[0], -1, 1)

    def compute_losses(
        self,
        features: Tensor,
        boxes: Tensor,
        sampling_weights: Tensor,
        targets: Targets,
        is_partially_labeled: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the edge and IoU losses of a jittered sample of (B, N, 4) boxes, drawn by (B, N) weights.

        Where `is_partially_labeled` (B, N) is true, a box that matches no object is ignored: it may cover an object of
        an unlabeled class.
        """
        sample_count = SAMPLES_PER_IMAGE * len(boxes)
        cumulative_weights = sampling_weights.flatten().cumsum(0)
        # Drawn on the CPU, whose generator the training loop seeds.
        quantiles = torch.rand(sample_count).to(boxes.device)
        noise = torch.randn(sample_count, 4).to(boxes.device)
        indices = torch.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
        indices = indices.clamp(max=len(cumulative_weights) - 1)
        batch_indices = indices // boxes.shape[1]
        sampled_boxes = boxes.flatten(0, 1)[indices]
        sampled_boxes = sampled_boxes + JITTER_STD * noise * sides(sampled_boxes).repeat(1, 2)

        ious = iou(sampled_boxes[:, None], targets.boxes) * (batch_indices[:, None] == targets.batch_indices)
        best_ious, gt_indices = find_best_matches(ious)
        gt_boxes = F.pad(targets.boxes, (0, 0, 0, 1))[gt_indices]  # Index -1, no match, selects the padding.
        is_valid = (sampling_weights.flatten()[indices] > 0) & ~F.pad(targets.is_ignored, (0, 1))[gt_indices]
        is_positive = is_valid & (best_ious > MIN_POSITIVE_IOU)
        if is_partially_labeled is not None:
            is_valid = is_positive | (is_valid & ~is_partially_labeled.flatten()[indices])

        refined_boxes, iou_logits = self(features, batch_indices, sampled_boxes)
        edge_losses = iou_loss(refined_boxes[is_positive], gt_boxes[is_positive], "giou")
        target_ious = iou(refined_boxes.detach(), gt_boxes)
        iou_losses = F.binary_cross_entropy_with_logits(iou_logits, target_ious, reduction="none")
        return {
            "edge": LOSS_WEIGHT * edge_losses.sum() / max(len(edge_losses), 1),
            "rating": LOSS_WEIGHT * (iou_losses * is_valid).mean(),
        }


def _apply_box_voting(boxes: Tensor, batch_indices: Tensor, weights: Tensor) -> Tensor:
    voters = boxes[:MAX_VOTERS]
    is_voter = (iou(boxes[:, None], voters) > VOTING_IOU) & (batch_indices[:, None] == batch_indices[:MAX_VOTERS])
    votes = is_voter * weights[:MAX_VOTERS]
    own_weight = 1e-6  # A box without voters keeps its coordinates.
    return (votes @ voters + own_weight * boxes) / (votes.sum(1, keepdim=True) + own_weight)
