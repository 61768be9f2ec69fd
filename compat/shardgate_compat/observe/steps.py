"""Watches optimizers step: the gradient that each gets, and what it does to the weights."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardgate_compat.observe.events import Step
from shardgate_compat.observe.fingerprints import fingerprints, tensors_in
from shardgate_compat.observe.models import Models
from shardgate_compat.observe.muon import Muon
from shardgate_compat.observe.places import users_line
from shardgate_compat.observe.shadow import InFloat64, Options, Shadow, State
from shardgate_compat.observe.weights import Snapshot, Weights, local
from shardgate_compat.oracle.identity import difference
from shardgate_compat.oracle.updates import judge_update
from shardgate_compat.protocol.verdict import Verdict, some

#: How many steps of each optimizer are recorded whole.
RECORDED = 3


@dataclass
class _Pending:
    """An engine steps its optimizer once for each group, and only then hands the weights on."""

    before: Snapshot
    place: str
    loss_scale: float = 1.0
    optimizer: Any = None
    gradients: dict[Tensor, Tensor | None] = field(default_factory=dict)
    options: dict[Tensor, dict[str, Any]] = field(default_factory=dict)
    state: dict[Tensor, dict[str, Any]] = field(default_factory=dict)
    losses: list[Any] = field(default_factory=list)
    waiting: list[Callable[[], None]] = field(default_factory=list)


class Steps:
    def __init__(self, models: Models, taken: Callable[[Step], None]) -> None:
        self._models, self._taken = models, taken
        #: How many steps each optimizer has taken.
        self.counts: dict[Any, int] = {}
        #: What the last backward pass left in the optimizers' tensors.
        self.left: dict[Tensor, Tensor] = {}
        self.judges_updates = True
        self._shadows: dict[Any, list[Shadow]] = {}
        self._pending: _Pending | None = None
        self._open: list[Any] = []
        self._busy = False
        self._muon = Muon()
        register_optimizer_step_pre_hook(self._enter)
        register_optimizer_step_post_hook(self._leave)

    @property
    def recording(self) -> bool:
        return min(self.counts.values(), default=0) < RECORDED and len(self.counts) <= 2 * RECORDED

    @contextlib.contextmanager
    def of_engine(self, clip: float, loss_scale: float) -> Iterator[None]:
        self._open.append(None)
        self._pending = _Pending(self._models.read(), users_line(), loss_scale)
        yield
        self._close(clip)

    def afterwards(self, tell: Callable[[], None]) -> None:
        """An engine does more once its optimizer has stepped. That is told after the step, as it happened."""
        if self._pending and self._pending.optimizer:
            self._pending.waiting.append(tell)
        else:
            tell()

    def _enter(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if self._busy:
            return None
        self._open.append(optimizer)
        if hasattr(optimizer, "optim"):  # ZeroRedundancyOptimizer, whose inner optimizer holds a part
            self.judges_updates = False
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
        pending = self._pending = self._pending or _Pending(self._models.read(), users_line())
        pending.optimizer = pending.optimizer or optimizer
        for group in optimizer.param_groups:
            options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            options["lr"] = None if options.get("lr") is None else float(options["lr"])
            for tensor in (each for each in group["params"] if each not in pending.options):
                pending.options[tensor] = options
                pending.gradients[tensor] = None if tensor.grad is None else tensor.grad.detach().clone()
                pending.state[tensor] = {
                    key: value.clone() if isinstance(value, Tensor) else value
                    for key, value in optimizer.state.get(tensor, {}).items()
                }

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
        optimizer, after, recording = pending.optimizer, self._models.read(), self.recording
        self.counts[optimizer] = self.counts.get(optimizer, 0) + 1
        options = self._options(pending, after.master)
        lagging = difference(after.running, after.master)
        state = tensors_in(list(pending.state.values()))
        step = Step(
            pending.place,
            list(self.counts).index(optimizer),
            id(optimizer),
            f"{type(optimizer).__module__}.{type(optimizer).__name__}",
            {name: _plain(group) for name, group in options.items()},
            fingerprints(pending.before.master),
            fingerprints(after.master),
            tuple(lagging.names) if lagging else (),
            math.fsum(float(local(each).double().abs().sum()) for each in state),
            time.time(),
            engine_clip,
        )
        if not recording:
            return step
        gradient = self._whole(pending.gradients, options)
        step = replace(step, gradient=gradient, weights=pending.before.running)
        if engine_clip is None:
            left = {tensor: self.left.get(tensor) for tensor in pending.gradients}
            unedited = self._whole(left, options)
            if difference(unedited, gradient):
                factor = _norm(pending.gradients) / (_norm(left) or 1.0)
                step = replace(step, unedited=unedited, factor=factor)
        matrices = [name for name, group in options.items() if group.get("use_muon")]
        if engine_clip is not None and matrices and not any(each.dim() > 1 for each in pending.options):
            return self._with_muon(step, pending, matrices, options, after.master)
        return replace(step, update=self._judge(pending, gradient, options, after.master))

    def _with_muon(
        self, step: Step, pending: _Pending, matrices: list[str], options: Options, after: Weights
    ) -> Step:
        """ZeRO's optimizer only adds the updates to flat weights, so its copy gets flat ones too."""
        got = step.gradient or {}
        for state in pending.state.values():
            state.pop("momentum_buffer", None)
        flat = replace(pending, before=replace(pending.before, master=_flat(pending.before.master)))
        update = self._judge(flat, _flat(got), options, _flat(after))
        gradient = self._muon.gradients(got, matrices, pending.loss_scale)
        if names := self._muon.forgotten:
            reason = f"Muon does not carry its momentum from one step to the next in {some(names)}."
            update = Verdict("fault", reason, "update")
        return replace(step, gradient=gradient, engine_clip=0.0, update=update)

    def _options(self, pending: _Pending, weights: Weights) -> Options:
        """Gathers each group's number as if it were a gradient. What does not change is not held."""
        groups = list({id(options): options for options in pending.options.values()}.values())
        number = {id(options): float(index + 2) for index, options in enumerate(groups)}
        marks = self._models.gather({tensor: number[id(each)] for tensor, each in pending.options.items()})
        zeros = self._models.gather(dict.fromkeys(pending.options, 0.0))
        held = [name for name in weights if marks[name].numel() and not torch.equal(marks[name], zeros[name])]
        held = [name for name in held if marks[name].isfinite().all()]
        return {name: groups[min(int(marks[name].max()) - 2, len(groups) - 1)] for name in held}

    def _whole(self, values: dict[Tensor, Tensor | None], options: Options) -> Weights:
        gathered = self._models.gather(
            {tensor: 0.0 if each is None else each for tensor, each in values.items()}
        )
        return {name: gathered[name] for name in options}

    def _judge(
        self, pending: _Pending, gradient: Weights, options: Options, after: Weights
    ) -> Verdict | None:
        optimizer, before = pending.optimizer, {name: pending.before.master[name] for name in options}
        if not options or not self.judges_updates or len(pending.losses) > 1:
            return None
        # To torch, no gradient is not a gradient of zero. A flat buffer knows no such difference.
        idle = self._models.names_of(tensor for tensor, each in pending.gradients.items() if each is None)
        given = {name: each for name, each in gradient.items() if name not in idle or each.any()}
        closure = (lambda: pending.losses[0]) if pending.losses else None
        try:
            if optimizer not in self._shadows:
                state = self._state(pending, options)
                self._shadows[optimizer] = [
                    Shadow(optimizer, before, state, dtype) for dtype in (torch.float64, None, torch.float64)
                ]
            *plain, last = self._shadows[optimizer]
            exact, rounded = (each.step(before, given, options, closure) for each in plain)
            with InFloat64():
                uncast = last.step(before, given, options, closure)
        except Exception as error:
            return Verdict(
                "unchecked", f"A float64 copy of the optimizer failed: {type(error).__name__}: {error}"
            )
        return judge_update(before, after, exact, rounded, uncast)

    def _state(self, pending: _Pending, options: Options) -> State:
        """What the optimizer starts with, as after a checkpoint was loaded."""
        state: dict[str, dict[str, Any]] = {name: {} for name in options}
        for key, value in next(filter(None, pending.state.values()), {}).items():
            moment = isinstance(value, Tensor) and value.dim() > 0
            values = {tensor: entries.get(key) for tensor, entries in pending.state.items()}
            gathered = self._whole(values, options) if moment else dict.fromkeys(options, value)
            for name, each in gathered.items():
                state[name][key] = each
        return state


def _flat(weights: Weights) -> Weights:
    return {name: each.flatten() for name, each in weights.items()}


def _norm(values: dict[Tensor, Tensor | None]) -> float:
    squares = (
        float(local(each).to_dense().double().square().sum()) for each in values.values() if each is not None
    )
    return float(sum(squares) ** 0.5)


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in options.items() if isinstance(value, (int, float, tuple, type(None)))
    }
