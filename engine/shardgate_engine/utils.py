"""DeepSpeed's helpers. The `safe_` calls are collective, and work at every stage and precision."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .unit import slot_of

__all__ = ["RepeatingLoader", "safe_get_full_fp32_param", "safe_get_full_grad", "safe_set_full_fp32_param"]


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """A copy of the master weights, or None for a parameter that is not trained."""
    slot = slot_of(param)
    return slot.join(slot.piece(slot.unit.master)) if slot and slot.unit.kind.trained else None


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Set the master weights and the running weights. Every rank passes the same value."""
    slot = slot_of(param)
    if slot is None:
        raise ValueError("This parameter belongs to no engine. Call initialize first.")
    slot.unit.write(slot, value)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """The averaged, unscaled gradient, between the backward pass of a boundary and its step."""
    slot = slot_of(param)
    if slot is None or not slot.unit.kind.trained:
        return None
    unit = slot.unit
    grad = torch.zeros_like(unit.master) if unit.grad is None else unit.grad
    return slot.join(slot.piece(grad)).to(unit.master.dtype) / unit.grad_scale


class RepeatingLoader:
    """An iterator that starts its loader again whenever it runs out."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self.items = loader, iter(loader)

    def __iter__(self) -> RepeatingLoader:
        return self

    def __next__(self) -> Any:
        for item in self.items:
            return item
        self.items = iter(self.loader)
        return next(self.items)
