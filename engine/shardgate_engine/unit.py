"""A unit: some parameters in one flat, padded buffer, of which each rank owns an equal part.

    full     the whole buffer. A persistent unit keeps it, and its parameters are views of it.
    shard    this rank's part, in the running precision. In a persistent unit, a view of `full`.
    master   the part that the optimizer updates. It is `shard` itself where precision and device agree.
    grad     the gradient of that part, averaged over ranks. It exists from a reduction to the next step.

At stage 0 the group of owners is this rank alone, so the part is the whole.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .comm import Group, Wait
from .placement import Placement


@dataclass(frozen=True)
class Kind:
    """What the parameters of one unit have in common."""

    placement: Placement
    dtype: torch.dtype
    trained: bool = False
    copies: int = 1  # how many tensor- or pipeline-parallel ranks hold the same values
    tie: str | None = None  # the key under which pipeline stages share it


@dataclass(frozen=True, eq=False)
class Slot:
    """One parameter's place in its unit."""

    unit: Unit
    param: nn.Parameter
    shape: torch.Size
    start: int

    def span(self, rank: int) -> slice:
        """The elements of the flattened parameter that a rank owns."""
        first = rank * self.unit.part - self.start
        low, high = (min(max(edge, 0), self.shape.numel()) for edge in (first, first + self.unit.part))
        return slice(low, high)

    def view(self, full: Tensor) -> Tensor:
        return full[self.start : self.start + self.shape.numel()].view(self.shape)

    def piece(self, part: Tensor) -> Tensor:
        """This parameter's elements in a tensor that is laid out like the shard. Flat, if that is sharded."""
        owners = self.unit.owners
        if owners.size == 1:
            return self.view(part)
        first = self.start - owners.rank * self.unit.part
        return part[max(first, 0) : max(first + self.shape.numel(), 0)]

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's piece of a tensor of the parameter's shape."""
        owners = self.unit.owners
        return whole.reshape(self.shape) if owners.size == 1 else whole.reshape(-1)[self.span(owners.rank)]

    def join(self, piece: Tensor) -> Tensor:
        """Collective: a new tensor of the parameter's shape, from every rank's piece."""
        owners = self.unit.owners
        whole = piece.new_empty(self.shape.numel(), device=self.unit.kind.placement.compute)
        whole[self.span(owners.rank)] = piece.detach().reshape(-1)
        for rank in range(owners.size):
            owners.broadcast(whole[self.span(rank)], rank)
        return whole.view(self.shape)

    def read(self) -> Tensor:
        """Collective: the running weights. A persistent parameter's are not copied."""
        full = self.unit.full
        return self.join(self.piece(self.unit.shard)) if full is None else self.view(full)

    def write(self, whole: Tensor) -> None:
        """Set master and running weights. Every rank passes the same value."""
        unit, whole = self.unit, whole.detach()
        self.piece(unit.master).copy_(self.cut(whole))
        if unit.full is None:
            self.piece(unit.shard).copy_(self.cut(whole))
        else:
            self.view(unit.full).copy_(whole.reshape(self.shape))
        unit.version += 1


class Unit:
    def __init__(self, params: Sequence[nn.Parameter], kind: Kind, replicas: Group, owners: Group) -> None:
        """Collective: take over `params`, with the values that they have on the first replica."""
        self.kind, self.replicas, self.owners = kind, replicas, owners
        self.slots: list[Slot] = []
        self.numel = 0
        for param in params:
            self.slots.append(Slot(self, param, shape_of(param), self.numel))
            self.numel += shape_of(param).numel()
        self.part = -(-self.numel // owners.size)
        self.grad: Tensor | None = None
        self.version = 0  # of the weights, so that a gathered copy is known to be stale
        self.hooks: list[Any] = []  # to be removed if another engine takes the parameters over

        place, full = kind.placement, self.new_full()
        for slot in self.slots:
            slot.view(full).copy_(value_of(slot.param))
        replicas.broadcast(full)
        self.full = full if place.persistent else None
        self.shard = self.own(full) if place.persistent else self.own(full).to(place.shard, copy=True)
        if place.pinned:
            self.shard = self.shard.pin_memory()
        precise = torch.promote_types(kind.dtype, torch.float32)
        self.master = self.shard.to(place.optimizer, precise) if kind.trained else self.shard
        for slot in self.slots:
            slot.param.grad = None
            slot.param.data = slot.view(full) if place.persistent else full.new_empty(0)
            vars(slot.param).update(_slot=slot, ds_shape=slot.shape, ds_numel=slot.shape.numel())

    def new_full(self, dtype: torch.dtype | None = None) -> Tensor:
        """An unset buffer whose padding is zero."""
        size, device = self.part * self.owners.size, self.kind.placement.compute
        full = torch.empty(size, dtype=dtype or self.kind.dtype, device=device)
        if size > self.numel:
            full[self.numel :] = 0
        return full

    def own(self, full: Tensor) -> Tensor:
        return full[self.owners.rank * self.part : (self.owners.rank + 1) * self.part]

    def gather(self) -> Wait:
        """Collective: a new full buffer."""
        full = self.new_full()
        self.own(full).copy_(self.shard, non_blocking=self.kind.placement.pinned)
        return self.owners.all_gather(full)

    def publish(self) -> Wait:
        """Collective: make the running weights follow the master weights."""
        self.version += 1
        if self.master is not self.shard:
            self.shard.copy_(self.master)
        return (lambda: self.shard) if self.full is None else self.owners.all_gather(self.full)


def slot_of(param: Tensor) -> Slot | None:
    slot: Slot | None = getattr(param, "_slot", None)
    return slot


def shape_of(param: Tensor) -> torch.Size:
    """A parameter's shape when it is whole."""
    slot = slot_of(param)
    return slot.shape if slot and slot.unit.full is None else param.shape


def value_of(param: Tensor) -> Tensor:
    """Collective: a parameter's running weights, whether it is sharded or not."""
    slot = slot_of(param)
    return slot.read() if slot and slot.unit.full is None else param.detach()
