"""The architecture and classes that determine a network's parameters."""

from dataclasses import dataclass
from typing import Any, Self

from boxwright.artifacts.card import ModelCard
from boxwright.data.dataset import ObjectClass


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The part of a model card that is known before training is planned."""

    family: str
    preset: str
    backbone: str
    options: dict[str, Any]
    classes: tuple[ObjectClass, ...]

    @classmethod
    def from_card(cls, card: ModelCard) -> Self:
        return cls(
            family=card.family, preset=card.preset, backbone=card.backbone, options=card.options, classes=card.classes
        )

    @property
    def names(self) -> list[str]:
        return [category.name for category in self.classes]
