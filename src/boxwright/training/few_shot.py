"""Selecting and fitting the linear discriminant that YOLO adds to its classifier when there are few images."""

from dataclasses import replace

import numpy as np
import torch

from boxwright.data.splits import MAX_FEW_SHOT_IMAGE_COUNT
from boxwright.geometry import centres
from boxwright.models import PRESETS, ModelSpec
from boxwright.nn.backbones import get_base_backbone_name
from boxwright.nn.discriminant import LinearDiscriminant
from boxwright.nn.network import Network
from boxwright.training.loaders.cached_views import CachedViews

MAX_FITTED_VIEW_COUNT = 300


def select_discriminant(spec: ModelSpec, image_count: int) -> ModelSpec:
    """Enable the option `discriminant` for few images and the backbone that its temperature was chosen for."""
    if spec.family != "yolo":
        return spec
    is_supported = spec.preset == "accurate" and get_base_backbone_name(spec.backbone) == PRESETS["accurate"].backbone
    is_enabled = is_supported and image_count <= MAX_FEW_SHOT_IMAGE_COUNT
    return replace(spec, options={**spec.options, "discriminant": is_enabled})


def fit_discriminant(network: Network, views: CachedViews | None) -> None:
    """Fit the head's discriminant, if it has one, to the features at the objects' centers.

    Without `views` it is disabled, as it must be once the backbone changes.
    """
    discriminant = getattr(network.head, "discriminant", None)
    if not isinstance(discriminant, LinearDiscriminant):
        return
    if views is None:
        discriminant.reset_parameters()
        return
    features = []
    labels = []
    for view_index in range(min(len(views), MAX_FITTED_VIEW_COUNT)):
        annotations = views[view_index].annotations
        feature_map = views.load_features(view_index).features[-1]
        is_target = ~annotations.is_ignored
        cells = (centres(annotations.boxes[is_target]) / network.backbone.strides[-1]).astype(int)
        columns, rows = np.minimum(cells, np.array(feature_map.shape[1::-1]) - 1).T
        features.append(feature_map[rows, columns])
        labels.append(annotations.labels[is_target])
    discriminant.fit_classes(torch.from_numpy(np.concatenate(features)), torch.from_numpy(np.concatenate(labels)))
