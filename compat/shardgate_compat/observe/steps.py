"""Watches optimizers step: the gradient that each gets, and what it does to this rank's weights."""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardgate_compat.observe.communicating import communicates, mean_over_ranks, own_group, reduces_gradients
from shardgate_compat.observe.copies import Later, number, settled, to_host
from shardgate_compat.observe.events import Step
from shardgate_compat.observe.fingerprints import Fingerprint, fingerprint, tensors_in
from shardgate_compat.observe.holdings import Holdings
from shardgate_compat.observe.models import Models
from shardgate_compat.observe.parts import Piece, piece_of, real
from shardgate_compat.observe.places import users_line
from shardgate_compat.observe.sketches import Summaries, Summary
from shardgate_compat.observe.updates import Update, Updates
from shardgate_compat.observe.weights import local

#: In each optimizer's first steps more is kept: the samples, and a few tensors whole.
RECORDED = 3
#: How many elements of an optimizer's state are copied at a time, to be added up.
_SUMMED = 1 << 22


@dataclass(kw_only=True)
class _Pending:
    """An engine steps its optimizer once for each group, and only then hands the weights on."""

    holdings: Holdings
    before: dict[str, Later[Fingerprint]]
    update: Update
    files: tuple[Path, ...]
    place: str
    optimizer: Any = None
    stepped: dict[Tensor, None] = field(default_factory=dict)
    gradient: dict[str, Later[Summary]] = field(default_factory=dict)
    #: A fused optimizer gets the gradient with the loss scale on, and skips a step that overflowed itself.
    scales: dict[str, Later[float]] = field(default_factory=dict)
    overflowed: Later[float] = float
    state_sums: list[Later[float]] = field(default_factory=list)
    waiting: list[Callable[[], None]] = field(default_factory=list)


class Steps:
    def __init__(
        self,
        models: Models,
        updates: Updates,
        *,
        taken: Callable[[Later[Step | None]], None],
        store: Callable[[], tuple[Path, ...]],
        guard: Callable[[Any], Any],
    ) -> None:
        """`store` writes the whole weights to disk. `guard` makes a function fit to be a hook."""
        self._models, self.updates, self._taken, self._store, self._guard = (
            models,
            updates,
            taken,
            store,
            guard,
        )
        #: Of how many of the first steps the weights are stored, for experiments to start from.
        self.stored_steps = 1
        #: Whether steps are recorded, and what is told of each optimizer that has stepped, recorded or not.
        self.is_on = True
        self.after_step: Callable[[Any], None] = lambda optimizer: None
        self._pending: _Pending | None = None
        #: An optimizer may step another, and an engine its optimizer.
        self._depth = 0
        self._outermost: Any = None
        #: Each that has stepped, if only inside another.
        self.called: weakref.WeakSet[Any] = weakref.WeakSet()
        self.forget()
        register_optimizer_step_pre_hook(guard(self._enter))
        register_optimizer_step_post_hook(guard(self._leave))

    def forget(self) -> None:
        #: How many recorded steps each optimizer has taken.
        self.counts: dict[Any, int] = {}
        self._left: dict[str, Later[Summary]] = {}

    @property
    def most(self) -> int:
        """The steps of the optimizer that has taken the most."""
        return max(self.counts.values(), default=0)

    @property
    def recording(self) -> bool:
        return min(self.counts.values(), default=0) < RECORDED and len(self.counts) <= 2 * RECORDED

    @property
    def is_stepping(self) -> bool:
        """Whether an optimizer has its gradient. Any pass or clipping from there on is part of its rule."""
        return self.updates.is_busy or (self._pending is not None and self._pending.optimizer is not None)

    def note_gradients(self, tensors: Iterable[Tensor]) -> None:
        """The step's are compared with what they are now, to see whether the script edits them."""
        if not self._models.takes_gradients:
            return
        given = set(tensors)
        for name, holding in self._models.holdings().items():
            if holding.owner in given:
                self._left.pop(name, None)
                # Between micro-batches FSDP1 may keep a gradient unsharded.
                if (gradient := holding.owner.grad) is not None and gradient.shape == holding.owner.shape:
                    self._left[name] = self._models.sketcher.summary(name, holding.cut(gradient))

    @contextlib.contextmanager
    def of_engine(self, clip: float, loss_scale: float) -> Iterator[None]:
        self._depth += 1
        if self.is_on and self._models.found:
            self._pending = self._begin(early=self.recording, loss_scale=loss_scale)
        yield
        self._close(clip)

    def afterwards(self, tell: Callable[[], None]) -> None:
        """An engine does more once its optimizer has stepped. That is told after the step, as it happened."""
        if self._pending and self._pending.optimizer:
            self._pending.waiting.append(tell)
        else:
            tell()

    def _begin(self, *, early: bool, loss_scale: float = 1.0) -> _Pending:
        holdings = self._models.holdings()
        stores = next(iter(self.counts.values()), 0) < self.stored_steps and not list(self.counts)[RECORDED:]
        return _Pending(
            holdings=holdings,
            before={name: fingerprint(holding.master) for name, holding in holdings.items()},
            update=self.updates.begin(holdings, early=early, loss_scale=loss_scale),
            files=self._store() if stores else (),
            place=users_line(),
        )

    def _enter(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self.updates.is_busy:
            return None
        self.called.add(optimizer)
        if _only_passes_on(optimizer):
            return None
        self._depth += 1
        if self._outermost is None:
            self._outermost = optimizer
        if not self.is_on:
            return None
        if (closure := kwargs.get("closure", args[1] if args[1:] else None)) is None:
            return self._see(optimizer, kwargs, [])

        def run_and_see() -> Any:
            """A framework may run its last micro-batch in here."""
            loss = closure()
            self._guard(self._see)(optimizer, kwargs, [loss])
            return loss

        return args[:1], {**kwargs, "closure": run_and_see}

    def _leave(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self.updates.is_busy and not _only_passes_on(optimizer):
            self._close(None)

    def _see(self, optimizer: Any, kwargs: Any, losses: list[Any]) -> None:
        if not self._models.size:  # DeepSpeed steps once during set-up, to allocate the state.
            return
        overflowed = getattr(optimizer, "found_inf", 0.0)
        if not self.updates.is_live and overflowed:
            return
        early = self.counts.get(optimizer, 0) < RECORDED and len(self.counts) <= 2 * RECORDED
        pending = self._pending = self._pending or self._begin(early=early)
        pending.optimizer = pending.optimizer or optimizer
        pending.overflowed = number(overflowed)
        pending.update.losses += [to_host(loss) if isinstance(loss, Tensor) else loss for loss in losses]
        divisor = getattr(optimizer, "grad_scale", None)
        scale = number(1 / (kwargs.get("grad_scale") or 1.0) if divisor is None else divisor)
        if communicates(optimizer) and not self.updates.is_live:
            own_group()  # Only some ranks step a copy, and all must make the group for it.
        is_unreduced = reduces_gradients(optimizer) and not pending.update.is_sharded
        by_owner: dict[Tensor, Holdings] = {}
        for name, holding in pending.holdings.items():
            by_owner.setdefault(holding.owner, {})[name] = holding
        for group in optimizer.param_groups:
            options = _options_of(group)
            for tensor in group["params"]:
                if tensor in pending.stepped:
                    continue
                pending.stepped[tensor] = None
                state = _state_of(optimizer, tensor)
                pending.state_sums += _sums_of(state)
                for name, holding in by_owner.get(tensor, {}).items():
                    piece = holding.zeros if tensor.grad is None else holding.cut(tensor.grad)
                    if is_unreduced and self.updates.is_live:
                        continue  # It would take a collective to learn the gradient.
                    if is_unreduced:
                        piece = Piece(piece.part, mean_over_ranks(piece.tensor))
                    pending.gradient[name] = self._models.sketcher.summary(name, piece)
                    pending.scales[name] = scale
                    first_state = None if pending.optimizer in self.counts else state
                    pending.update.note(
                        name,
                        holding,
                        piece,
                        options=options,
                        scale=scale,
                        state=first_state,
                        has_muon="use_muon" in group,
                    )

    def _close(self, engine_clip: float | None) -> None:
        self._depth -= 1
        if self._depth:
            return
        pending, optimizer, self._pending, self._outermost = self._pending, self._outermost, None, None
        if pending and pending.optimizer:
            self.counts[pending.optimizer] = self.counts.get(pending.optimizer, 0) + 1
            self._taken(self._describe(pending, engine_clip))
            for tell in pending.waiting:
                tell()
        if optimizer is not None:
            self.after_step(optimizer)

    def _describe(self, pending: _Pending, engine_clip: float | None) -> Later[Step | None]:
        optimizer, holdings, update = pending.optimizer, self._models.holdings(), pending.update
        after = {name: fingerprint(holding.master) for name, holding in holdings.items()}
        running, rounded = _copies(holdings, after)
        update.finish(
            holdings, is_flat=engine_clip is not None and all(t.dim() <= 1 for t in pending.stepped)
        )
        sums = [one for tensor in pending.stepped for one in _sums_of(_state_of(optimizer, tensor))]
        left = {}
        for name in pending.gradient if engine_clip is None and self._models.takes_gradients else ():
            if name not in self._left:
                self._left[name] = self._models.sketcher.summary(name, holdings[name].zeros)
            left[name] = self._left.pop(name)
        position, now = list(self.counts).index(optimizer), time.time()

        def describe() -> Step | None:
            if pending.overflowed():
                return None
            gradient = {name: got().divided(pending.scales[name]()) for name, got in pending.gradient.items()}
            unedited, factor = _edit(settled(left), gradient)
            judged = self.updates.judge(optimizer, update)
            if judged.gradient is not None:
                summary = self._models.sketcher.summary
                gradient = {name: summary(name, piece_of(whole))() for name, whole in judged.gradient.items()}
            return Step(
                place=pending.place,
                optimizer=position,
                identity=id(optimizer),
                kind=f"{type(optimizer).__module__}.{type(optimizer).__name__}",
                options={name: _plain(judged.options[name]) for name in holdings if name in judged.options},
                before=settled(pending.before),
                after=settled(after),
                running=settled(running),
                rounded=settled(rounded),
                state=math.fsum(one() for one in pending.state_sums),
                state_after=math.fsum(one() for one in sums),
                time=now,
                engine_clip=engine_clip if judged.gradient is None else 0.0,
                gradient={name: gradient[name] for name in holdings if name in gradient},
                weights=pending.files,
                unedited=unedited,
                factor=factor,
                updates=judged.verdicts,
            )

        return describe


def _copies(
    holdings: Holdings, masters: dict[str, Later[Fingerprint]]
) -> tuple[dict[str, Later[Fingerprint]], dict[str, Later[Fingerprint]]]:
    """The weights that run in the place of master weights, and the masters in the dtype of those."""
    running, rounded = {}, {}
    for name, holding in holdings.items():
        if holding.running:
            running[name], dtype = fingerprint(holding.running), holding.running.tensor.dtype
            rounded[name] = (
                masters[name] if dtype == holding.owner.dtype else fingerprint(holding.master, dtype)
            )
    return running, rounded


def _edit(left: Summaries, got: Summaries) -> tuple[Summaries | None, float]:
    """If the gradient changed after the last backward pass: what it was, and by what factor it grew."""
    if all(torch.equal(left[name].sketch.nan_to_num(), got[name].sketch.nan_to_num()) for name in left):
        return None, 1.0
    alike = [name for name in left if left[name].part == got[name].part]
    was, now = (math.hypot(*(summaries[name].norms[2] for name in alike)) for summaries in (left, got))
    return left, now / (was or 1.0)


def _options_of(group: dict[str, Any]) -> Later[dict[str, Any]]:
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    rate = None if options.get("lr") is None else number(options["lr"])

    def settle() -> dict[str, Any]:
        options["lr"] = rate() if rate else None
        return options

    return settle


def _state_of(optimizer: Any, tensor: Tensor) -> dict[str, Any]:
    """ZeroRedundancyOptimizer keeps it in the ordinary optimizer that has this rank's part."""
    state: dict[str, Any] = getattr(optimizer, "optim", optimizer).state.get(tensor, {})
    return state


def _sums_of(state: dict[str, Any]) -> list[Later[float]]:
    sums = []
    for tensor in tensors_in(state):
        flat = real(local(tensor.detach()).to_dense()).reshape(-1)
        sums += [number(chunk.float().abs().sum()) for chunk in flat.split(_SUMMED)]
    return sums


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in options.items() if isinstance(value, (int, float, tuple, type(None)))
    }


def _only_passes_on(optimizer: Any) -> bool:
    """Whether it holds a list of optimizers, as torchtitan's does. Those have the rates and the state."""
    for value in vars(optimizer).values():
        held = value.values() if isinstance(value, dict) else value
        if isinstance(value, (dict, list, tuple)) and isinstance(next(iter(held), None), Optimizer):
            return True
    return False
