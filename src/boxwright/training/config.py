"""The options of a run. They are stored in `run.json`, so that resuming needs none of them repeated."""

import math
from typing import Any

import msgspec

from boxwright.artifacts.card import MAX_INPUT_SIZE
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.validation import require_between, require_choice

DEFAULT_AUGMENTATIONS = ("mosaic", "scale", "flip", "colour")
AUGMENTATIONS = (*DEFAULT_AUGMENTATIONS, "vertical_flip", "rotate90")


class TrainingConfig(msgspec.Struct, frozen=True, kw_only=True):
    """Each field is a keyword of `boxwright.train`. None leaves the choice to the trainer."""

    family: str | None = None
    preset: str | None = None
    backbone: str | None = None
    options: dict[str, Any] = {}  # specific to the family
    pretrained: bool = True
    warm_start: bool = True
    minutes: float | None = None
    epochs: int | None = None
    latency: float | None = None  # in milliseconds
    size: int | None = None
    tile: int | None = None
    batch_size: int | None = None
    start_from: str | None = None
    teacher: str | None = None
    unlabelled: str | None = None
    train_split: str | None = None
    val_split: str | None = None
    group_by: str | None = None
    augmentations: tuple[str, ...] = DEFAULT_AUGMENTATIONS
    seed: int = 0
    learning_rate: float | None = None
    cross_validate: bool = True
    self_contained: bool = False

    def __post_init__(self) -> None:
        if self.minutes is not None and self.epochs is not None:
            raise BoxwrightError(
                f"{format_parameter('minutes', self.minutes)} and {format_parameter('epochs', self.epochs)} "
                "both set the budget. Give one of them, not both."
            )
        if self.unlabelled and not (self.teacher or self.latency):
            raise BoxwrightError(
                f"{format_parameter('unlabelled', self.unlabelled)} needs a {format_parameter('teacher')} "
                "to pseudo-label its images."
            )
        require_between("minutes", self.minutes, 0.01, 100_000)
        require_between("epochs", self.epochs, 1, 100_000)
        require_between("latency", self.latency, 0.01, 1e6)
        require_between("size", self.size, 64, MAX_INPUT_SIZE)
        require_between("tile", self.tile or None, 32, 100_000)
        require_between("batch_size", self.batch_size, 1, 4096)
        require_between("learning_rate", self.learning_rate, 1e-7, 1)
        require_between("seed", self.seed, 0, 2**32 - 1)
        for name in self.augmentations:
            require_choice("augmentations", name, AUGMENTATIONS)

    @property
    def budget_seconds(self) -> float:
        """Infinite for a budget in epochs."""
        return 60 * (self.minutes or math.inf)
