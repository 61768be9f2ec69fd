"""The model of a `Shape`. Its source is copied into the scripts of a hunt, so it is kept short."""

from __future__ import annotations

import dataclasses

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from shardgate_compat.models import tasks
from shardgate_compat.models.miniatures import Sometimes
from shardgate_compat.models.specimen import Specimen
from shardgate_compat.protocol.shapes import Shape

_LENGTH = 3


class Model(nn.Module):
    def __init__(
        self,
        width: int,
        depth: int,
        vocabulary: int,
        bias: bool = False,
        tied: bool = False,
        frozen: bool = False,
        unused: bool = False,
        idle: bool = False,
        logits: bool = False,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.layers = nn.ModuleList(nn.Linear(width, width, bias) for _ in range(depth))
        if frozen:
            self.layers.append(nn.Linear(width, width, bias).requires_grad_(False))
        self.idle = Sometimes(width) if idle else nn.Identity()
        self.unused = nn.Linear(width, width, bias=False) if unused else None
        self.head = nn.Linear(width, vocabulary, bias)
        self.tied, self.returns_logits = tied, logits
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.tied:
            self.head.weight = self.embedding.weight

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = x + torch.tanh(layer(x))
        logits = self.head(self.idle(x))
        if labels is None:
            return {"logits": logits}
        loss = functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits} if self.returns_logits else {"loss": loss}


def task_of(shape: Shape) -> tasks.Task:
    def sample(count: int, generator: Generator, ragged: bool) -> tasks.Batch:
        tokens, labels = torch.randint(shape.vocabulary, (2, count, _LENGTH), generator=generator)
        return {"input_ids": tokens, "labels": labels}

    usual = tasks.token_labelling("token classifier", shape.vocabulary, shape.vocabulary)
    return dataclasses.replace(usual, sample=sample, per_token=False)


def from_shape(shape: Shape) -> Specimen:
    return Specimen(Model(**dataclasses.asdict(shape)), task_of(shape), shape.width)
