"""A unit: some parameters in one flat, padded buffer, of which each rank owns an equal part.

    full     the whole buffer. A persistent unit keeps it, and its parameters are views of it.
    shard    this rank's part, in the running precision. In a persistent unit, a view of `full`.
    master   the part that the optimizer updates. It is `shard` itself where precision and device agree.
    grad     the gradient of that part, averaged over ranks. It exists from a reduction to the next step.

At stage 0 the group of owners is this rank alone, so the part is the whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .comm import Group, Wait
from .config import Quantization
from .placement import Placement


@dataclass(frozen=True)
class Kind:
    """What the parameters of one unit have in common."""

    placement: Placement
    dtype: torch.dtype
    trained: bool = False
    copies: int = 1  # how many tensor- or pipeline-parallel ranks hold the same values
    tie: str | None = None  # the key under which pipeline stages share it
    quantization: Quantization | None = None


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


class Split(NamedTuple):
    """Which slice of a tensor-parallel parameter this rank has."""

    dim: int = 0
    rank: int = 0
    size: int = 1

    def cut(self, whole: Tensor) -> Tensor:
        return whole if self.size == 1 else whole.chunk(self.size, self.dim)[self.rank]

    def whole_shape(self, shape: Sequence[int]) -> list[int]:
        return [length * (self.size if dim == self.dim else 1) for dim, length in enumerate(shape)]


class Unit:
    def __init__(self, params: Sequence[nn.Parameter], kind: Kind, replicas: Group, owners: Group) -> None:
        """Collective: take over `params`, with the values that they have on the first replica."""
        self.kind, self.replicas, self.owners = kind, replicas, owners
        self.slots: list[Slot] = []
        self.numel, self.gaps = 0, False
        for param in params:
            gap = -self.numel % kind.placement.alignment
            self.numel, self.gaps = self.numel + gap, self.gaps or gap > 0
            self.slots.append(Slot(self, param, shape_of(param), self.numel))
            self.numel += shape_of(param).numel()
        self.part = -(-self.numel // owners.size)
        self.claims = len(params)  # how many of them no other unit has taken over
        self.grad: Tensor | None = None
        self.grad_scale = 1.0  # the loss scale that `grad` carries
        self.version = 0  # of the weights, so that a gathered copy is known to be stale
        self.hooks: list[Callable[[], object]] = []  # each undoes something that the engine did to the model

        full = self.new_full()
        for slot in self.slots:
            slot.view(full).copy_(value_of(slot.param))
        self._store(replicas.broadcast(full))
        for slot in self.slots:
            _disown(slot.param)
            slot.param.grad = None
            slot.param.data = full.new_empty(0) if self.full is None else slot.view(full)
            vars(slot.param).update(_slot=slot, ds_shape=slot.shape, ds_numel=slot.shape.numel())

    def _store(self, full: Tensor) -> None:
        place = self.kind.placement
        self.full: Tensor | None = full if place.persistent else None
        self.shard = self.own(full) if place.persistent else self._keep(self.own(full))
        precise = torch.promote_types(self.kind.dtype, torch.float32)
        self.master = self.shard.to(place.optimizer, precise) if self.kind.trained else self.shard

    def _keep(self, part: Tensor) -> Tensor:
        place = self.kind.placement
        return torch.empty_like(part, device=place.shard, pin_memory=place.pinned).copy_(part)

    def new_full(self, dtype: torch.dtype | None = None) -> Tensor:
        """An unset buffer whose padding is zero."""
        size, device = self.part * self.owners.size, self.kind.placement.compute
        full = torch.empty(size, dtype=dtype or self.kind.dtype, device=device)
        if self.gaps or size > self.numel:
            full[0 if self.gaps else self.numel :] = 0
        return full

    def own(self, full: Tensor) -> Tensor:
        return full[self.owners.rank * self.part : (self.owners.rank + 1) * self.part]

    def gather(self) -> Wait:
        """Collective: a new full buffer."""
        full = self.new_full()
        self.own(full).copy_(self.shard, non_blocking=self.kind.placement.pinned)
        return self.owners.all_gather(full)

    def read(self, slot: Slot) -> Tensor:
        """Collective: one parameter's running weights. A persistent parameter's are not copied."""
        return slot.join(slot.piece(self.shard)) if self.full is None else slot.view(self.full)

    def write(self, slot: Slot, whole: Tensor) -> None:
        """Set one parameter's master and running weights. Every rank passes the same value."""
        whole = whole.detach().reshape(slot.shape)
        slot.piece(self.master).copy_(slot.cut(whole))
        if self.full is None:
            slot.piece(self.shard).copy_(slot.cut(whole))
        else:
            slot.view(self.full).copy_(whole)
        self.version += 1

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop()()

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
    return slot.unit.read(slot) if slot and slot.unit.full is None else param.detach()


def split_of(param: Tensor) -> Split:
    split: Split = getattr(param, "_split", Split())
    return split


def make_whole(param: Tensor) -> None:
    """Collective: turn a parameter back into an ordinary one."""
    param.data = value_of(param)
    _disown(param)


def _disown(param: Tensor) -> None:
    if slot := vars(param).pop("_slot", None):
        slot.unit.remove_hooks()
        slot.unit.claims -= 1
        if not slot.unit.claims:
            slot.unit.slots.clear()  # a cycle would keep the old shard until the next garbage collection
