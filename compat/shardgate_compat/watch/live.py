"""The recorder inside a real job. It records a span now and then, and in between only counts the steps."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shardgate_compat.libraries import LIBRARIES
from shardgate_compat.observe.controls import tensors_of
from shardgate_compat.observe.copies import Later, sent
from shardgate_compat.observe.events import Resumed, Scheduler
from shardgate_compat.observe.journal import Journal
from shardgate_compat.observe.loss_graph import walk
from shardgate_compat.observe.places import users_line
from shardgate_compat.observe.steps import RECORDED
from shardgate_compat.observe.watcher import Watcher, rank_and_world
from shardgate_compat.patches import always
from shardgate_compat.protocol.secrets import masked
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.watch.pace import GRID, Pace
from shardgate_compat.watch.shield import Shield
from shardgate_compat.watch.spans import encoded
from shardgate_compat.watch.writer import Writer

#: A span ends early with this many backward passes or events, which bounds its memory.
_MOST_PASSES, _MOST_EVENTS = 3 * 128, 20_000
#: Of an autograd graph, in which the models that no optimizer holds are looked for.
_MOST_NODES = 20_000
_UNEVEN = "Under join() the ranks count their steps differently. Use shardgate check."


class _Span(Journal):
    """Keeps the events in memory, each as a function that makes it."""

    def __init__(self) -> None:
        self.events: list[Later[object]] = []

    def write(self, event: object) -> None:
        if len(self.events) < _MOST_EVENTS:
            self.events.append(lambda: event)


class LiveWatcher(Watcher):
    is_live = True

    def __init__(self, launch: Path) -> None:
        self._launch, self._span, self._pace = launch, _Span(), Pace()
        self._shield = Shield(self._span.write, self.end)
        self._writer: Writer | None = None
        #: The steps so far, the first one of the span, and the backward passes in that.
        self._step, self._first, self._passes = 0, 1, 0
        #: While a span that has ended waits for its copies: the CUDA events that follow them.
        self._arrivals: list[Any] | None = None
        #: For each tensor that was looked into, its model or None. Between spans nothing is kept alive.
        self._tops = WeakIdKeyDictionary()
        self._schedulers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        #: The optimizers that have stepped, and how many those were, counting any that are gone.
        self._counted: weakref.WeakSet[Any] = weakref.WeakSet()
        self._ever_counted = 0
        #: For each loss scaler, the count of steps at its last update.
        self._scaled_at: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        #: How often the weights had been written to at the last pass, and the passes since then.
        self._version = self._repeats = 0

    def install(self) -> None:
        super().__init__(self._span, self._shield, lambda reason: self.end(Unchecked(reason)), self._launch)
        self.steps.stored_steps, self.steps.after_step = 0, self._count
        self._shield.around(torch.optim.lr_scheduler.LRScheduler, "__init__")(self._build_scheduler)
        for library in LIBRARIES:
            if library.observe:
                library.observe(self)
        atexit.register(self._shield.hook(self.finish))

    def end(self, error: Exception) -> None:
        """For good. The job goes on as if we had never been there."""
        if not self._shield.is_alive:
            return
        self._shield.is_alive = False
        reason = masked(str(error) if isinstance(error, Unchecked) else f"{type(error).__name__}: {error}")
        with contextlib.suppress(Exception):
            where = f"rank {rank_and_world()[0]} after step {self._step}"
            print(f"shardgate: The watching ends on {where}, and the job goes on. {reason}", file=sys.stderr)
        with contextlib.suppress(Exception):
            self._own_writer().end(f"That was after step {self._step}. {reason}")
        with contextlib.suppress(Exception):
            self._span.events.clear()
            self._forget()

    def later(self, event: Later[object]) -> None:
        self._span.events.append(event)

    @always
    def _join(self, original: Any, *args: Any) -> Any:
        self.end(Unchecked(_UNEVEN))
        return original(*args)

    @always
    def _build_scheduler(self, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        self._schedulers[scheduler] = users_line()

    @always
    def _update_scaler(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        """A step that it drops counts too. Otherwise no span would begin in a job that drops them all."""
        update = partial(super()._update_scaler, original) if self._shield.is_on else original
        update(scaler, *args, **kwargs)
        is_first_span = self._shield.is_on and self._first == 1
        if scaler.is_enabled() and self._scaled_at.get(scaler) == self._step and not is_first_span:
            self._count(None)
        self._scaled_at[scaler] = self._step

    @contextlib.contextmanager
    def _pass(self, loss: Tensor) -> Iterator[None]:
        held = [tensor for optimizer in self._optimizers for tensor in tensors_of(optimizer)]
        self._find_models([*held, *_parameters_below(loss)])
        # The inputs are not seen. Passes at other weights are taken to repeat the samples, as SAM's do.
        version = sum(tensor._version for tensor in held)
        self._repeats = self._repeats + 1 if version == self._version else 0
        self._version, self._forward.inputs = version, f"pass {self._repeats}"
        with super()._pass(loss):
            yield
        self._passes += bool(self.models.found)
        if self._passes >= _MOST_PASSES:
            self._close()

    def _find_models(self, tensors: list[Tensor]) -> None:
        known = (self._tops.get(tensor, lambda: None) for tensor in tensors)
        if any(top is not None and top() is None for top in known):
            found = self.models.tops()
            self._tops.update(
                {tensor: weakref.ref(found[tensor]) if tensor in found else None for tensor in tensors}
            )
        for reference in filter(None, map(self._tops.get, tensors)):
            self._meet(reference())

    def _count(self, optimizer: Any) -> None:
        if self._shield.is_on and not self._step and not self.models.found:
            return  # DeepSpeed may step once during set-up.
        self._step += 1
        if optimizer is not None and optimizer not in self._counted:
            self._counted.add(optimizer)
            self._ever_counted += 1
        if self._shield.is_on:
            self._own_writer()
            if self._is_complete():
                self._close()
        elif self._arrivals is not None:
            self._write_if_arrived()
        elif self._pace.is_due(self._step) and not self._own_writer().is_busy:
            self._open()

    def _open(self) -> None:
        self._first, self._passes = self._step + 1, 0
        self._shield.is_timed = True
        self._shield.take_seconds()
        self._shield.is_on = self.steps.is_on = True
        self.journal.write(Resumed(self._ever_counted))
        # A scheduler that has never advanced must not look like one that does so once an epoch.
        if not any(getattr(scheduler, "last_epoch", 1) > 0 for scheduler in self._schedulers):
            for scheduler, place in self._schedulers.items():
                self.journal.write(Scheduler(place, -1, advanced=False, target=id(scheduler.optimizer)))

    def _is_complete(self) -> bool:
        """An optimizer that steps less often than another gets some time to."""
        if self._step - self._first + 1 >= GRID - RECORDED:
            return True
        counts = self.steps.counts
        if min(counts.values(), default=0) < RECORDED:
            return False
        holdings, stepped = self.models.holdings(), {tensor for one in counts for tensor in tensors_of(one)}
        waits = {holding.owner for name, holding in holdings.items() if name in self.models.reached} - stepped
        return not any(waits & set(tensors_of(one)) for one in self._optimizers if one not in counts)

    def _close(self) -> None:
        self._shield.is_on = self.steps.is_on = False
        self._arrivals = sent()
        self._write_if_arrived()

    def _write_if_arrived(self) -> None:
        if all(arrival.query() for arrival in self._arrivals or ()):
            content = self._settled()
            self._own_writer().start(self._first, content)
            self._pace.paid(self._step, self._shield.take_seconds(), len(content) * self._own_writer().world)
            self._shield.is_timed = False

    def _settled(self) -> bytes:
        with torch.no_grad():
            made = [event() for event in self._span.events]
        self._span.events.clear()
        self._arrivals, self.steps.updates.keeps_whole = None, False
        self._forget()
        return encoded(made)

    def _forget(self) -> None:
        for part in (self.models, self.steps, self.steps.updates):
            part.forget()
        self._told.clear()

    def _own_writer(self) -> Writer:
        self._writer = self._writer or Writer(self._launch, self.end)
        return self._writer

    def finish(self) -> None:
        """A job may end amid a span."""
        if self._writer and self._writer.pid == os.getpid():
            self._writer.wait()
            if self.steps.counts and self._shield.is_alive:
                for arrival in sent():
                    arrival.synchronize()
                self._writer.write(self._first, self._settled())


def _parameters_below(loss: Tensor) -> list[Tensor]:
    nodes = walk(loss.grad_fn, lambda node: False, _MOST_NODES) if loss.grad_fn else {}
    return [node.variable for node in nodes if isinstance(getattr(node, "variable", None), nn.Parameter)]
