"""DINOv2-small with a low-rank update of each linear layer (Hu et al., "LoRA", 2021).

Fine-tuning changes only the updates, so a saved model needs no copy of the published weights.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boxwright.nn.backbones.base import Backbone
from boxwright.nn.backbones.dinov2 import WEIGHTS, DinoV2
from boxwright.onnx_graphs.weight_linking import LowRankUpdate

NAME = f"{WEIGHTS.repository}+lora"
RANK = 24
ADAPTER_LR = 6e-4


class LoraLinear(nn.Module):
    """A linear layer whose weight is `weight + lora_up @ lora_down`. It starts out equal to `layer`."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self.lora_down = nn.Parameter(torch.randn(RANK, layer.in_features) / layer.in_features**0.5)
        self.lora_up = nn.Parameter(torch.zeros(layer.out_features, RANK))

    def compute_weight(self) -> Tensor:
        return self.weight + self.lora_up @ self.lora_down

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.compute_weight(), self.bias)

    @torch.no_grad()
    def to_linear(self) -> nn.Linear:
        layer = nn.Linear(1, 1, device="meta")
        layer.weight = nn.Parameter(self.compute_weight())
        layer.bias = self.bias
        return layer


class DinoV2Lora(DinoV2):
    has_adapters = True

    def __init__(self, pretrained: bool = True) -> None:
        super().__init__(pretrained)
        for block in self.blocks:
            for name, layer in block.named_children():
                if isinstance(layer, nn.Linear):
                    setattr(block, name, LoraLinear(layer))

    @property
    def fine_tuning_lr(self) -> float:
        return ADAPTER_LR

    def unfreeze_layers(self) -> None:
        self.freeze()
        for layer in self.modules():
            if isinstance(layer, LoraLinear):
                layer.lora_down.requires_grad_(True)
                layer.lora_up.requires_grad_(True)

    def list_low_rank_updates(self) -> list[LowRankUpdate]:
        updates = []
        for layer in self.modules():
            if isinstance(layer, LoraLinear):
                tensors = (layer.compute_weight(), layer.weight, layer.lora_up, layer.lora_down)
                updates.append(LowRankUpdate._make(tensor.numpy(force=True) for tensor in tensors))
        return updates

    def merge_adapters(self) -> Backbone:
        merged = copy.deepcopy(self)
        for block in merged.blocks:
            for name, layer in block.named_children():
                if isinstance(layer, LoraLinear):
                    setattr(block, name, layer.to_linear())
        return merged
