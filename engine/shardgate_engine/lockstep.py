"""Keeps data-parallel ranks in step, even when they run different parts of the model.

Collectives must be called in the same order on every rank, but one rank may skip a layer, or generate
more tokens than another. So no rank starts a collective by itself. It calls a *meeting*, where every
rank says in a few bytes what it needs, and then all start the same gathers and reductions. A rank that
has finished its pass keeps attending until all have.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor

from .comm import WORTH_SENDING, Wait
from .config import Config
from .gradients import Bucket
from .grid import Grid
from .unit import Slot, Unit

# What a rank says about each unit.
_WANTED, _HAS_GRADIENT, _AWAITS_GRADIENT = 1, 2, 4


class Phase(Enum):
    """Where the training loop stands, which decides what a checkpoint can keep of the gradients."""

    BETWEEN_MICRO_BATCHES = auto()
    IN_BACKWARD = auto()  # or a pass has raised, and only some of its gradients have arrived
    BEFORE_STEP = auto()
    LOADED_BEFORE_STEP = auto()


class Lockstep:
    def __init__(self, units: Sequence[Unit], config: Config, grid: Grid) -> None:
        self.units, self.control = units, grid.control
        self.buckets = {unit: Bucket(unit, config) for unit in units if unit.kind.trained}
        self.phase = Phase.BETWEEN_MICRO_BATCHES
        self.unreduced = False  # whether some rank's buckets may hold gradients
        self.in_backward = False
        self.reducing = False
        self.in_flight: list[tuple[int, Wait]] = []
        self.worth_reducing = min(WORTH_SENDING, config.zero.reduce_bucket_size // 2)
        # With no weights to gather and no reduction before the end of a pass, there is nothing to agree on.
        self.needs_meetings = any(unit.full is None for unit in units) or (
            len(self.buckets) > 1 and sum(unit.numel for unit in self.buckets) >= self.worth_reducing
        )
        for unit in self.buckets:
            for slot in unit.slots:
                hook = slot.param.register_post_accumulate_grad_hook(partial(self._collect, slot))
                unit.hooks.append(hook.remove)

    @contextmanager
    def backward(self, *, reduce: bool) -> Iterator[None]:
        """Around a backward pass. Without `reduce`, gradients stay in their buckets."""
        for unit, bucket in self.buckets.items():
            bucket.awaited = set(unit.slots)
        self.in_backward, self.reducing = True, reduce
        try:
            yield
            for bucket in self.buckets.values():
                bucket.awaited.clear()
            if reduce:
                self.finish()
        finally:
            self.in_backward = self.reducing = False

    def deliver(self, unit: Unit, grads: Collection[tuple[Slot, Tensor | None]]) -> None:
        """Take gradients from autograd, and offer the bucket for reduction once it has them all."""
        if not self.in_backward:
            raise RuntimeError("Call engine.backward(loss), not loss.backward(): the engine scales the loss.")
        bucket = self.buckets[unit]
        for slot, grad in grads:
            bucket.awaited.discard(slot)
            if grad is not None:
                bucket.add(slot, grad.detach())
        # The last buckets can wait for the meeting that ends the pass.
        if self.reducing and not bucket.awaited and any(other.awaited for other in self.buckets.values()):
            ready = sum(
                each.numel for each, other in self.buckets.items() if other.held and not other.awaited
            )
            if ready >= self.worth_reducing:
                self.meet()

    def meet(self, wanted: Collection[Unit] = ()) -> dict[Unit, Wait]:
        """Hold one meeting. Returns the gathers that it started for this rank."""
        return self._attend(wanted, busy=True)[0]

    def finish(self) -> None:
        """Serve the other ranks until every one has finished its pass."""
        if self.needs_meetings:
            while self._attend((), busy=False)[1]:
                pass
        else:
            self._reduce(list(self.buckets))
        self._settle()

    def _attend(self, wanted: Collection[Unit], *, busy: bool) -> tuple[dict[Unit, Wait], bool]:
        mine = [*(self._say(unit, wanted) for unit in self.units), busy]
        heard = [0] * len(mine)
        for row in self.control.stack(torch.tensor(mine, dtype=torch.uint8, device="cpu")).tolist():
            heard = [old | new for old, new in zip(heard, row, strict=True)]
        said = list(zip(self.units, heard, strict=False))
        gathers = {unit: unit.gather() for unit, flags in said if flags & _WANTED}
        due = [unit for unit, flags in said if flags & (_HAS_GRADIENT | _AWAITS_GRADIENT) == _HAS_GRADIENT]
        self._reduce(due)
        for unit in [unit for unit in gathers if unit not in wanted]:
            gathers.pop(unit)()
        return gathers, bool(heard[-1])

    def _say(self, unit: Unit, wanted: Collection[Unit]) -> int:
        flags = _WANTED * (unit in wanted)
        if self.reducing and (bucket := self.buckets.get(unit)):
            flags |= _HAS_GRADIENT * bool(bucket.held) | _AWAITS_GRADIENT * bool(bucket.awaited)
        return flags

    def _reduce(self, due: Sequence[Unit]) -> None:
        for unit in reversed(due):
            if sum(numel for numel, _ in self.in_flight) >= self.worth_reducing:
                self._settle()  # one large reduction overlaps with computing; more would only hold memory
            self.in_flight.append((unit.numel, self.buckets[unit].reduce()))

    def _settle(self) -> None:
        while self.in_flight:
            _, wait = self.in_flight.pop(0)
            wait()

    def _collect(self, slot: Slot, param: Tensor) -> None:
        grad, param.grad = param.grad, None
        if slot.unit.full is None:
            raise RuntimeError(
                f"The loss uses a sharded parameter of shape {tuple(slot.shape)} outside the model's "
                "forward, where it is empty. At stage 3, compute that term inside forward."
            )
        if param.numel() and param.untyped_storage().data_ptr() != slot.unit.full.data_ptr():
            raise RuntimeError(
                f"The data of a parameter of shape {tuple(slot.shape)} was replaced after initialize, so it "
                "would never move. Cast and move the model first, and change weights in place."
            )
        self.deliver(slot.unit, [(slot, grad)])
