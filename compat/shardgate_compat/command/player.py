"""Plays the learning-rate schedule to the job's end without training, in a fork of rank 0 at its first step.

A loop of the user's own is played as its `Skeleton`. A framework's file sets `Player.play` to its own way.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import linecache
import multiprocessing.synchronize
import os
import re
import signal
import sys
import traceback
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from shardgate_compat.command.process import Process
from shardgate_compat.command.sizes.entries import Caps
from shardgate_compat.command.skeleton import Skeleton
from shardgate_compat.observe.events import Backward, Step
from shardgate_compat.observe.loaders import Iteration
from shardgate_compat.observe.places import is_users
from shardgate_compat.observe.watcher import Watcher, rank_and_world
from shardgate_compat.patches import around

#: Enough for a million steps of a rate that is set by hand. The second is for a fork that waits for ever.
_CPU_SECONDS, _WALL_SECONDS = 4, 20
_CYCLIC = re.compile(r"cyclic|restart|triang|num_cycles=(?!0\.5)", re.IGNORECASE)
#: Audit events by which the fork could change what the job finds afterwards.
_EFFECTS = ("open", "os.", "shutil.", "socket.", "subprocess.", "time.sleep")


@dataclass(frozen=True, kw_only=True)
class Schedule:
    #: The `id` of its optimizer. 0 if it was built anew, with the real job's numbers.
    optimizer: int
    #: The highest rate of any group, at each step.
    rates: Sequence[float]
    epochs: int = 1
    is_cyclic: bool = False
    #: If it advances once an epoch: how it would go on, were it to advance as often as the job steps.
    onward: Sequence[float] = ()
    #: We cut the ranks and the data, and the script may have taken its schedule's length from them or not.
    #: So the real job may end after this share of `rates`, or may go on beyond them.
    least_share: float = 1.0
    may_go_on: bool = False


@dataclass(frozen=True)
class NotPlayed:
    stack: str


class Player:
    def __init__(self, process: Process, watcher: Watcher, caps: Caps) -> None:
        self._process, self._watcher, self._caps = process, watcher, caps
        self._has_fixed_length = False
        self.play: Callable[[], None] = self._play_loop
        #: By how much we cut the rows before the script saw them, and again on their way into Trainer.
        self.data_factor = self.trainer_factor = 1.0
        #: Builds an engine's scheduler as its config has it, from the one that runs and what to override.
        self.uncapped: Callable[..., Any] | None = None
        self.least_share, self.may_go_on, self.epochs = 1.0, False, 0
        self._schedulers: list[Any] = []
        self._rates: dict[Any, array[float]] = {}
        self._set_up: set[tuple[str, int]] = set()
        self._words, self._is_anew = "", False
        self._batch: Any = None
        if process.spec.purpose in ("train", "resume"):
            watcher.listeners.append(self._hear)
            around(torch.optim.Optimizer, "__init__")(self._note_set_up)
            around(lr_scheduler.LRScheduler, "__init__")(self._note_scheduler)
            process.patch("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__")(self._note_batch)

    @property
    def rank_factor(self) -> float:
        """How many of the real job's ranks each of ours stands for."""
        return (self._process.spec.program.ranks or 1) / rank_and_world()[1]

    def follow_anew(self, schedulers: Iterable[Any]) -> None:
        """These take the place of the job's own, whose numbers we had changed."""
        self._schedulers, self._is_anew = list(schedulers), True
        self._rates = {_innermost(scheduler.optimizer): array("d") for scheduler in self._schedulers}

    def step(self) -> None:
        for optimizer, rates in self._rates.items():
            rates.append(_rate(optimizer))

    def _note_set_up(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._set_up |= {(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)}
        original(*args, **kwargs)

    def _note_scheduler(self, original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        self._schedulers.append(scheduler)

    def _note_batch(self, original: Any, iterator: Any) -> Any:
        self._batch = original(iterator)
        return self._batch

    def _hear(self, event: Backward | Step) -> None:
        if not isinstance(event, Step) or sum(self._watcher.steps.counts.values()) > 1 or rank_and_world()[0]:
            return
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            optimizers = [*self._watcher.steps.counts, *(found.optimizer for found in self._schedulers)]
            self._rates = {_innermost(optimizer): array("d") for optimizer in optimizers}
            with _isolated():
                with contextlib.suppress(SystemExit):
                    self.play()
                schedules = [self._schedule(optimizer) for optimizer in self._rates]
            for schedule in schedules:
                self._process.journal.write(schedule)
        except BaseException:
            self._process.journal.write(NotPlayed(traceback.format_exc()))
        finally:
            os._exit(0)

    def _schedule(self, optimizer: Any) -> Schedule:
        rates, onward = self._rates[optimizer], []
        own = [found for found in self._schedulers if _innermost(found.optimizer) is optimizer]
        if own and is_by_epoch(rates, self.epochs):
            with contextlib.suppress(ValueError):  # OneCycleLR refuses to go beyond its end.
                for _ in rates[self.epochs :]:
                    own[-1].step()
                    onward.append(_rate(optimizer))
        described = [(type(found).__name__, getattr(found, "lr_lambdas", "")) for found in own]
        batch_factor = 1 if self._has_fixed_length else self._caps.batch_factor
        return Schedule(
            optimizer=0 if self._is_anew else id(optimizer),
            rates=rates,
            epochs=self.epochs,
            is_cyclic=bool(_CYCLIC.search(f"{described} {self._words}")),
            onward=onward,
            least_share=1.0 if is_by_epoch(rates, self.epochs) else self.least_share / batch_factor,
            may_go_on=self.may_go_on or batch_factor > 1,
        )

    def _play_loop(self) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(None) if is_users(frame.f_code.co_filename)]
        skeleton = Skeleton(frames[::-1], self._set_up)
        engine: Any = self._watcher.models.found[0].top
        scheduler = getattr(engine, "lr_scheduler", None) if hasattr(engine, "skipped_steps") else None
        if not skeleton.sets_rate and scheduler is None:
            self._rates = {}
            return
        if scheduler is not None and self.uncapped:
            self.follow_anew([scheduler := self.uncapped(scheduler)])
        accelerate: Any = sys.modules.get("accelerate.state")
        state = accelerate.GradientState() if accelerate and accelerate.is_initialized() else None
        period = engine.gradient_accumulation_steps() if scheduler is not None and state is None else 1
        calls = itertools.count(1)

        def step() -> None:
            if next(calls) % period == 0 and (state is None or state.sync_gradients):
                self.step()
                if scheduler is not None:
                    scheduler.step()

        def epoch() -> None:
            self.epochs += 1

        adapter = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderAdapter", DataLoader)
        for kind in (*_with_subclasses(DataLoader), *_with_subclasses(adapter)):
            kind.__iter__ = lambda loader: _repeat(self._batch, loader)
        rest = functools.cache(lambda iterator: _rest_of_epoch(self._batch, iterator._shardgate))
        _BaseDataLoaderIter.__next__ = lambda iterator: next(rest(iterator))  # type: ignore[method-assign,assignment]
        self._words = " ".join(skeleton.names)
        skeleton.run(step, epoch)
        steps = len(next(iter(self._rates.values())))
        text = " ".join([*sys.argv, *linecache.getlines(frames[-1].f_code.co_filename)]).replace("_", "")
        has_fixed_length = re.search(rf"(steps|iters|range)\D{{0,30}}({steps}|{steps - 1})\b(?!\.)", text)
        self._has_fixed_length = bool(has_fixed_length)
        # accelerate advances a scheduler once for each rank, which makes up for shorter epochs.
        makes_up = state is not None and bool(self._schedulers) and scheduler is None
        self.may_go_on = (self.data_factor > 1 and not has_fixed_length) or (
            makes_up and self.rank_factor > 1
        )
        if not has_fixed_length and not makes_up:
            self.least_share = min(1 / self.rank_factor, 1.0)


def is_by_epoch(rates: Sequence[float], epochs: int) -> bool:
    """Whether the rate changes, and no more often than an epoch begins."""
    changes = sum(earlier != later for earlier, later in itertools.pairwise(rates))
    return 0 < changes <= epochs <= len(rates) / 2


def _rate(optimizer: Any) -> float:
    return float(max([group["lr"] for group in optimizer.param_groups]))


def _innermost(optimizer: Any) -> Any:
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _with_subclasses(kind: Any) -> list[Any]:
    return [kind, *(found for child in kind.__subclasses__() for found in _with_subclasses(child))]


def _repeat(batch: Any, loader: Any) -> Iterator[Any]:
    """One batch for all of an epoch's. accelerate's loader also tells when its last one has come."""
    try:
        batches = itertools.repeat(batch, len(loader) - 1)
    except TypeError:
        batches = itertools.repeat(batch)
    getattr(loader, "begin", lambda: None)()
    yield from batches
    loader.end_of_dataloader = True
    yield batch
    getattr(loader, "end", lambda: None)()


def _rest_of_epoch(batch: Any, iteration: Iteration) -> Iterator[Any]:
    """For an iterator that was made before the loop."""
    return itertools.islice(_repeat(batch, iteration.loader), iteration.fetched, None)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Inside, nothing runs a model, reads a metric, talks to a rank, touches a file or takes long."""
    effects: tuple[str, ...] = _EFFECTS

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("This is not done while a schedule is played.")

    def give_up(*_: Any) -> NoReturn:
        raise KeyboardInterrupt  # Unlike a kill, it lets go of locks that the job shares.

    for kind in _with_subclasses(lr_scheduler.LRScheduler):
        for name in {"__init__", "step"} & vars(kind).keys():
            if "shardgate_compat" in getattr(kind, name).__code__.co_filename:
                setattr(kind, name, inspect.unwrap(getattr(kind, name)))
    for owner, names in (
        (torch.nn.Module, ["_call_impl"]),
        (lr_scheduler.ReduceLROnPlateau, ["step"]),
        (torch.distributed.ProcessGroup, ["allgather", "allreduce", "barrier", "broadcast"]),
        # An event lies in shared memory. By one, a loader's iterator that is dropped stops the job's workers.
        (multiprocessing.synchronize.Event, ["set"]),
    ):
        for name in names:
            setattr(owner, name, refuse)
    for frame, _ in traceback.walk_stack(None):
        linecache.getlines(frame.f_code.co_filename)
    os.closerange(0, os.sysconf("SC_OPEN_MAX"))
    for _ in range(3):
        os.open(os.devnull, os.O_RDWR)
    signal.signal(signal.SIGPROF, give_up)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    signal.alarm(_WALL_SECONDS)
    sys.addaudithook(lambda event, _: event.startswith(effects) and refuse())
    try:
        yield
    finally:
        effects = ()
