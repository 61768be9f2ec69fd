"""A model that is ready to be checked, with the samples and the loss that go with it."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from shardgate_compat.models.miniatures import Sometimes
from shardgate_compat.models.tasks import Task
from shardgate_compat.protocol import BadInput

#: Truth keeps a float64 gradient for every rank and micro-batch, so size is paid for many times over.
MAX_PARAMETERS = 5_000_000


class UnknownModel(BadInput):
    """Another release of transformers may know it, so the other models of a plan still run."""


@dataclass(frozen=True)
class Specimen:
    #: In fp32, without dropout. Never trained: every run gets a copy.
    template: nn.Module
    task: Task
    #: What ``"auto"`` sizes are computed from.
    hidden: int
    #: Whether transformers wrote the model's ``forward``, and so answers for its loss.
    from_transformers: bool = False

    def build(self) -> nn.Module:
        return copy.deepcopy(self.template).train()

    def trainable_sizes(self) -> list[int]:
        return [p.numel() for p in self.template.parameters() if p.requires_grad]

    def phase(self, step: int) -> int:
        """Steps with the same phase run the same layers."""
        return step % 2 if any(isinstance(m, Sometimes) for m in self.template.modules()) else 0


def enter_step(model: nn.Module, step: int) -> None:
    """Switch the layers that run on some steps only, alike on every rank and in truth."""
    for module in model.modules():
        if isinstance(module, Sometimes):
            module.active = step % 2 == 0


def parts_outside(model: nn.Module, used: Collection[str]) -> list[str]:
    """The trainable parameters that are not `used`, each as the outermost module that holds none that is."""

    def paths(name: str) -> Iterator[str]:
        return accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}")

    busy = {path for name in used for path in paths(name)}
    idle = (name for name, p in model.named_parameters() if p.requires_grad and name not in used)
    return list(dict.fromkeys(next(path for path in paths(name) if path not in busy) for name in idle))


def loss_of(output: Any) -> Tensor:
    """The loss in what a model returned, found as Trainer finds it."""
    loss: Tensor = output["loss"] if isinstance(output, Mapping) else output[0]
    return loss


def make_checkable(model: nn.Module) -> nn.Module:
    """Remove dropout, and give the model weights that hide nothing and that every precision holds."""
    model.float()
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        elif isinstance(module, (nn.MultiheadAttention, nn.RNNBase)):
            module.dropout = 0.0
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.is_floating_point() or not parameter.numel():
                continue
            # Constant tensors look the same when shuffled, and zeros stop the gradients behind them.
            if parameter.min() == parameter.max():
                parameter.add_(0.05 * torch.randn_like(parameter))
            parameter.copy_(parameter.bfloat16().half())
    return model
