"""Batches of warped region proposals, for fine-tuning R-CNN's CNN as a classifier (Girshick et al., 2014)."""

import numpy as np
import torch

from boxwright.artifacts.card import PreprocessConfig
from boxwright.images.crops import warp_regions
from boxwright.nn.sampling import SamplerConfig, add_ground_truth_to_proposals, match_and_sample
from boxwright.nn.targets import Targets
from boxwright.training.loaders.batch import Batch, BatchLoader


class CropLoader:
    """Samples proposals in the views of `image_loader`, and warps each to a square crop.

    In the resulting targets a batch index denotes a crop. A positive crop has one object, and a negative crop none.
    """

    def __init__(
        self,
        image_loader: BatchLoader,
        *,
        preprocess_config: PreprocessConfig,
        sampler_config: SamplerConfig,
        seed: int,
    ) -> None:
        self._image_loader = image_loader
        self._crop_size = preprocess_config.crop
        self._context = preprocess_config.context
        self._sampler_config = sampler_config
        self._seed = seed

    def load_batch(self, step: int, progress: float) -> Batch:
        """Return the crops of this rank's views for `step`."""
        image_batch = self._image_loader.load_batch(step, progress)
        targets = image_batch.targets
        proposals = add_ground_truth_to_proposals(targets.split_proposals_by_image(len(image_batch.images)), targets)
        # Batches may be prefetched on other threads, so the global generator would not be reproducible.
        rng = torch.Generator().manual_seed(hash((self._seed, step)) % 2**63)
        sampled = match_and_sample(proposals, targets, self._sampler_config, rng)

        crops = []
        for batch_index, image in enumerate(image_batch.images):
            boxes = sampled.boxes[sampled.batch_indices == batch_index]
            crops.append(warp_regions(image.numpy(), boxes.numpy(), self._crop_size, self._context))

        # A crop inherits the unlabeled classes of its view. R-CNN trains without mosaics, so a view has one image.
        is_same_view = sampled.batch_indices[:, None] == targets.unlabeled_batch_indices
        crop_indices, unlabeled_indices = is_same_view.nonzero(as_tuple=True)
        crop_box = torch.tensor([0, 0, self._crop_size, self._crop_size], dtype=torch.float32)
        crop_targets = Targets(
            batch_indices=sampled.is_positive.nonzero()[:, 0],
            boxes=targets.boxes[sampled.gt_indices],
            labels=targets.labels[sampled.gt_indices],
            is_ignored=targets.is_ignored[sampled.gt_indices],
            unlabeled_boxes=crop_box.repeat(len(crop_indices), 1),
            unlabeled_labels=targets.unlabeled_labels[unlabeled_indices],
            unlabeled_batch_indices=crop_indices,
        )
        images = torch.from_numpy(np.concatenate(crops))
        return Batch(images=images, targets=crop_targets, sample_indices=image_batch.sample_indices)
