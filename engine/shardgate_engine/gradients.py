"""From the gradients that autograd leaves on one rank to each owner's share of their average."""

from __future__ import annotations

import torch
from torch import Tensor

from .comm import Wait
from .config import Config
from .unit import Slot, Unit


def averaging_factors(config: Config, ranks: int) -> tuple[float, float]:
    """The averaging rule: what gradients are multiplied by before, and after, their sum over ranks."""
    if not config.average:
        return 1.0, 1.0
    if config.prescale:
        return 1 / ranks, 1.0
    return 1 / config.predivide, config.predivide / ranks


class Bucket:
    """One unit's gradients on this rank, since they were last reduced. A missing one counts as zero."""

    def __init__(self, unit: Unit, config: Config) -> None:
        self.unit, self.config = unit, config
        self.dtype = config.accumulation_dtype or unit.kind.dtype
        self.held: dict[Slot, Tensor] = {}
        self.flat: Tensor | None = None  # with contiguous_gradients, what is held is a view of this
        self.awaited: set[Slot] = set()  # what the running backward pass has yet to deliver

    def add(self, slot: Slot, grad: Tensor) -> None:
        grad = grad.to_dense() if grad.is_sparse else grad
        if slot in self.held:
            self.held[slot].add_(grad)
        elif self.config.zero.contiguous_gradients:
            if self.flat is None:
                self.flat = self.unit.new_full(self.dtype)
            self.held[slot] = slot.view(self.flat).copy_(grad)
        else:
            self.held[slot] = grad.to(self.dtype, copy=True)

    def take(self) -> Tensor:
        """Empty the bucket into one flat tensor."""
        flat = self.unit.new_full(self.dtype) if self.flat is None else self.flat
        for slot in self.unit.slots:
            if slot not in self.held:
                slot.view(flat).zero_()
            elif self.flat is None:
                slot.view(flat).copy_(self.held[slot])
        self.clear()
        return flat

    def clear(self) -> None:
        self.held, self.flat = {}, None

    def reduce(self) -> Wait:
        """Collective: add the average over replicas to the unit's gradient."""
        unit, config = self.unit, self.config
        before, after = averaging_factors(config, unit.replicas.size)
        flat = _scaled(self.take(), before).to(config.communication_dtype or unit.kind.dtype)
        if config.zero.reduce_scatter and unit.owners.size == unit.replicas.size:
            summed = unit.replicas.reduce_scatter(flat)
        else:
            summed = unit.replicas.all_reduce(flat)

        def finish() -> Tensor:
            total = summed()
            if total.numel() > unit.part:
                total = unit.own(total).clone()
            total = _scaled(total.to(torch.promote_types(total.dtype, self.dtype)), after)
            total = total.to(unit.master.device, self.dtype)
            unit.grad = total if unit.grad is None else unit.grad.add_(total)
            return unit.grad

        return finish


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)


def squared_norm(tensor: Tensor) -> Tensor:
    """Summed in float64 from short runs: one long float32 sum loses digits."""
    return torch.stack([torch.dot(run, run) for run in tensor.split(1 << 18)]).sum(dtype=torch.float64)
