"""One vector per image, for measuring how much images differ from each other in a model's feature space."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from boxwright.images.decoding import Pixels

MAX_CHANNEL_COUNT = 384  # Adjacent channels of a wider tensor are merged, which bounds the memory per image.
LAYOUT_SIZE = 4
COLOR_BIN_COUNT = 4  # for each of R, G and B
MIN_RELATIVE_DEVIATION = 0.1  # of the median; keeps the noise of a nearly constant dimension from being amplified


class ImageEmbedding(NamedTuple):
    """Three vectors that describe an image."""

    class_scores: NDArray[np.float32]  # each class's highest score
    features: NDArray[np.float32]  # empty if the model exposes no feature maps
    colors: NDArray[np.float32]


def compute_embedding(
    candidate_scores: NDArray[np.float32], activations: Iterable[NDArray[Any]], pixels: Pixels
) -> ImageEmbedding:
    """Describe the view `pixels` by its (N, C) scores, and by those of `activations` that are (1, C, H, W) maps.

    Each channel is pooled twice: its mean describes the scene, and its maximum the small objects.
    """
    pooled_maps = [np.zeros(0, np.float32)]
    for activation in activations:
        if activation.ndim == 4:
            pooled_maps += map(_merge_channels, (activation.mean((0, 2, 3)), activation.max((0, 2, 3))))
    layout = cv2.resize(pixels, (LAYOUT_SIZE, LAYOUT_SIZE), interpolation=cv2.INTER_AREA)
    histogram = cv2.calcHist([pixels], [0, 1, 2], None, [COLOR_BIN_COUNT] * 3, [0, 256] * 3)
    return ImageEmbedding(
        class_scores=_merge_channels(candidate_scores.max(0, initial=0)),
        features=np.concatenate(pooled_maps, dtype=np.float32),
        colors=np.concatenate([layout.ravel() / 255, np.sqrt(histogram.ravel() / histogram.sum())], dtype=np.float32),
    )


def _merge_channels(values: NDArray[np.float32]) -> NDArray[np.float32]:
    group_size = -(-len(values) // MAX_CHANNEL_COUNT)
    return np.maximum.reduceat(values, np.arange(0, len(values), group_size))


def stack_embeddings(embeddings: Sequence[ImageEmbedding]) -> NDArray[np.float32]:
    """Return an (N, D) matrix of class scores and features, whose columns have zero mean and similar variance.

    Colors replace the features if there are none, or if their length depends on the image, as in some imported graphs.
    """
    feature_lengths = {len(embedding.features) for embedding in embeddings}
    has_features = len(feature_lengths) == 1 and 0 not in feature_lengths
    matrix = np.stack(
        [
            np.concatenate([embedding.class_scores, embedding.features if has_features else embedding.colors])
            for embedding in embeddings
        ]
    )
    np.nan_to_num(matrix, copy=False, posinf=0, neginf=0)
    deviations = matrix.std(0)
    matrix -= matrix.mean(0)
    matrix /= deviations + MIN_RELATIVE_DEVIATION * np.median(deviations) + 1e-6
    return matrix
