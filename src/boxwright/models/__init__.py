"""The detector families. A family that reuses a training recipe is one module here and one row of `FAMILIES`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.inspect import DataclassType, Type, UnionType, VarTupleType, type_info

from boxwright.errors import BoxwrightError, format_parameter
from boxwright.models.fast_rcnn import FastRcnnHead, FastRcnnOptions
from boxwright.models.faster_rcnn import FasterRcnnHead, FasterRcnnOptions
from boxwright.models.overfeat import OverFeatHead, OverFeatOptions
from boxwright.models.rcnn import RcnnHead, RcnnOptions
from boxwright.models.sliding_window import SlidingWindowHead, SlidingWindowOptions
from boxwright.models.spec import ModelSpec as ModelSpec
from boxwright.models.yolo import YoloHead, YoloOptions
from boxwright.models.yolo_grid import GridHead, GridOptions, LocalizerOptions, create_localizer_head
from boxwright.nn.backbones import build_backbone, dinov2
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.backbones.plain_cnn import PlainCnn
from boxwright.nn.network import Head, Network, Options
from boxwright.nn.windows import WindowHead
from boxwright.validation import require_choice


class Preset(NamedTuple):
    backbone: str
    is_frozen: bool  # The head is first trained on cached features of the frozen backbone.


PRESETS = {
    "accurate": Preset(dinov2.WEIGHTS.repository, is_frozen=True),
    "fast": Preset("mobilenetv4_conv_small.e2400_r224_in1k", is_frozen=False),
}
CROP_PRESETS = {**PRESETS, "accurate": Preset("mobilenetv3_large_100.ra_in1k", is_frozen=False)}
WINDOW_PRESETS = {**PRESETS, "accurate": Preset("convnext_tiny.in12k_ft_in1k", is_frozen=False)}


class Family(NamedTuple):
    create_head: Callable[[Backbone, int, str, Any], Head]  # (backbone, class_count, preset, options)
    recipe: str  # a key of `training.recipes.RECIPES`
    options_type: type[Options] = Options
    presets: Mapping[str, Preset] = PRESETS


FAMILIES = {
    "yolo": Family(YoloHead, "full_image", YoloOptions),
    "yolo-grid": Family(GridHead, "grid", GridOptions),
    "faster-rcnn": Family(FasterRcnnHead, "full_image", FasterRcnnOptions),
    "fast-rcnn": Family(FastRcnnHead, "fast_rcnn", FastRcnnOptions),
    "rcnn": Family(RcnnHead, "rcnn", RcnnOptions, CROP_PRESETS),
    "overfeat": Family(OverFeatHead, "sliding_window", OverFeatOptions, WINDOW_PRESETS),
    "sliding-window": Family(SlidingWindowHead, "sliding_window", SlidingWindowOptions, WINDOW_PRESETS),
    "localizer": Family(create_localizer_head, "grid", LocalizerOptions),
}


def get_family(name: str) -> Family:
    """Return a row of `FAMILIES`, or raise an error that lists the valid names."""
    require_choice("family", name, FAMILIES)
    return FAMILIES[name]


def get_preset(family: str, preset: str) -> Preset:
    """Return a family's preset, or raise an error that lists the valid names."""
    require_choice("preset", preset, PRESETS)
    return get_family(family).presets[preset]


def _get_option_types(family: str) -> dict[str, Type]:
    info = type_info(get_family(family).options_type)
    assert isinstance(info, DataclassType)
    return {field.name: field.type for field in info.fields}


def _is_sequence_type(option_type: Type) -> bool:
    alternatives = option_type.types if isinstance(option_type, UnionType) else (option_type,)
    return any(isinstance(alternative, VarTupleType) for alternative in alternatives)


def parse_options(family: str, values: Mapping[str, Any]) -> Options:
    """Validate a family's options. Values may be strings, with commas between the elements of a sequence."""
    option_types = _get_option_types(family)
    parsed_values = {}
    for name, value in values.items():
        if name not in option_types:
            message = (
                f"The family {family} has no option '{name}'. Its options are: {', '.join(option_types) or 'none'}."
            )
            other_families = [other for other in FAMILIES if name in _get_option_types(other)]
            if other_families:
                message += f" For '{name}', use {format_parameter('family', other_families[0])}."
            raise BoxwrightError(message)
        is_comma_separated = isinstance(value, str) and _is_sequence_type(option_types[name])
        parsed_values[name] = value.split(",") if is_comma_separated else value
    try:
        return msgspec.convert(parsed_values, get_family(family).options_type, strict=False)
    except msgspec.ValidationError as error:
        raise BoxwrightError(
            f"An option of {family} has an invalid value: {error}. The options given are {dict(values)}."
        ) from error


def build_network(spec: ModelSpec, size: int | None = None, *, pretrained: bool = True) -> Network:
    """Build a network with a new head. `size`, in pixels, applies only to backbones with a fixed input size."""
    options = parse_options(spec.family, spec.options)
    backbone = build_backbone(spec.backbone, size, pretrained=pretrained)
    head = get_family(spec.family).create_head(backbone, len(spec.classes), spec.preset, options)
    if isinstance(backbone, PlainCnn) and not isinstance(head, WindowHead):
        raise BoxwrightError(
            f"{format_parameter('backbone', spec.backbone)} is for the families overfeat and sliding-window, "
            f"not {spec.family}."
        )
    return Network(backbone, head)
