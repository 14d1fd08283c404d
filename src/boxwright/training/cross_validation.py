"""Cross-validation of the head on cached features, for runs with too few images to hold any out.

Every fold's head starts from the same weights, so their average is a good initialization of the final head (Wortsman
et al., "Model soups", 2022), and the time that the folds take is not lost.
"""

from collections.abc import Callable, Collection
from pathlib import Path

import torch

from boxwright.data.dataset import Sample
from boxwright.inference.detections import PER_DETECTION_FIELDS, Detections
from boxwright.training.context import TrainingContext, TrainingState
from boxwright.training.validation import ValidationCurve, detect_with_network

FOLD_POINT_COUNT = 2  # of each fold's validation curve
INITIAL_HEAD_GROUP = "initial-head"


def train_fold(
    context: TrainingContext, state: TrainingState, fit_head: Callable[[Collection[Path], ValidationCurve], object]
) -> None:
    """Train a head without the current fold's images, and retain it and its detections in them.

    `fit_head` takes the paths to exclude from training.
    """
    progress = state.progress
    head = state.network.head
    fold_index = progress.stage_index
    samples = context.fold_samples[fold_index]
    if progress.step == 0:
        if fold_index == 0:
            state.retain_tensors(INITIAL_HEAD_GROUP, head.state_dict())
        head.load_state_dict(state.get_retained_tensors(INITIAL_HEAD_GROUP))
        progress.curve.image_count = len(samples)

    curve = ValidationCurve(context, state, samples, uses_feature_cache=True, point_count=FOLD_POINT_COUNT)
    fit_head({sample.path for sample in samples}, curve)
    if progress.stage_fraction < 1 and fold_index > 0:  # The run was stopped, and the previous fold's head is complete.
        head.load_state_dict(state.get_retained_tensors(_format_head_group(fold_index - 1)))
        return

    detections = detect_with_network(context, state.network, samples, uses_feature_cache=True)
    curve.record_point(detections)
    state.retain_tensors(_format_head_group(fold_index), head.state_dict())
    for sample_index, image_detections in enumerate(detections):
        record = image_detections.to_record()
        tensors = {name: torch.tensor(record[name]) for name in PER_DETECTION_FIELDS if name in record}
        state.retain_tensors(_format_detections_group(fold_index, sample_index), tensors)


def average_fold_heads(context: TrainingContext, state: TrainingState) -> None:
    """Set the head's weights and batch norm statistics to their mean over the folds."""
    heads = [state.get_retained_tensors(_format_head_group(index)) for index in range(len(context.fold_samples))]
    averages = {name: torch.stack([head[name] for head in heads]).float().mean(0) for name in heads[0]}
    state.network.head.load_state_dict(averages)


def get_out_of_fold_detections(context: TrainingContext, state: TrainingState) -> tuple[list[Sample], list[Detections]]:
    """Return the images of the completed folds, and the detections of the heads that were not trained on them."""
    samples = []
    detections = []
    for fold_index, fold_samples in enumerate(context.fold_samples):
        for sample_index, sample in enumerate(fold_samples):
            tensors = state.get_retained_tensors(_format_detections_group(fold_index, sample_index))
            if tensors:
                width, height = sample.size
                record = {"classes": context.card.names, "width": width, "height": height}
                samples.append(sample)
                detections.append(Detections.from_record(record | {name: tensors[name].numpy() for name in tensors}))
    return samples, detections


def _format_head_group(fold_index: int) -> str:
    return f"fold-{fold_index}-head"


def _format_detections_group(fold_index: int, sample_index: int) -> str:
    return f"fold-{fold_index}-detections-{sample_index}"
