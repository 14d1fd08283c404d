"""Backbones by name: DINOv2-small, AlexNet, a plain CNN, or any timm model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from boxwright.artifacts.hub import download_verified_weights
from boxwright.nn.backbones import alexnet, dinov2, dinov2_lora, dinov2_pruned
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.backbones.plain_cnn import ARCHITECTURES, PlainCnn
from boxwright.nn.backbones.timm_backbone import TimmBackbone, get_pretrained_config, resolve_timm_weights

DINOV2_VARIANTS = {
    dinov2.WEIGHTS.repository: dinov2.DinoV2,
    dinov2_lora.NAME: dinov2_lora.DinoV2Lora,
    dinov2_pruned.NAME: dinov2_pruned.PrunedDinoV2,
}


def get_base_backbone_name(name: str) -> str:
    """Return the backbone whose heads also fit the backbone `name`."""
    return dinov2.WEIGHTS.repository if name == dinov2_pruned.NAME else name


def download_backbone_weights(
    name: str, download_context: Callable[[], AbstractContextManager[None]] = nullcontext
) -> None:
    """Download a backbone's pretrained weights inside `download_context`, unless they are cached."""
    if name in DINOV2_VARIANTS:
        with download_context():
            download_verified_weights(dinov2.WEIGHTS)
    elif name not in (alexnet.NAME, *ARCHITECTURES):
        get_pretrained_config(name)  # Imports timm outside the context.
        with download_context():
            resolve_timm_weights(name)


def build_backbone(name: str, size: int | None = None, *, pretrained: bool = True) -> Backbone:
    """Build a backbone. `size`, in pixels, applies only to architectures with a fixed input size."""
    if name in DINOV2_VARIANTS:
        return DINOV2_VARIANTS[name](pretrained)
    if name == alexnet.NAME:
        return alexnet.AlexNet(pretrained)
    if name in ARCHITECTURES:
        return PlainCnn(name)
    return TimmBackbone(name, size, pretrained)
