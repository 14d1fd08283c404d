"""Trainable weights on disk: a safetensors file with the model card in its metadata."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from boxwright.artifacts.card import ModelCard, decode_versioned_json
from boxwright.data.dataset import map_class_indices
from boxwright.errors import BoxwrightError
from boxwright.filesystem import write_atomically
from boxwright.models import ModelSpec, build_network
from boxwright.nn.network import Network

WEIGHTS_FILE = "weights.safetensors"
NETWORK_KEY_PREFIX = "network/"


def _is_pretrained_backbone_key(key: str) -> bool:
    """Return whether a state dict key belongs to the backbone, other than to one of its adapters."""
    return key.startswith("backbone.") and ".lora_" not in key


class Checkpoint(NamedTuple):
    card: ModelCard
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    directory_name: str

    @property
    def has_backbone(self) -> bool:
        return any(_is_pretrained_backbone_key(key.removeprefix(NETWORK_KEY_PREFIX)) for key in self.tensors)


def encode_checkpoint(
    card: ModelCard, network: Network, extra_tensors: Mapping[str, Tensor] = {}, metadata: Mapping[str, str] = {}
) -> bytes:
    """Serialize a network. A backbone that still has its pinned pretrained weights is omitted."""
    network_tensors = {
        NETWORK_KEY_PREFIX + key: tensor
        for key, tensor in network.state_dict().items()
        if not (network.backbone.has_unmodified_weights and _is_pretrained_backbone_key(key))
    }
    cpu_tensors = {
        key: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for key, tensor in {**network_tensors, **extra_tensors}.items()
    }
    return safetensors.torch.save(cpu_tensors, {"card": msgspec.json.encode(card).decode(), **metadata})


def save_checkpoint(
    path: Path,
    card: ModelCard,
    network: Network,
    extra_tensors: Mapping[str, Tensor] = {},
    metadata: Mapping[str, str] = {},
) -> None:
    """Write the result of `encode_checkpoint` atomically."""
    write_atomically(path, encode_checkpoint(card, network, extra_tensors, metadata))


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a file written by `save_checkpoint` into memory."""
    try:
        with safe_open(path, "numpy") as file:  # The PyTorch reader rejects a path that is not UTF-8.
            metadata = file.metadata()
            # Copied, because Windows cannot replace a file that is still memory-mapped.
            tensors = {key: torch.tensor(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
            card = decode_versioned_json(metadata["card"], ModelCard, path)
    except (SafetensorError, KeyError, TypeError) as error:
        raise BoxwrightError(f"{path} is damaged, or holds no Boxwright weights.") from error
    return Checkpoint(card, tensors, metadata, path.resolve().parent.name)


@torch.no_grad()
def restore_weights(network: Network, class_names: Sequence[str], checkpoint: Checkpoint) -> None:
    """Copy a checkpoint into `network`, matching classes by name. New classes keep their initial weights."""
    class_layers = network.head.get_class_specific_layers()
    class_parameter_ids = {id(parameter) for layer in class_layers for parameter in layer.parameters()}
    source_indices = torch.from_numpy(map_class_indices(class_names, checkpoint.card.names))
    is_known_class = source_indices >= 0
    has_backbone = checkpoint.has_backbone
    for key, tensor in network.state_dict(keep_vars=True).items():
        if _is_pretrained_backbone_key(key) and not has_backbone:
            continue
        source = checkpoint.tensors.get(NETWORK_KEY_PREFIX + key)
        if key.startswith("head.discriminant.") and (source is None or list(class_names) != checkpoint.card.names):
            continue  # Training fits it anew.
        if source is None:
            raise BoxwrightError(f"The weights of {checkpoint.directory_name} are incomplete: they lack {key}.")
        if id(tensor) in class_parameter_ids:
            source_blocks = source.unflatten(0, (len(checkpoint.card.names), -1))[source_indices[is_known_class]]
            tensor.unflatten(0, (len(class_names), -1))[is_known_class] = source_blocks.to(tensor)
        else:
            tensor.copy_(source)
    if has_backbone:
        network.backbone.has_unmodified_weights = False


def transfer_yolo_weights(network: Network, checkpoint: Checkpoint) -> None:
    """Copy the backbone of a YOLO checkpoint, and each module of its head that has an equal in another family's."""
    module_paths = {"backbone": "backbone"} if checkpoint.has_backbone else {}
    module_paths |= {f"head.{path}": f"head.{source}" for path, source in network.head.get_yolo_modules().items()}
    for path, source_path in module_paths.items():
        module = network.get_submodule(path)
        prefix = f"{NETWORK_KEY_PREFIX}{source_path}."
        tensors = {
            key.removeprefix(prefix): value for key, value in checkpoint.tensors.items() if key.startswith(prefix)
        }
        if _get_shapes(tensors) == _get_shapes(module.state_dict()):
            module.load_state_dict(tensors)
    network.backbone.has_unmodified_weights &= not checkpoint.has_backbone


def _get_shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def restore_network(checkpoint: Checkpoint, spec: ModelSpec | None = None) -> Network:
    """Build a checkpoint's network, or else that of `spec`, which may have other classes or another family."""
    spec = spec or ModelSpec.from_card(checkpoint.card)
    network = build_network(spec, checkpoint.card.views.size, pretrained=not checkpoint.has_backbone)
    if spec.family == checkpoint.card.family:
        restore_weights(network, spec.names, checkpoint)
    else:
        transfer_yolo_weights(network, checkpoint)
    return network
