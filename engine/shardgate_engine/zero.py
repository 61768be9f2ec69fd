"""Working with sharded parameters outside a forward pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .unit import Slot, slot_of

__all__ = ["GatheredParameters"]


@contextmanager
def GatheredParameters(
    params: Tensor | Iterable[Tensor] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """Collective: make parameters whole. With `modifier_rank`, what that rank writes into them is kept."""
    listed = [params] if isinstance(params, Tensor) else list(params or ())
    slots = [slot for param in dict.fromkeys(listed) if enabled and (slot := slot_of(param))]
    opened = [slot for slot in slots if slot.param.shape != slot.shape]
    for slot in opened:
        slot.param.data = slot.read()
    try:
        yield
        if modifier_rank is not None:
            for slot in slots:
                _keep_changes(slot, modifier_rank)
    finally:
        for slot in opened:
            slot.param.data = slot.param.new_empty(0)


def _keep_changes(slot: Slot, source: int) -> None:
    unit = slot.unit
    value = unit.replicas.broadcast(slot.param.data, source)
    master = slot.join(slot.piece(unit.master))
    # A weight that was left alone keeps the extra digits of its master copy.
    slot.write(torch.where(master.to(value.dtype) == value, master, value))
