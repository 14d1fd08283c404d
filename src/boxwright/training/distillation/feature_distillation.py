"""Feature distillation: regressing the teacher's features at every cell, as in FitNets (Romero et al., 2015)."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from boxwright.geometry import Placement
from boxwright.training.distributed.process_group import SINGLE_PROCESS, DistributedContext
from boxwright.training.loaders.augmentation import ImagePlacement

DISTILLATION_STRIDE = 16
DISTILLATION_CHANNELS = 96  # principal components of the teacher's features
PCA_IMAGE_COUNT = 48
PCA_CELL_STEP = 3  # The PCA is fitted on every third cell.
MAX_CACHE_BYTES = 1_000_000_000


class TeacherFeatureMap(NamedTuple):
    """The teacher's features for one training image."""

    features: NDArray[np.float16]  # (rows, columns, channels)
    placement: Placement  # from image pixels to cells of `features`

    def transpose_axes(self) -> TeacherFeatureMap:
        """Return the map of the image with x and y swapped."""
        return TeacherFeatureMap(self.features.swapaxes(0, 1), Placement(self.placement.scale[::-1]))


class TeacherFeatures:
    """Holds each training image's teacher features, reduced by PCA and normalized to unit length.

    `feature_maps` follows the order of the samples. Images beyond its end or the memory limit are not distilled.
    """

    def __init__(
        self, feature_maps: Iterable[TeacherFeatureMap], distributed: DistributedContext = SINGLE_PROCESS
    ) -> None:
        remaining_maps = iter(feature_maps)
        first_maps = list(islice(remaining_maps, PCA_IMAGE_COUNT))
        # The sign of a principal component is arbitrary, so all ranks must use the same fit.
        mean, projection = map(torch.from_numpy, distributed.run_on_main_and_broadcast(lambda: _fit_pca(first_maps)))
        self._feature_maps: list[TeacherFeatureMap] = []
        cached_bytes = 0
        for features, placement in chain(first_maps, remaining_maps):
            components = (torch.from_numpy(features).float() - mean) @ projection
            normalized = F.normalize(components, dim=-1).half().numpy()
            self._feature_maps.append(TeacherFeatureMap(normalized, placement))
            cached_bytes += normalized.nbytes
            if cached_bytes > MAX_CACHE_BYTES:
                break

    def align_to_batch(self, layouts: Sequence[Sequence[ImagePlacement]], canvas_size: tuple[int, int]) -> Tensor:
        """Return (B, K, H / 16, W / 16) targets: the teacher's feature at the image point under each cell's center.

        Cells that show padding, or an image without teacher features, are zero.
        """
        width, height = canvas_size
        x_centers = np.arange(DISTILLATION_STRIDE / 2, width, DISTILLATION_STRIDE)
        y_centers = np.arange(DISTILLATION_STRIDE / 2, height, DISTILLATION_STRIDE)
        targets = np.zeros((len(layouts), len(y_centers), len(x_centers), DISTILLATION_CHANNELS), np.float16)
        for view_targets, layout in zip(targets, layouts, strict=True):
            for placed in layout:
                if placed.sample_index >= len(self._feature_maps):
                    continue
                feature_map = self._feature_maps[placed.sample_index]
                if placed.is_transposed:
                    feature_map = feature_map.transpose_axes()
                view_columns, map_columns = _match_cells(x_centers, placed, feature_map, axis=0)
                view_rows, map_rows = _match_cells(y_centers, placed, feature_map, axis=1)
                view_targets[np.ix_(view_rows, view_columns)] = feature_map.features[np.ix_(map_rows, map_columns)]
        return torch.from_numpy(targets).permute(0, 3, 1, 2)


def _fit_pca(feature_maps: Sequence[TeacherFeatureMap]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the (C,) mean of the features and their (C, K) projection."""
    cells_per_image = [torch.from_numpy(features).flatten(0, 1)[::PCA_CELL_STEP] for features, _ in feature_maps]
    cells = torch.cat(cells_per_image).float()
    mean = cells.mean(0)
    eigenvalues, eigenvectors = torch.linalg.eigh((cells - mean).T.cov())
    # Partial whitening (the exponent of full whitening is 0.5) keeps the largest components from dominating the loss.
    scales = eigenvalues[-DISTILLATION_CHANNELS:].clamp(min=1e-6) ** 0.25
    projection = eigenvectors[:, -DISTILLATION_CHANNELS:] / scales
    return mean.numpy(), projection.contiguous().numpy()


def _match_cells(
    cell_centers: NDArray[np.float64], placed: ImagePlacement, feature_map: TeacherFeatureMap, axis: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Along x (`axis` 0) or y (1), return the view's cells that show the image, and the teacher's cell for each."""
    view_indices = np.flatnonzero((cell_centers >= placed.window[axis]) & (cell_centers < placed.window[axis + 2]))
    image_coordinates = (cell_centers[view_indices] - placed.placement.offset[axis]) / placed.placement.scale[axis]
    map_indices = (image_coordinates * feature_map.placement.scale[axis]).astype(int)
    return view_indices, map_indices.clip(0, feature_map.features.shape[1 - axis] - 1)


class FeatureDistillationLoss(nn.Module):
    """The cosine distance between the teacher's features and a linear projection of the student's last two levels.

    The projection is discarded after training.
    """

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        # The attribute name is a checkpoint key.
        self.readers = nn.ModuleList(nn.Conv2d(in_channels, DISTILLATION_CHANNELS, 1) for in_channels in channels[-2:])

    def forward(self, features: Sequence[Tensor], teacher_features: Tensor) -> Tensor:
        """Return (B, 2): each view's summed distance, and the number of cells in that sum."""
        projections = [
            F.interpolate(projection(level), teacher_features.shape[-2:], mode="bilinear")
            for projection, level in zip(self.readers, features[-2:], strict=True)
        ]
        predicted_features = F.normalize(sum(projections[1:], projections[0]).float(), dim=1)
        valid_mask = teacher_features.any(1)
        similarity = (predicted_features * teacher_features).sum(1)
        return torch.stack([(1 - similarity) * valid_mask, valid_mask.float()], 1).sum((2, 3))
