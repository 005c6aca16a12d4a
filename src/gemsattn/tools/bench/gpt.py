"""A GPT with dropout in plain PyTorch, as people write one by hand."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .jobs import Size

DROPOUT = 0.1


class Prediction(NamedTuple):
    loss: Tensor
    logits: Tensor


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads, width = size.heads, size.width
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Sequential(nn.Linear(width, width), nn.Dropout(DROPOUT))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, size.mlp), nn.GELU(), nn.Linear(size.mlp, width), nn.Dropout(DROPOUT)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=2))
        attended = functional.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT * self.training, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, size: Size, longest: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(longest, size.width))
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary))

    def forward(self, input_ids: Tensor, labels: Tensor) -> Prediction:
        logits = self.head(self.blocks(self.embedding(input_ids) + self.positions[: input_ids.shape[1]]))
        return Prediction(functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits)
