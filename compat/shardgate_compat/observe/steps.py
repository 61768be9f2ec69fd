"""Watches optimizers step: the gradient that each gets, and what it does to the weights."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardgate_compat.observe.events import Step
from shardgate_compat.observe.fingerprints import Fingerprints, fingerprints, tensors_in
from shardgate_compat.observe.models import Models
from shardgate_compat.observe.muon import Muon
from shardgate_compat.observe.places import users_line
from shardgate_compat.observe.shadow import Options, State
from shardgate_compat.observe.sketches import Summaries, norm_of, sketches
from shardgate_compat.observe.updates import Kept, Update, UpdateJudge, few_whole
from shardgate_compat.observe.weights import Weights, local
from shardgate_compat.oracle.identity import difference
from shardgate_compat.protocol.verdict import Verdict, some

#: In each optimizer's first steps more is kept: the samples, and a few tensors whole.
RECORDED = 3


@dataclass(kw_only=True)
class _Pending:
    """An engine steps its optimizer once for each group, and only then hands the weights on."""

    before: Fingerprints
    whole_before: Weights
    files: tuple[Path, ...]
    place: str
    loss_scale: float = 1.0
    optimizer: Any = None
    gradients: dict[Tensor, Tensor | None] = field(default_factory=dict)
    options: dict[Tensor, dict[str, Any]] = field(default_factory=dict)
    state_sums: list[float] = field(default_factory=list)
    #: Only in the optimizer's first step.
    state: dict[Tensor, dict[str, Any]] = field(default_factory=dict)
    losses: list[Any] = field(default_factory=list)
    waiting: list[Callable[[], None]] = field(default_factory=list)


class Steps:
    def __init__(
        self, models: Models, taken: Callable[[Step], None], store: Callable[[Weights], tuple[Path, ...]]
    ) -> None:
        """`store` writes weights to disk."""
        self._models, self._taken, self._store = models, taken, store
        #: How many steps each optimizer has taken.
        self.counts: dict[Any, int] = {}
        #: Of how many of the first steps the weights are stored, for experiments to start from.
        self.stored_steps = 1
        #: Whether this rank judges updates. Every rank takes part in gathering what that needs.
        self.judges_updates: Callable[[], bool] = lambda: True
        self._left: dict[Tensor, Tensor] = {}
        self._judges: dict[Any, UpdateJudge] = {}
        self._pending: _Pending | None = None
        self._open: list[Any] = []
        self._busy = False
        self._muon = Muon()
        register_optimizer_step_pre_hook(self._enter)
        register_optimizer_step_post_hook(self._leave)

    @property
    def recording(self) -> bool:
        return min(self.counts.values(), default=0) < RECORDED and len(self.counts) <= 2 * RECORDED

    def note_gradients(self, tensors: Iterable[Tensor]) -> None:
        """The step's are compared with what they are now, to see whether the script edits them."""
        for tensor in tensors:
            self._left.pop(tensor, None)
            if tensor.grad is not None:
                self._left[tensor] = tensor.grad.detach().clone()

    @contextlib.contextmanager
    def of_engine(self, clip: float, loss_scale: float) -> Iterator[None]:
        self._open.append(None)
        self._pending = replace(self._begin(early=self.recording), loss_scale=loss_scale)
        yield
        self._close(clip)

    def afterwards(self, tell: Callable[[], None]) -> None:
        """An engine does more once its optimizer has stepped. That is told after the step, as it happened."""
        if self._pending and self._pending.optimizer:
            self._pending.waiting.append(tell)
        else:
            tell()

    def _begin(self, *, early: bool) -> _Pending:
        weights = self._models.read()
        stores = next(iter(self.counts.values()), 0) < self.stored_steps and not list(self.counts)[RECORDED:]
        return _Pending(
            before=fingerprints(weights.master),
            whole_before=few_whole(weights.master) if early and self.judges_updates() else {},
            files=self._store(weights.running) if stores else (),
            place=users_line(),
        )

    def _enter(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self._busy:
            return None
        self._open.append(optimizer)
        if (closure := kwargs.get("closure", args[1] if args[1:] else None)) is None:
            return self._see(optimizer)

        def run_and_see() -> Any:
            """A framework may run its last micro-batch in here."""
            loss = closure()
            self._see(optimizer)
            if self._pending:
                self._pending.losses.append(loss)
            return loss

        return args[:1], {**kwargs, "closure": run_and_see}

    def _leave(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._busy:
            self._close(None)

    def _see(self, optimizer: Any) -> None:
        if not self._models.size:  # DeepSpeed steps once during set-up, to allocate the state.
            return
        # A fused optimizer gets the gradient with the loss scale on, and skips a step that overflowed itself.
        if getattr(optimizer, "found_inf", None):
            return
        loss_scale = float(getattr(optimizer, "grad_scale", None) or 1.0)
        early = self.counts.get(optimizer, 0) < RECORDED and len(self.counts) <= 2 * RECORDED
        pending = self._pending = self._pending or self._begin(early=early)
        pending.optimizer = pending.optimizer or optimizer
        for group in optimizer.param_groups:
            options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            options["lr"] = None if options.get("lr") is None else float(options["lr"])
            for tensor in group["params"]:
                if tensor in pending.options:
                    continue
                state = optimizer.state.get(tensor, {})
                pending.options[tensor] = options
                pending.gradients[tensor] = None if tensor.grad is None else tensor.grad.detach() / loss_scale
                pending.state_sums.append(_sum_of(state))
                if pending.optimizer not in self.counts:
                    pending.state[tensor] = {key: _copy(value) for key, value in state.items()}

    def _close(self, engine_clip: float | None) -> None:
        self._open.pop()
        if self._open:
            return
        pending, self._pending = self._pending, None
        if pending is None or pending.optimizer is None:
            return
        self._busy = True
        try:
            with torch.random.fork_rng(devices=[]):
                step = self._describe(pending, engine_clip)
        finally:
            self._busy = False
        self._taken(step)
        for tell in pending.waiting:
            tell()

    def _describe(self, pending: _Pending, engine_clip: float | None) -> Step:
        optimizer = pending.optimizer
        self.counts[optimizer] = self.counts.get(optimizer, 0) + 1
        options = self._options(pending)
        after, whole_after, lagging = self._after(pending)
        # Under ZeRO, Muon's optimizer only adds finished updates to flat weights.
        is_flat = engine_clip is not None and all(tensor.dim() <= 1 for tensor in pending.options)
        adds_updates = is_flat and any(group.get("use_muon") for group in options.values())
        gradient, updates = self._got(pending, options, Kept(after, whole_after), adds_updates=adds_updates)
        unedited, factor = (None, 1.0) if engine_clip is not None else self._unedited(pending, gradient)
        return Step(
            place=pending.place,
            optimizer=list(self.counts).index(optimizer),
            identity=id(optimizer),
            kind=f"{type(optimizer).__module__}.{type(optimizer).__name__}",
            options={name: _plain(group) for name, group in options.items()},
            before=pending.before,
            after=after,
            lagging=lagging,
            state=math.fsum(pending.state_sums),
            state_after=math.fsum(_sum_of(optimizer.state.get(tensor, {})) for tensor in pending.options),
            time=time.time(),
            engine_clip=0.0 if adds_updates else engine_clip,
            gradient=gradient,
            weights=pending.files,
            unedited=unedited,
            factor=factor,
            updates=updates,
        )

    def _got(
        self, pending: _Pending, options: Options, after: Kept, *, adds_updates: bool
    ) -> tuple[Summaries, tuple[Verdict, ...]]:
        """The gradient that the optimizer got, and the verdicts on what it did with it."""
        got = self._models.gather(pending.gradients, options)
        # To torch, no gradient is not a gradient of zero. A flat buffer knows no such difference.
        idle = self._models.names_of(tensor for tensor, grad in pending.gradients.items() if grad is None)
        update = Update(
            before=Kept(pending.before, pending.whole_before),
            after=after,
            gradient={name: got[name] for name in got if name not in idle or got[name].any()},
            options=options,
            losses=pending.losses,
        )
        for state in pending.state.values() if adds_updates else ():
            state.pop("momentum_buffer", None)
        updates = self._judge(pending, update, flat=adds_updates)
        if adds_updates:
            matrices = [name for name, group in options.items() if group.get("use_muon")]
            got = self._muon.gradients(got, matrices, pending.loss_scale)
            if names := self._muon.forgotten:
                reason = f"Muon does not carry its momentum from one step to the next in {some(names)}."
                updates = (Verdict("fault", reason, "update"),)
        return self._models.sketcher.summaries(got), updates

    def _unedited(self, pending: _Pending, gradient: Summaries) -> tuple[Summaries | None, float]:
        """If it changed after the last backward pass: what it was, and by what this rank's part grew."""
        left = {tensor: self._left.pop(tensor, None) for tensor in pending.gradients}
        wholes, sketcher = self._models.gather(left, gradient), self._models.sketcher
        if not difference({name: sketcher.sketch(name, wholes[name]) for name in wholes}, sketches(gradient)):
            return None, 1.0
        return sketcher.summaries(wholes), _norm(pending.gradients) / (_norm(left) or 1.0)

    def _after(self, pending: _Pending) -> tuple[Fingerprints, Weights, tuple[str, ...]]:
        """The master weights, a few of them whole, and those that the model does not run."""
        weights = self._models.read()
        lagging = None if weights.running is weights.master else difference(weights.running, weights.master)
        kept = {name: weights.master[name].to("cpu", copy=True) for name in pending.whole_before}
        return fingerprints(weights.master), kept, tuple(lagging.names) if lagging else ()

    def _options(self, pending: _Pending) -> Options:
        groups = list({id(options): options for options in pending.options.values()}.values())
        numbers = {id(options): number for number, options in enumerate(groups)}
        held = self._models.groups_of(
            {tensor: numbers[id(group)] for tensor, group in pending.options.items()}
        )
        return {name: groups[min(number, len(groups) - 1)] for name, number in held.items()}

    def _judge(self, pending: _Pending, update: Update, *, flat: bool) -> tuple[Verdict, ...]:
        optimizer = pending.optimizer
        if not update.options or len(pending.losses) > 1:
            return ()
        if self.counts[optimizer] == 1:
            try:
                state = self._state(pending, update.options)
            except RuntimeError:  # Its state is not laid out as the weights are, as Adafactor's is not.
                return ()
            if self.judges_updates():
                # ZeroRedundancyOptimizer hands each rank's part to an ordinary optimizer.
                self._judges[optimizer] = UpdateJudge(
                    getattr(optimizer, "optim", optimizer), state, flat=flat
                )
        return self._judges[optimizer].judge(update) if optimizer in self._judges else ()

    def _state(self, pending: _Pending, options: Options) -> State:
        """Collective. What the optimizer starts with, as after a checkpoint was loaded."""
        state: dict[str, dict[str, Any]] = {name: {} for name in options}
        for key, value in next(filter(None, pending.state.values()), {}).items():
            by_name = dict.fromkeys(options, value)
            if isinstance(value, Tensor) and value.dim() > 0:
                values = {tensor: entries.get(key) for tensor, entries in pending.state.items()}
                by_name = self._models.gather(values, options)
            for name, entry in by_name.items():
                state[name][key] = entry
        return state


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _sum_of(state: dict[str, Any]) -> float:
    return math.fsum(float(local(tensor).to_dense().float().norm(1)) for tensor in tensors_in(state))


def _norm(values: dict[Tensor, Tensor | None]) -> float:
    return math.hypot(*(norm_of(local(value).to_dense()) for value in values.values() if value is not None))


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in options.items() if isinstance(value, (int, float, tuple, type(None)))
    }
