"""The events that `train(on_progress=)` receives. This module does not import PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass


class StopTraining(Exception):  # A request, not an error.
    """Raise this in `on_progress` to end training early. The run still exports, validates and saves its model."""


@dataclass(frozen=True, kw_only=True)
class TrainingEvent:
    """The fields that all events have."""

    stage: str  # "fold", "head" or "network"; "validation" for the final metrics
    step: int  # gradient steps so far, over all stages
    epoch: float
    seconds: float  # of the budget that are used
    metrics: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class StepEvent(TrainingEvent):
    """A gradient step has ended. `metrics` holds each `<name>_loss` of its batch, and the head's `learning_rate`."""

    stage_fraction: float  # from 0 to 1


@dataclass(frozen=True, kw_only=True)
class ValidationEvent(TrainingEvent):
    """The model was evaluated. `metrics` holds `AP` and `AP50`, unless the images have no objects."""

    image_count: int


type ProgressCallback = Callable[[TrainingEvent], object]
