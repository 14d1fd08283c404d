"""DINOv2-small, exportable for any rectangular input, with weight tensors in their published layout.

Oquab et al., "DINOv2: Learning Robust Visual Features without Supervision", 2023.
"""

import re
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from boxwright.artifacts.card import HubFile
from boxwright.artifacts.hub import download_verified_weights
from boxwright.nn.backbones.base import Backbone
from boxwright.nn.layers import InputNormalization

WEIGHTS = HubFile(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "model.safetensors",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
EMBED_DIM = 384
HEAD_COUNT = 6
PATCH_SIZE = 14
PRETRAINED_GRID_SIZE = 37
STRIDE = 16  # The input is resized by 14/16, so that heads get the same strides as from a CNN.
OUTPUT_DEPTHS = (9, 12)  # Concatenated: the earlier block localizes better, the later one classifies better.
TRAINABLE_BLOCK_COUNT = 6

KEY_REPLACEMENTS = {
    r"^embeddings\.patch_embeddings\.projection": "patches",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"attention\.attention\.|mlp\.|\.lambda1": "",
    r"attention\.output\.dense": "mix",
}


class TransformerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(EMBED_DIM, eps=1e-6)
        self.norm2 = nn.LayerNorm(EMBED_DIM, eps=1e-6)
        self.query = nn.Linear(EMBED_DIM, EMBED_DIM)
        self.key = nn.Linear(EMBED_DIM, EMBED_DIM)
        self.value = nn.Linear(EMBED_DIM, EMBED_DIM)
        self.mix = nn.Linear(EMBED_DIM, EMBED_DIM)
        self.fc1 = nn.Linear(EMBED_DIM, 4 * EMBED_DIM)
        self.fc2 = nn.Linear(4 * EMBED_DIM, EMBED_DIM)
        self.layer_scale1 = nn.Parameter(torch.rand(EMBED_DIM))
        self.layer_scale2 = nn.Parameter(torch.rand(EMBED_DIM))

    def forward(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        """Update (B, N, C) tokens, which attend to `context` if it is given, and otherwise to each other."""
        normalized = self.norm1(tokens)
        context = normalized if context is None else self.norm1(context)
        query, key, value = (
            projection.view(tokens.shape[0], -1, HEAD_COUNT, EMBED_DIM // HEAD_COUNT).transpose(1, 2)
            for projection in (self.query(normalized), self.key(context), self.value(context))
        )
        attended = (
            F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(tokens.shape[0], -1, EMBED_DIM)
        )
        tokens = tokens + self.layer_scale1 * self.mix(attended)
        return tokens + self.layer_scale2 * self.fc2(F.gelu(self.fc1(self.norm2(tokens))))


class DinoV2(Backbone):
    is_transformer = True
    strides = (STRIDE,)
    size_divisor = STRIDE
    published_weights = WEIGHTS

    def __init__(self, pretrained: bool = True) -> None:
        super().__init__()
        self.channels = (EMBED_DIM * len(OUTPUT_DEPTHS),)
        self.normalize = InputNormalization()
        self.patches = nn.Conv2d(3, EMBED_DIM, PATCH_SIZE, PATCH_SIZE)
        self.cls_token = nn.Parameter(torch.randn(1, 1, EMBED_DIM))
        self.position_embeddings = nn.Parameter(torch.randn(1, 1 + PRETRAINED_GRID_SIZE**2, EMBED_DIM))
        self.blocks = nn.ModuleList(TransformerBlock() for _ in range(max(OUTPUT_DEPTHS)))
        self.has_unmodified_weights = pretrained
        if pretrained:
            state_dict = {
                _convert_key(name): tensor for name, tensor in load_file(download_verified_weights(WEIGHTS)).items()
            }
            self.load_state_dict({name: state_dict[name] for name in self.state_dict()})

    def unfreeze_layers(self) -> None:
        self.freeze()
        self.blocks[-TRAINABLE_BLOCK_COUNT:].requires_grad_(True)

    def forward(self, image: Tensor) -> tuple[Tensor]:
        rows = image.shape[1] // STRIDE
        columns = image.shape[2] // STRIDE
        pixels = F.interpolate(self.normalize(image), (rows * PATCH_SIZE, columns * PATCH_SIZE), mode="bilinear")
        tokens = self.patches(pixels).flatten(2).transpose(1, 2) + self._interpolate_position_embeddings(rows, columns)
        class_tokens = (self.cls_token + self.position_embeddings[:, :1]).expand(tokens.shape[0], -1, -1)
        outputs = self._run_blocks(torch.cat([class_tokens, tokens], 1), rows, columns)
        features = torch.cat([F.layer_norm(output, (EMBED_DIM,)) for output in outputs], 2)
        return (features.view(-1, rows, columns, self.channels[0]).permute(0, 3, 1, 2),)

    def _run_blocks(self, tokens: Tensor, rows: int, columns: int) -> Iterator[Tensor]:
        """Yield the (B, rows × columns, C) patch tokens at each of `OUTPUT_DEPTHS`."""
        for depth, block in enumerate(self.blocks, 1):
            tokens = block(tokens)
            if depth in OUTPUT_DEPTHS:
                yield tokens[:, 1:]

    def _interpolate_position_embeddings(self, rows: int, columns: int) -> Tensor:
        """Resample bicubically with two matrix products, which runtimes execute faster than a 384-channel resize."""
        identity = torch.eye(PRETRAINED_GRID_SIZE, device=self.cls_token.device)[None, None]
        row_weights, column_weights = (
            F.interpolate(identity, (n, PRETRAINED_GRID_SIZE), mode="bicubic")[0, 0] for n in (rows, columns)
        )
        grid = self.position_embeddings[0, 1:].reshape(PRETRAINED_GRID_SIZE, -1)
        return (column_weights @ (row_weights @ grid).view(-1, PRETRAINED_GRID_SIZE, EMBED_DIM)).reshape(
            1, -1, EMBED_DIM
        )


def _convert_key(name: str) -> str:
    for pattern, replacement in KEY_REPLACEMENTS.items():
        name = re.sub(pattern, replacement, name)
    return name
