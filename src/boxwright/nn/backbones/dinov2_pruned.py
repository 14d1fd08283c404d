"""DINOv2-small whose later blocks process only the least redundant half of the patch tokens.

A pruned token receives the updates of the kept tokens that resemble it, as in Liang et al., "Expediting Large-Scale
Vision Transformer for Dense Prediction without Fine-tuning", 2022.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from boxwright.nn.backbones.dinov2 import EMBED_DIM, OUTPUT_DEPTHS, WEIGHTS, DinoV2

NAME = f"{WEIGHTS.repository}+pruning"
UNPRUNED_BLOCK_COUNT = 4  # Pruning earlier loses much more accuracy.
TEMPERATURE = 0.05  # of the softmax over cosine similarities
# Of similar tokens, the first in this ordered dithering matrix is kept, which spreads the kept tokens evenly.
BAYER_MATRIX = ((0, 8, 2, 10), (12, 4, 14, 6), (3, 11, 1, 9), (15, 7, 13, 5))


class TokenSelection(NamedTuple):
    indices: Tensor  # (B, K) of the kept tokens
    weights: Tensor  # (B, N, K): each token's interpolation weights over the kept tokens


def compute_token_ranks(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return a distinct rank for each cell of a grid, in row-major order."""
    period = len(BAYER_MATRIX)
    row_phases, column_phases = (torch.arange(count, device=device) % period for count in (rows, columns))
    levels = torch.tensor(BAYER_MATRIX, device=device)[row_phases][:, column_phases].flatten()
    return levels * (rows * columns) + torch.arange(rows * columns, device=device)


@torch.no_grad()
def select_tokens(tokens: Tensor, ranks: Tensor) -> TokenSelection:
    """Keep the half of (B, N, C) tokens that least resemble any token of a lower rank."""
    normalized = F.layer_norm(tokens, (EMBED_DIM,))
    directions = F.normalize(normalized - normalized.mean(1, keepdim=True), dim=2)
    similarities = directions @ directions.transpose(1, 2)
    redundancies = similarities.masked_fill(ranks[:, None] <= ranks, -2).amax(2)
    indices = redundancies.topk((tokens.shape[1] + 1) // 2, largest=False).indices
    kept_similarities = directions @ _gather_tokens(directions, indices).transpose(1, 2)
    return TokenSelection(indices, (kept_similarities / TEMPERATURE).softmax(2))


def _gather_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.gather(1, indices[..., None].expand(-1, -1, EMBED_DIM))


class PrunedDinoV2(DinoV2):
    inherent_score_shift = 0.04  # Moving an image by one pixel selects other tokens, and shifts scores at least as far.

    def _run_blocks(self, tokens: Tensor, rows: int, columns: int) -> Iterator[Tensor]:
        blocks = list(self.blocks)
        for block in blocks[:UNPRUNED_BLOCK_COUNT]:
            tokens = block(tokens)
        patch_tokens = tokens[:, 1:]
        selection = select_tokens(patch_tokens, compute_token_ranks(rows, columns, tokens.device))
        kept_tokens = _gather_tokens(patch_tokens, selection.indices)
        context: Tensor | None = tokens  # The first pruned block still attends to every token.
        tokens = torch.cat([tokens[:, :1], kept_tokens], 1)
        for depth, block in enumerate(blocks[UNPRUNED_BLOCK_COUNT:], UNPRUNED_BLOCK_COUNT + 1):
            tokens = block(tokens, context)
            context = None
            if depth in OUTPUT_DEPTHS:
                yield patch_tokens + selection.weights @ (tokens[:, 1:] - kept_tokens)
