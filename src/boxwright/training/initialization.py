"""The architecture and the initial weights of a run."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict

import torch
from msgspec.structs import replace
from torch import nn

from boxwright.artifacts.bundled import MODELS_DIRECTORY, WARM_START_MODEL_NAMES, resolve_model_path
from boxwright.artifacts.card import ModelCard
from boxwright.artifacts.model_file import MODEL_FILE
from boxwright.data.class_synonyms import find_equivalent_class
from boxwright.data.dataset import ObjectClass
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.inference.loading import read_model
from boxwright.models import ModelSpec, get_preset, parse_options
from boxwright.models.checkpoint import WEIGHTS_FILE, Checkpoint, load_checkpoint
from boxwright.nn.backbones import get_base_backbone_name
from boxwright.training.config import TrainingConfig

log = logging.getLogger(__name__)

DEFAULT_FAMILY = "yolo"
DEFAULT_PRESET = "accurate"
ARCHITECTURE_FIELDS = ("family", "preset", "backbone")


def read_initial_card(name: str) -> ModelCard:
    """Read the card of `start_from`, and raise unless that model has trainable weights."""
    model_path = resolve_model_path(name)
    card = read_model(model_path).card
    if source := card.source:
        raise BoxwrightError(
            f"{format_parameter('start_from', name)} was imported from {source.name}, so it has no trainable weights. "
            f"To learn from its predictions, pass it as {format_parameter('teacher')}."
        )
    if model_path.suffix == ".onnx" or not model_path.with_name(WEIGHTS_FILE).exists():
        raise BoxwrightError(
            f"{format_parameter('start_from', name)} has no trainable weights ({WEIGHTS_FILE}). "
            "Give a run directory or the name of a bundled model."
        )
    return card


def load_initial_checkpoint(name: str) -> Checkpoint:
    """Load the trainable weights of `start_from`: a run directory, a model file in one, or a bundled model's name."""
    read_initial_card(name)
    return load_checkpoint(resolve_model_path(name).with_name(WEIGHTS_FILE))


def select_tile_size(config: TrainingConfig, initial_card: ModelCard | None) -> int:
    """Return `config.tile`, or else the tile size of `start_from`. 0 means no tiling."""
    if config.tile is None and initial_card:
        return initial_card.views.tile
    return config.tile or 0


def find_warm_start_checkpoint(
    config: TrainingConfig, spec: ModelSpec, content_hashes: Iterable[str]
) -> Checkpoint | None:
    """Load the bundled model with the preset and backbone of `spec`, unless it was trained on an image of the run."""
    if not (config.warm_start and config.pretrained):
        return None
    for name in WARM_START_MODEL_NAMES:
        card = read_model(MODELS_DIRECTORY / name / MODEL_FILE).card
        if (card.preset, card.backbone) != (spec.preset, get_base_backbone_name(spec.backbone)):
            continue
        if not set(card.exposure.trained_on).isdisjoint(content_hashes):
            log.info("Not starting from %s, which was trained on some of these images.", name)
            return None
        log.info("Starting from the weights of %s. %s disables this.", name, format_parameter("warm_start", False))
        return _rename_equivalent_classes(load_checkpoint(MODELS_DIRECTORY / name / WEIGHTS_FILE), spec.names)
    return None


def _rename_equivalent_classes(checkpoint: Checkpoint, class_names: Sequence[str]) -> Checkpoint:
    """Give the checkpoint's classes their names in `class_names`, so that their weights are restored."""
    classes = tuple(
        ObjectClass(find_equivalent_class(category.name, class_names) or category.name, category.id)
        for category in checkpoint.card.classes
    )
    return checkpoint._replace(card=replace(checkpoint.card, classes=classes))


def create_model_spec(
    config: TrainingConfig, classes: Sequence[ObjectClass], initial_card: ModelCard | None = None
) -> ModelSpec:
    """Return the architecture and the classes to train. `initial_card` is that of `config.start_from`."""
    if initial_card is None:
        family = config.family or DEFAULT_FAMILY
        preset = config.preset or DEFAULT_PRESET
        default_backbone = get_preset(family, preset).backbone
        return ModelSpec(
            family=family,
            preset=preset,
            backbone=config.backbone or default_backbone,
            # Defaults are stored too, so that a later change of one cannot alter a saved network.
            options=asdict(parse_options(family, config.options)),
            classes=tuple(classes),
        )

    start_from = format_parameter("start_from", config.start_from)
    for field in ARCHITECTURE_FIELDS:
        inherited_value = getattr(initial_card, field)
        if getattr(config, field) not in (None, inherited_value):
            raise BoxwrightError(
                f"{start_from} keeps its {field}, '{inherited_value}'. "
                f"Omit {format_parameter(field, getattr(config, field))}."
            )
    inherited_options = parse_options(initial_card.family, initial_card.options)
    if parse_options(initial_card.family, initial_card.options | config.options) != inherited_options:
        raise BoxwrightError(
            f"{start_from} keeps its options. Omit {format_parameter('options')} and {format_parameter('masks')}."
        )
    # An inherited class keeps its index, and takes the id that it has in the new dataset.
    classes_by_name = {category.name: category for category in (*initial_card.classes, *classes)}
    return ModelSpec(
        family=initial_card.family,
        preset=initial_card.preset,
        backbone=initial_card.backbone,
        options=initial_card.options,
        classes=tuple(classes_by_name.values()),
    )


@torch.no_grad()
def rescale_conv_weights(head: nn.Module) -> None:
    """Scale each convolution back to its initial norm. The normalization after it keeps the outputs unchanged.

    Training grows the weights up to tenfold, which reduces their effective learning rate by the same factor.
    """
    accumulated_scale = 1.0
    for layer in head.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is None:
            initial_norm = math.sqrt(layer.out_channels / 3)  # under PyTorch's default initialization
            scale = initial_norm / float(layer.weight.norm())
            layer.weight *= scale
            accumulated_scale *= scale
        elif isinstance(layer, nn.BatchNorm2d):
            layer.get_buffer("running_mean").mul_(accumulated_scale)
            layer.get_buffer("running_var").mul_(accumulated_scale**2)
            accumulated_scale = 1.0
