"""Keeps from each step what is needed to repeat it on copies of the optimizer, and has those judge it.

An optimizer that treats each element alone is judged by every rank, on its own elements. Any other needs
whole tensors. To gather those is the only collective in a step, and is never done in a live job.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardgate_compat.observe.copies import Later, settled, to_host
from shardgate_compat.observe.holdings import Holding, Holdings
from shardgate_compat.observe.joining import wholes
from shardgate_compat.observe.parts import SAMPLE, Part, Piece, piece_of
from shardgate_compat.observe.repeating import WHOLE_ELEMENTS, Reach, Repeater, Seen, reach_of
from shardgate_compat.observe.shadow import Options, State
from shardgate_compat.observe.weights import Weights, local
from shardgate_compat.protocol.verdict import Verdict

#: No larger tensor is kept whole.
_LARGEST = 2048 * 2048
_OUR_HOOKS = 2
Pieces = dict[str, Piece]
#: From what the optimizer got, the matrices and the loss scale: the gradient, and any verdict on the way.
Unwind = Callable[[Weights, list[str], float], tuple[Weights, tuple[Verdict, ...]]]


def few_whole(shapes: Mapping[str, tuple[int, ...]]) -> frozenset[str]:
    """The smallest tensors, with one of each shape before any second one."""
    by_size = sorted(shapes, key=lambda name: math.prod(shapes[name]))
    first_of_shape = {shapes[name]: name for name in reversed(by_size)}.values()
    kept, total = set(), 0
    for name in sorted(by_size, key=lambda name: name not in first_of_shape):
        size = math.prod(shapes[name])
        if size <= SAMPLE or (total < WHOLE_ELEMENTS and size <= _LARGEST):
            kept.add(name)
            total += size
    return frozenset(kept)


@dataclass(kw_only=True)
class Update:
    """Copies from one step: this rank's part of the tensors in `whole`, and a sample of the others."""

    whole: frozenset[str]
    #: Whether all that Muon's optimizer gets is kept. It may be updates, which only whole tensors explain.
    keeps_muons: bool
    is_sharded: bool
    loss_scale: float
    is_flat: bool = False
    before: Pieces = field(default_factory=dict)
    after: Pieces = field(default_factory=dict)
    gradient: Pieces = field(default_factory=dict)
    scales: dict[str, Later[float]] = field(default_factory=dict)
    options: dict[str, Later[dict[str, Any]]] = field(default_factory=dict)
    #: Only in the optimizer's first step. What has a value for each element is a piece.
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: Whether some of that is laid out otherwise than the weights, as Adafactor's is, and so cannot be cut.
    is_opaque: bool = False
    #: What the closure returned, if the optimizer was given one.
    losses: list[Any] = field(default_factory=list)

    def keep(self, name: str, piece: Piece, *, whole: bool = False) -> Piece:
        kept = piece.tensor if whole or name in self.whole else piece_of(piece.tensor).sample()
        return Piece(piece.part, to_host(kept))

    def note(
        self,
        name: str,
        holding: Holding,
        gradient: Piece,
        *,
        options: Any,
        scale: Later[float],
        state: dict[str, Any] | None,
        has_muon: bool,
    ) -> None:
        self.options[name], self.scales[name] = options, scale
        # To torch, no gradient is not a gradient of zero. But other ranks may have one.
        if holding.owner.grad is not None or not holding.master.part.size:
            self.gradient[name] = self.keep(name, gradient, whole=self.keeps_muons and has_muon)
        for key, value in (state or {}).items():
            if isinstance(value, Tensor) and value.dim() and value.shape == holding.owner.shape:
                value = self.keep(name, holding.cut(value))
            elif isinstance(value, Tensor):
                self.is_opaque |= value.dim() > 0 and not holding.part.is_whole
                value = to_host(local(value))
            self.state.setdefault(name, {})[key] = value

    def finish(self, holdings: Holdings, *, is_flat: bool) -> None:
        self.after = {name: self.keep(name, holdings[name].master) for name in self.options}
        self.is_flat = is_flat


@dataclass(frozen=True)
class Judged:
    options: Options
    verdicts: tuple[Verdict, ...] = ()
    #: If the optimizer got finished updates: the whole gradient behind them. Empty if that cannot be had.
    gradient: Weights | None = None


class Updates:
    def __init__(self, *, is_live: bool, reports: Callable[[], bool]) -> None:
        """`reports` says whether this rank is the one to speak for whole tensors."""
        self.is_live, self._reports = is_live, reports
        self.is_wanted = self.keeps_whole = True
        #: Whether a copy is stepping.
        self.is_busy = False
        #: Set by a library whose Muon hands its optimizer finished updates in the place of gradients.
        self.unwind: Unwind | None = None
        #: By the name of a library's class: makes an optimizer of torch's that does the same, if any does.
        self.stand_ins: dict[str, Callable[[Any], Any]] = {}
        self._reaches: weakref.WeakKeyDictionary[Any, Reach] = weakref.WeakKeyDictionary()
        self.forget()

    def forget(self) -> None:
        self._repeaters: dict[Any, tuple[Reach, Repeater | None]] = {}

    def begin(self, holdings: Holdings, *, early: bool, loss_scale: float) -> Update:
        shapes = {name: holding.part.shape for name, holding in holdings.items()}
        update = Update(
            whole=few_whole(shapes) if early and self.is_wanted and self.keeps_whole else frozenset(),
            keeps_muons=self.unwind is not None,
            is_sharded=not all(holding.part.is_whole for holding in holdings.values()),
            loss_scale=loss_scale,
        )
        update.before = {name: update.keep(name, holding.master) for name, holding in holdings.items()}
        return update

    def judge(self, optimizer: Any, update: Update) -> Judged:
        options = settled(update.options)
        for name, (part, tensor) in update.gradient.items():
            update.gradient[name] = Piece(part, tensor / update.scales[name]())
        # Under ZeRO, Muon's optimizer only adds finished updates to flat weights.
        matrices = [name for name, group in options.items() if group.get("use_muon") and update.is_flat]
        gradient, verdicts = None, ()
        if matrices and self.unwind:
            gradient, verdicts = self.unwind(_gathered(update.gradient), matrices, update.loss_scale)  # type: ignore[assignment]
        elif matrices:
            gradient = {}
        for state in update.state.values() if matrices else ():
            state.pop("momentum_buffer", None)
        self.is_busy = True
        try:
            with torch.random.fork_rng(devices=[], enabled=not self.is_live):
                repeated = self._repeat(optimizer, update, options, flat=bool(matrices))
        finally:
            self.is_busy = False
        return Judged(options, verdicts or repeated, gradient)

    def _repeat(self, optimizer: Any, update: Update, options: Options, *, flat: bool) -> tuple[Verdict, ...]:
        if not (options and self.is_wanted and (update.is_sharded or self._reports())) or update.losses[1:]:
            return ()
        if optimizer not in self._repeaters:
            self._repeaters[optimizer] = self._start(optimizer, update, options, flat=flat)
        reach, repeater = self._repeaters[optimizer]
        if repeater is None:
            return ()
        if reach == "element" or not update.is_sharded:
            seen = _own_elements(update, options)
        else:
            before, after, gradient = (
                _gathered({name: pieces[name] for name in pieces if name in update.whole & options.keys()})
                for pieces in (update.before, update.after, update.gradient)
            )
            if not self._reports():
                return ()
            seen = Seen(
                before=before,
                after=after,
                gradient=gradient,
                shapes={name: tuple(weight.shape) for name, weight in before.items()},
                whole=frozenset(before),
                options=options,
                losses=update.losses,
            )
        return repeater.judge(seen)

    def _start(
        self, optimizer: Any, update: Update, options: Options, *, flat: bool
    ) -> tuple[Reach, Repeater | None]:
        # ZeroRedundancyOptimizer hands each rank's part to an ordinary optimizer.
        original = getattr(optimizer, "optim", optimizer)
        if self.is_live:
            original = self._harmless(original)
        if original is None or update.is_opaque:
            return "model", None
        state = _state(update, options, lambda pieces: {name: pieces[name].tensor for name in pieces})
        if optimizer not in self._reaches:
            self._reaches[optimizer] = (
                "element" if flat else reach_of(original, options, state, update.losses)
            )
        reach = self._reaches[optimizer]
        if reach != "element" and update.is_sharded:
            if self.is_live:
                return reach, None
            state = _state(
                update, options, lambda own: _gathered({n: own[n] for n in update.whole & own.keys()})
            )
        is_kernel = _name_of(optimizer) in self.stand_ins or any(own.get("fused") for own in options.values())
        repeater = Repeater(original, state, reach, flat=flat, is_kernel=is_kernel)
        if hasattr(optimizer, "optim") and any(state.values()):
            repeater.left_out = frozenset(name for name, own in state.items() if not own)
        return reach, repeater

    def _harmless(self, optimizer: Any) -> Any:
        """A copy of an optimizer that is not torch's own, or a hook, might send or change something."""
        hooks = sys.modules["torch.optim.optimizer"]
        everyones = len(hooks._global_optimizer_pre_hooks) + len(hooks._global_optimizer_post_hooks)
        if (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or everyones > _OUR_HOOKS
        ):
            return None
        if stand_in := self.stand_ins.get(_name_of(optimizer)):
            return stand_in(optimizer)
        return optimizer if _name_of(optimizer).startswith("torch.optim.") else None


def _name_of(optimizer: Any) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__name__}"


def _state(update: Update, options: Options, read: Callable[[Pieces], Weights]) -> State:
    """What the optimizer starts with, as after a checkpoint was loaded."""
    state = {name: dict(update.state.get(name, {})) for name in options}
    for key in sorted({key for own in state.values() for key in own}):
        pieces = {name: own[key] for name, own in state.items() if isinstance(own.get(key), Piece)}
        for name, value in ({name: piece.tensor for name, piece in pieces.items()} | read(pieces)).items():
            state[name][key] = value
    return state


def _own_elements(update: Update, options: Options) -> Seen:
    """A gradient that is still to be summed over ranks says nothing of this rank's update."""
    before = {}
    for name in options:
        part = update.before[name].part
        if part.size and (name not in update.gradient or update.gradient[name].part == part):
            before[name] = update.before[name]
    return Seen(
        before={name: piece.tensor for name, piece in before.items()},
        after={name: update.after[name].tensor for name in before},
        gradient={name: update.gradient[name].tensor for name in before if name in update.gradient},
        shapes={name: piece.part.shape for name, piece in before.items()},
        whole=update.whole,
        options=options,
        losses=update.losses,
    )


def _gathered(pieces: Pieces) -> Weights:
    """Collective."""

    def add(parts: Sequence[Piece]) -> Piece:
        return Piece(Part.whole(parts[0].part.shape), torch.stack([part.padded() for part in parts]).sum(0))

    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, pieces)
    return {
        name: whole.padded()
        for name, whole in wholes(dict(enumerate(everyone)), add)[dist.get_rank()].items()
    }
