"""Backbones and classifiers from timm, with weights from safetensors files only."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from boxwright.artifacts.card import HubFile
from boxwright.artifacts.hub import download_verified_weights, resolve_weights_path
from boxwright.errors import BoxwrightError, format_parameter
from boxwright.nn.backbones import dinov2
from boxwright.nn.backbones.base import PYRAMID_STRIDES, Backbone
from boxwright.nn.layers import InputNormalization

FROZEN_STRIDE = 4  # Layers up to this stride detect edges in any dataset, and are the most expensive to train.
WEIGHTS_FILENAME = "model.safetensors"

# The default backbones of the presets.
PINNED_WEIGHTS = (
    HubFile(
        repository="timm/mobilenetv4_conv_small.e2400_r224_in1k",
        revision="331fb803779522b685cf942e15f914fb6741c1eb",
        filename=WEIGHTS_FILENAME,
        sha256="7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
    ),
    HubFile(
        repository="timm/mobilenetv3_large_100.ra_in1k",
        revision="96f46a1c52932f27492dff66c72378eb99b443a7",
        filename=WEIGHTS_FILENAME,
        sha256="f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
    ),
    HubFile(
        repository="timm/convnext_tiny.in12k_ft_in1k",
        revision="aa096f03029c7f0ec052013f64c819b34f8ad790",
        filename=WEIGHTS_FILENAME,
        sha256="a1aefa409b513cf209b085424eb3efffe4e4a9f511491bc2c12ea35209e6bb95",
    ),
)


def get_pretrained_config(name: str) -> Any:
    """Return timm's record of a model's repository, input size and normalization."""
    import timm

    try:
        config = timm.models.get_pretrained_cfg(name.removeprefix("timm/"))
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None:
        raise BoxwrightError(
            f"There is no backbone '{name}'. Give a timm name such as resnet18, or {dinov2.WEIGHTS.repository}."
        )
    return config


def resolve_timm_weights(name: str) -> Path:
    """Return the local path of a model's weights. Those in `PINNED_WEIGHTS` are verified by their hash."""
    repository = get_pretrained_config(name).hf_hub_id or f"timm/{name}"
    for weights in PINNED_WEIGHTS:
        if weights.repository == repository:
            return download_verified_weights(weights)
    return resolve_weights_path(repository, WEIGHTS_FILENAME)


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    """Call `timm.create_model` with a local weights file, so that it cannot fall back to a pickle from the hub."""
    import timm

    overlay = {"file": str(resolve_timm_weights(name)), "custom_load": False} if pretrained else None
    return timm.create_model(
        name.removeprefix("timm/"), pretrained=pretrained, pretrained_cfg_overlay=overlay, **options
    )


def _silence_unused_weights_warning() -> None:
    """Raise the level of the timm logger that reports the unused classifier weights, for the whole process."""
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


class TimmBackbone(Backbone):
    """The feature maps of a timm model at strides 8, 16 and 32, or its last map if it has none of those."""

    def __init__(self, name: str, size: int | None, pretrained: bool) -> None:
        super().__init__()
        config = get_pretrained_config(name)
        options: dict[str, Any] = {"features_only": True}
        if config.fixed_input_size:
            self.has_fixed_size = True
            self.size_divisor = size or config.input_size[-1]
            options["img_size"] = self.size_divisor
        _silence_unused_weights_warning()
        try:
            self.body = create_timm_model(name, pretrained, **options)
        except (RuntimeError, TypeError, AssertionError) as error:
            raise BoxwrightError(
                f"timm cannot extract feature maps from {format_parameter('backbone', name)}: {error}. "
                "Choose another backbone."
            ) from error
        self.normalize = InputNormalization(config.mean, config.std)
        self._is_channels_last = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")

        channels = self.body.feature_info.channels()
        strides = self.body.feature_info.reduction()
        last_index_by_stride = {stride: index for index, stride in enumerate(strides)}
        pyramid_indices = [last_index_by_stride[stride] for stride in PYRAMID_STRIDES if stride in last_index_by_stride]
        self._level_indices = pyramid_indices or [len(strides) - 1]
        self._frozen_level_index = last_index_by_stride.get(FROZEN_STRIDE)
        self.channels = tuple(channels[index] for index in self._level_indices)
        self.strides = tuple(strides[index] for index in self._level_indices)
        has_attention = any("attention" in type(module).__name__.lower() for module in self.modules())
        self.is_transformer = has_attention and self.has_fixed_size
        if not self.has_fixed_size:
            self.size_divisor = max(strides)
        self._drop_classifier_expansion()

    def _drop_classifier_expansion(self) -> None:
        """Remove the final 1×1 expansion of a mobile network, which only its classifier needs."""
        blocks = getattr(self.body, "blocks", None)
        if not isinstance(blocks, nn.Sequential):
            return
        last_block = next(blocks[-1].children())
        if type(last_block).__name__ == "ConvBnAct":
            self.channels = (*self.channels[:-1], last_block.get_parameter("conv.weight").shape[1])
            blocks[-1] = nn.Identity()

    def unfreeze_layers(self) -> None:
        self.requires_grad_(True)
        if self._frozen_level_index is None:
            return
        # The parameters that stay frozen are those that the map at FROZEN_STRIDE depends on.
        was_training = self.training
        parameters = list(self.parameters())
        example = torch.zeros(1, 3, self.size_divisor, self.size_divisor, device=parameters[0].device)
        frozen_features = self.eval().body(example)[self._frozen_level_index]
        gradients = torch.autograd.grad(frozen_features.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is None)
        self.train(was_training)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        feature_maps = self.body(self.normalize(image))
        levels = (feature_maps[index] for index in self._level_indices)
        return tuple(level.permute(0, 3, 1, 2) if self._is_channels_last else level for level in levels)
