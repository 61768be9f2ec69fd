"""The built-in models. They need torch alone, and no world size from 2 to 8 divides most of their sizes."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardgate_compat.models.tasks import LENGTH, Task

VOCABULARY = 67
WIDTH = 13


class Sometimes(nn.Module):
    """A residual layer that runs on some steps only, as with layer drop or an idle expert."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)
        self.active = True

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.tanh(self.linear(x)) if self.active else x


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 2 * width + 3)
        self.down = nn.Linear(2 * width + 3, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention(self.norm(x)).chunk(3, dim=-1)
        x = x + functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        out: Tensor = x + self.down(functional.gelu(self.up(x)))
        return out


class LanguageModel(nn.Module):
    """A causal transformer with tied, frozen and unused parameters.

    With `idle`, a layer runs on some steps only. With `logits`, it returns those beside the loss, as
    transformers' models do. Each has faults of its own, which would hide a config's if they were always on.
    """

    #: Where accelerate splits a model for FSDP.
    _no_split_modules: ClassVar[list[str]] = ["Block"]

    def __init__(self, *, idle: bool = False, logits: bool = False) -> None:
        super().__init__()
        self.returns_logits = logits
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Embedding(LENGTH, WIDTH).requires_grad_(False)
        self.blocks = nn.ModuleList([Block(WIDTH), Block(WIDTH)])
        self.sometimes = Sometimes(WIDTH) if idle else nn.Identity()
        self.unused = nn.Linear(WIDTH, 5, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tie_weights()
        nn.init.normal_(self.embedding.weight, std=0.3)
        nn.init.normal_(self.frozen.weight, std=0.3)

    def tie_weights(self) -> None:
        """accelerate calls this, by this name, after a move to the meta device has undone the tie."""
        self.head.weight = self.embedding.weight

    def forward(self, input_ids: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        x = self.embedding(input_ids) + self.frozen(positions)
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.sometimes(x))
        if labels is None:
            return {"logits": logits}
        loss = functional.cross_entropy(logits[:, :-1].float().transpose(1, 2), labels[:, 1:])
        return {"loss": loss, "logits": logits} if self.returns_logits else {"loss": loss}


def perceptron() -> nn.Module:
    """The plainest model, for ruling the awkward parameters out as a fault's cause."""
    return nn.Sequential(nn.Linear(11, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 17), nn.Tanh(), nn.Linear(17, 1))


class WithLoss(nn.Module):
    """Gives a module that maps one tensor to another the calling convention of a transformers model."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        assert task.loss is not None
        self.model = model
        self.loss = task.loss

    def forward(
        self, input_ids: Tensor | None = None, inputs: Tensor | None = None, labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        logits = self.model(inputs if input_ids is None else input_ids)
        if labels is None:
            return {"logits": logits}
        return {"loss": self.loss({"logits": logits.float()}, {"labels": labels}, 0.0)}
