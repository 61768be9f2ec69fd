"""Stage 3: parameters are gathered when the model reaches for them.

Between passes a sharded parameter is empty. During one, `module.weight` gives a *stand-in*: a view of
the gathered unit whose gradient flows to the unit's bucket. Autograd saves a stand-in as a note of where
it lay, and the backward pass gathers it again. Releasing a unit only drops our reference to it, so
whatever still uses the memory keeps it valid: a wrong guess here costs time or memory, never correctness.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .comm import Wait
from .config import Zero
from .lockstep import Lockstep
from .unit import Slot, Unit, slot_of


@dataclass
class _Gathered:
    wait: Wait
    version: int
    full: Tensor | None = None
    stand_ins: dict[bool, dict[Slot, Tensor]] = field(default_factory=dict)  # with and without autograd


class Fetcher:
    def __init__(self, module: nn.Module, lockstep: Lockstep, zero: Zero) -> None:
        self.lockstep, self.zero = lockstep, zero
        self.order = [unit for unit in lockstep.units if unit.full is None]
        self.live: dict[Unit, _Gathered] = {}  # least recently used first
        self.by_address: dict[int, Unit] = {}
        self.current: Unit | None = None
        self.depth = 0
        self.training = False
        self.scope = ExitStack()
        self.anchor = torch.empty(0, requires_grad=True)  # makes autograd track the stand-ins
        for child in module.modules():
            if any(_sharded(param) for param in child.parameters(recurse=False)):
                vars(child)["_parameters"] = _Parameters(self, child._parameters)
            if any(_sharded(param) for param in child.parameters()):
                self.order[0].hooks += [
                    child.register_forward_pre_hook(self._enter, prepend=True).remove,
                    child.register_forward_hook(self._leave, always_call=True).remove,
                ]
            if callable(generate := getattr(type(child), "generate", None)):
                vars(child)["generate"] = partial(self._generate, generate, child)
                self.order[0].hooks.append(partial(vars(child).pop, "generate", None))

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Collective: treat all that runs inside as one pass, however many calls each rank makes."""
        self._enter()
        try:
            yield
        finally:
            self._leave()

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Around a backward pass, which the lockstep itself brings to an end."""
        self.depth += 1
        self.training = True
        try:
            yield
        finally:
            self.depth -= 1
            self.release()

    def release(self) -> None:
        for unit in list(self.live):
            self._drop(unit)

    def stand_in(self, slot: Slot) -> Tensor:
        unit = slot.unit
        full = self._fetch(unit)
        tracked = unit.kind.trained and torch.is_grad_enabled()
        made = self.live[unit].stand_ins
        if tracked not in made:
            if tracked:
                views = _StandIns.apply(self.anchor, self, unit, full)  # type: ignore[no-untyped-call]
            else:
                views = [each.view(full) for each in unit.slots]
            made[tracked] = dict(zip(unit.slots, views, strict=True))
        return made[tracked][slot]

    def deliver(self, unit: Unit, grads: Sequence[Tensor | None]) -> None:
        """A unit's gradients come when the backward pass is done with its weights."""
        if unit in self.live:
            self._drop(unit)
        self.lockstep.deliver(unit, list(zip(unit.slots, grads, strict=True)))

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Ranks may stop at different lengths. The meetings see to that, so transformers need not."""
        if "synced_gpus" in kwargs:
            kwargs["synced_gpus"] = False
        with torch.no_grad(), self.one_pass():
            return generate(*args, **kwargs)

    def _enter(self, *_: object) -> None:
        self.depth += 1
        if self.depth == 1:
            self.training = torch.is_grad_enabled()
            if self.training:
                self.scope.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))

    def _leave(self, *_: object) -> None:
        self.depth -= 1
        if self.depth == 0:
            self.scope.close()
            self.lockstep.finish()
            self.current = None
            for gathered in self.live.values():
                gathered.stand_ins.clear()
            if not torch.is_grad_enabled():
                self.release()

    def _fetch(self, unit: Unit) -> Tensor:
        if unit is not self.current:
            self._move_to(unit)
        gathered = self.live[unit]
        if gathered.full is None:
            gathered.full = gathered.wait()
            self.by_address[gathered.full.untyped_storage().data_ptr()] = unit
        return gathered.full

    def _move_to(self, unit: Unit) -> None:
        for stale in [each for each, gathered in self.live.items() if gathered.version != each.version]:
            self._drop(stale)
        window = self._window(unit)
        missing = [each for each in window if each not in self.live]
        excess = sum(each.numel for each in (*self.live, *missing))
        kept = self.zero.kept_for_backward if self.training else self.zero.max_reuse_distance
        excess -= min(self.zero.max_live_parameters, kept)
        for old in [each for each in self.live if each not in window and each is not self.current]:
            if excess <= 0:
                break
            excess -= old.numel
            self._drop(old)
        if missing:
            for each, wait in self.lockstep.meet(missing).items():
                self.live[each] = _Gathered(wait, each.version)
        self.live[unit] = self.live.pop(unit)
        self.current = unit

    def _window(self, unit: Unit) -> list[Unit]:
        """The unit and those to prefetch: the next in the model's order, or backwards in a backward pass."""
        at = self.order.index(unit)
        room = min(self.zero.prefetch_bucket_size, self.zero.max_live_parameters)
        window = [unit]
        for ahead in reversed(self.order[:at]) if self.lockstep.in_backward else self.order[at + 1 :]:
            if room <= 0:
                break
            window.append(ahead)
            room -= ahead.numel
        return window

    def _drop(self, unit: Unit) -> None:
        gathered = self.live.pop(unit)
        if gathered.full is None:
            gathered.wait()  # the transfer must not outlive its buffer
        else:
            self.by_address.pop(gathered.full.untyped_storage().data_ptr(), None)
        if unit is self.current:
            self.current = None

    def _pack(self, tensor: Tensor) -> tuple[Any, ...]:
        if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel():
            unit = self.by_address.get(tensor.untyped_storage().data_ptr())
            if unit and unit.kind.dtype == tensor.dtype:
                return unit, unit.version, tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor.detach(), tensor._version

    def _unpack(self, packed: tuple[Any, ...]) -> Tensor:
        source, version, *geometry = packed
        # Autograd leaves this check to whoever packs its tensors.
        if version != (source.version if geometry else source._version):
            raise RuntimeError("A tensor that the backward pass needs was modified in place after its use.")
        if not geometry:
            return source  # type: ignore[no-any-return]
        with ExitStack() as stack:
            if not self.depth:  # torch.autograd.grad, called between passes
                stack.enter_context(self.one_pass())
            return self._fetch(source).as_strided(*geometry)


class _StandIns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, fetcher: Fetcher, unit: Unit, full: Tensor) -> tuple[Tensor, ...]:
        ctx.fetcher, ctx.unit = fetcher, unit
        ctx.set_materialize_grads(False)
        views = {slot: slot.view(full).detach() for slot in unit.slots}
        ctx.mark_non_differentiable(*(view for slot, view in views.items() if not slot.param.requires_grad))
        return tuple(views.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        ctx.fetcher.deliver(ctx.unit, grads)
        return None, None, None, None


class _Parameters(dict[str, Any]):
    """A module's table of parameters, which answers with stand-ins during a pass."""

    def __init__(self, fetcher: Fetcher, parameters: dict[str, Any]) -> None:
        super().__init__(dict.items(parameters))
        self.fetcher = fetcher

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        slot = _sharded(param) if self.fetcher.depth else None
        return self.fetcher.stand_in(slot) if slot else param

    def items(self) -> Any:
        return ((name, self[name]) for name in self) if self.fetcher.depth else super().items()

    def values(self) -> Any:
        return (self[name] for name in self) if self.fetcher.depth else super().values()

    def __reduce__(self) -> Any:
        raise TypeError("A sharded model cannot be copied or pickled. Use engine.save_checkpoint.")


def _sharded(param: Any) -> Slot | None:
    slot = slot_of(param)
    return slot if slot and slot.unit.full is None else None
