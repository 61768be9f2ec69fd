"""A tiny language model, and rows of unequal length for it."""

import torch
from torch import nn

VOCABULARY, LENGTH = 23, 10


class Model(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.block = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.1, batch_first=True)
        self.norm = nn.BatchNorm1d(LENGTH) if norm else nn.LayerNorm(16)
        self.head = nn.Linear(16, VOCABULARY)

    def forward(self, ids):
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=ids.device).triu(1)
        return self.head(self.norm(self.block(self.embed(ids), mask)))


def rows(count=32):
    ids = torch.randint(VOCABULARY, (count, LENGTH + 1), generator=torch.Generator().manual_seed(3))
    labels = ids[:, 1:].clone()
    for row in range(count):
        labels[row, : row * 5 % 7] = -100
    return list(zip(ids[:, :-1], labels, strict=True))


def entropy(logits, labels, reduction="mean"):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction=reduction)
