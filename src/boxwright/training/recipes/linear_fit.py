"""R-CNN's linear stages: an SVM per class, and ridge regression of box deltas per class (Girshick et al., 2014).

Both results are stored in linear layers of the head, so saving and exporting need no special case.
"""

import logging
import warnings
from collections import defaultdict
from typing import cast

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import nn

from boxwright.geometry import covered_share, iou, match
from boxwright.models.rcnn import RcnnHead
from boxwright.nn.roi_heads import ROI_BOX_CODER
from boxwright.training.context import TrainingContext, TrainingState
from boxwright.training.loaders.sample import TrainingSample
from boxwright.training.recipes.region_features import Boxes, extract_region_features, get_proposal_head

log = logging.getLogger(__name__)

type FloatArray = NDArray[np.float32]

# The paper's hyperparameters, which assume features with this mean norm.
MEAN_FEATURE_NORM = 20.0
SVM_COST = 1e-3
SVM_POSITIVE_WEIGHT = 2.0
SVM_BIAS_SCALE = 10.0
RIDGE_PENALTY = 1000.0

MINING_ROUND_COUNT = 4
NEGATIVES_PER_ROUND = 2000
GROUND_TRUTH_IOU = 0.999
TRUE_POSITIVE_IOU = 0.5
MAX_IGNORED_FRACTION = 0.5  # of a region's area inside an ignore region
SATURATED_LOGIT = 20.0


class FeatureScaler:
    """Centers `features` (N, D) and scales them to the mean norm `MEAN_FEATURE_NORM`."""

    def __init__(self, features: FloatArray) -> None:
        self._mean = features.sum(0) / max(len(features), 1)
        self.scaled_features = np.subtract(features, self._mean, dtype=np.float32)
        total_norm = float(np.linalg.norm(self.scaled_features, axis=1).sum())
        self._scale = MEAN_FEATURE_NORM * len(features) / max(total_norm, 1e-6)
        self.scaled_features *= self._scale

    @torch.no_grad()
    def assign_weights(self, layer: nn.Linear, outputs: slice, weights: FloatArray, bias: FloatArray | float) -> None:
        """Set the `outputs` of a layer on unscaled features to a linear model that was fitted on the scaled ones."""
        weights = self._scale * weights
        layer.weight[outputs] = torch.as_tensor(weights)
        layer.bias[outputs] = torch.as_tensor(bias - weights @ self._mean)


def fit_hard_negative_svm(
    features: FloatArray, is_positive: NDArray[np.bool_], is_negative: NDArray[np.bool_]
) -> tuple[FloatArray, float]:
    """Return the weights and bias of a linear SVM. Each round adds the negatives that violate the margin most."""
    from sklearn.svm import LinearSVC

    svm = LinearSVC(
        C=SVM_COST,
        loss="hinge",
        class_weight={1: SVM_POSITIVE_WEIGHT},
        intercept_scaling=SVM_BIAS_SCALE,
        random_state=0,
    )
    is_active = is_positive.copy()
    mined_indices = np.random.default_rng(0).permutation(np.flatnonzero(is_negative))[:NEGATIVES_PER_ROUND]
    for _ in range(MINING_ROUND_COUNT):
        is_active[mined_indices] = True
        with warnings.catch_warnings(action="ignore"):  # The solver need not converge fully.
            svm.fit(features[is_active], is_positive[is_active].astype(int))
        weights = svm.coef_[0].astype(np.float32)
        bias = float(svm.intercept_[0])
        margins = features @ weights + bias
        hard_indices = np.flatnonzero(is_negative & ~is_active & (margins > -1))
        mined_indices = hard_indices[np.argsort(-margins[hard_indices])[:NEGATIVES_PER_ROUND]]
        if not len(mined_indices):
            break
    return weights, bias


def _fit_calibrated_svm(features: FloatArray, ious: FloatArray, negative_iou: float) -> tuple[FloatArray, float]:
    """Fit one class's SVM with Platt scaling: the sigmoid of its output is the probability of a true positive."""
    from sklearn.linear_model import LogisticRegression

    is_positive = ious >= GROUND_TRUTH_IOU
    is_negative = ious < min(negative_iou, TRUE_POSITIVE_IOU)
    if not (is_positive.any() and is_negative.any()):
        return np.zeros(features.shape[1], np.float32), SATURATED_LOGIT if is_positive.any() else -SATURATED_LOGIT
    weights, bias = fit_hard_negative_svm(features, is_positive, is_negative)
    margins = features @ weights + bias
    margin_std = max(float(margins.std()), 1e-6)
    is_valid = ~np.isnan(ious)
    calibration = LogisticRegression().fit(margins[is_valid, None] / margin_std, ious[is_valid] >= TRUE_POSITIVE_IOU)
    slope = float(calibration.coef_[0, 0]) / margin_std
    return slope * weights, slope * bias + float(calibration.intercept_[0])


def compute_class_ious(sample: TrainingSample, boxes: Boxes) -> dict[int, FloatArray]:
    """Return each box's best IoU with each class of the image, or NaN where it is neither positive nor negative."""
    ious = iou(boxes[:, None], sample.boxes) * ~sample.is_ignored
    ious[sample.is_ignored & (covered_share(boxes[:, None], sample.boxes) > MAX_IGNORED_FRACTION)] = np.nan
    class_ious = {label: ious[:, sample.labels == label].max(1) for label in np.unique(sample.labels).tolist()}
    for label in sample.unlabeled_classes:
        class_ious[label] = np.full(len(boxes), np.nan, np.float32)
    return class_ious


def fit_svms(context: TrainingContext, state: TrainingState) -> None:
    """Fit the SVMs. Positives are ground-truth boxes; negatives are proposals with a low IoU with the class."""
    head = cast(RcnnHead, state.network.head)
    assert head.svms

    def sample_regions(sample: TrainingSample, count: int, rng: Generator) -> Boxes:
        proposals = rng.permutation(_get_proposals(context, sample))[:count]
        return np.concatenate([sample.boxes[~sample.is_ignored], proposals])

    regions = extract_region_features(context, state, sample_regions, head.svm_layer)
    scaler = FeatureScaler(regions.features)
    ious_by_class = defaultdict(list)
    for sample, indices, boxes in regions.group_by_image(context.train_samples):
        for label, image_ious in compute_class_ious(sample, boxes).items():
            ious_by_class[label].append((indices, image_ious))
    for label in range(len(context.card.classes)):
        ious = np.zeros(len(regions.boxes), np.float32)
        for indices, image_ious in ious_by_class[label]:
            ious[indices] = image_ious
        weights, bias = _fit_calibrated_svm(scaler.scaled_features, ious, head.options.negative_iou)
        scaler.assign_weights(head.svms, slice(label, label + 1), weights, bias)
    log.info("Fitted the SVMs on %d regions of %d images.", len(regions.boxes), len(regions.counts_per_image))


def fit_box_ridge(context: TrainingContext, state: TrainingState) -> None:
    """Fit the box regressors, on the proposals that overlap an object by at least `ridge_iou`."""
    from sklearn.linear_model import Ridge

    head = get_proposal_head(state.network)

    def match_objects(sample: TrainingSample, boxes: Boxes) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        matches = match(iou(boxes[:, None], sample.boxes) * ~sample.is_ignored, head.options.ridge_iou, (0, 0))
        return matches.positive, matches.truth[matches.positive]

    def sample_regions(sample: TrainingSample, count: int, rng: Generator) -> Boxes:
        proposals = _get_proposals(context, sample)
        is_positive, _ = match_objects(sample, proposals)
        return rng.permutation(proposals[is_positive])[:count]

    regions = extract_region_features(context, state, sample_regions, head.roi.layer)
    scaler = FeatureScaler(regions.features)
    features = scaler.scaled_features
    labels = np.zeros(len(features), np.int64)
    box_deltas = np.zeros((len(features), 4), np.float32)
    for sample, indices, boxes in regions.group_by_image(context.train_samples):
        _, gt_indices = match_objects(sample, boxes)
        labels[indices] = sample.labels[gt_indices]
        box_deltas[indices] = ROI_BOX_CODER.encode(sample.boxes[gt_indices], boxes)
    if len(features):
        # Most classes have few examples, so each fits only the residual of a class-agnostic model.
        shared_model = Ridge(RIDGE_PENALTY).fit(features, box_deltas)
        residuals = box_deltas - shared_model.predict(features)
        for label in np.unique(labels).tolist():
            class_model = Ridge(RIDGE_PENALTY).fit(features[labels == label], residuals[labels == label])
            weights = shared_model.coef_ + class_model.coef_
            biases = shared_model.intercept_ + class_model.intercept_
            scaler.assign_weights(head.roi.offsets, slice(4 * label, 4 * label + 4), weights, biases)
    log.info("Fitted the box regressors on %d regions of %d images.", len(features), len(regions.counts_per_image))


def _get_proposals(context: TrainingContext, sample: TrainingSample) -> Boxes:
    """Return the proposals that prediction would use."""
    assert sample.proposals is not None
    return sample.proposals[: context.plan.proposal_count]
