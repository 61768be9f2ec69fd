"""Brings a long job to its end, as gently as it allows, so that it may still reach the lines that save.

First its epochs are cut short, then its loops are left, and at last the process is ended.
"""

from __future__ import annotations

import linecache
import threading
from functools import cached_property

from torch.utils.data import DataLoader

from shardgate_compat.command.events import Shortened
from shardgate_compat.command.held_out import EVALUATES
from shardgate_compat.command.process import Process
from shardgate_compat.command.sizes import roles
from shardgate_compat.command.sizes.source import SAVES
from shardgate_compat.observe.events import Backward, Step
from shardgate_compat.observe.loaders import Iteration
from shardgate_compat.observe.places import users_files
from shardgate_compat.observe.watcher import Watcher
from shardgate_compat.patches import around

#: After how many steps epochs are cut short. Until then a short job can reach its last lines undisturbed.
_PATIENCE = 48
#: The same for a model of more parameters than this.
_LARGE_PATIENCE, _LARGE = 6, 300_000
#: How many more steps a run may take, and after how many of them a scaled job leaves its loops.
_GRACE, _LOOP_GRACE = 12, 8
#: How many steps even a large job may take.
LEAST_STEPS = _LARGE_PATIENCE + _GRACE
_MOST_MICRO_BATCHES = 256
#: An epoch in which no optimizer steps is cut after this many batches.
_IDLE_BATCHES = 64
_EVALUATED_BATCHES = 2


class StepLimiter:
    def __init__(self, process: Process, watcher: Watcher, epoch_batches: int) -> None:
        """With `epoch_batches`, every loader has at most that many batches from the start."""
        self._process, self._watcher, self._epoch_batches = process, watcher, epoch_batches
        self._caps = process.spec.fit.caps
        #: The steps so far, and the backward passes since the last.
        self._steps = self._pending = 0
        #: By epoch, the steps before it.
        self._began: dict[int, int] = {}
        watcher.loaders.cuts = self._cuts
        if epoch_batches:
            around(DataLoader, "__len__")(lambda original, loader: min(original(loader), epoch_batches))

    @property
    def _patience(self) -> int:
        if self._epoch_batches:
            return 0
        is_large = self._watcher.models.size > _LARGE or roles.BATCH in self._caps
        return _LARGE_PATIENCE if is_large else _PATIENCE

    def count(self, event: Backward | Step) -> None:
        self._pending = self._pending + 1 if isinstance(event, Backward) else 0
        self._steps = self._watcher.steps.most

    def ends_run(self) -> bool:
        if self._pending <= _MOST_MICRO_BATCHES and self._steps < self._patience + _GRACE:
            return False
        self._shorten("steps", f"the run was ended after {self._steps}")
        return True

    def leaves_loop(self) -> bool:
        if self._pending or self._steps < self._patience + _LOOP_GRACE:
            return False
        # Another thread's loop fetches batches, and only sees the steps go by.
        if threading.current_thread() is not threading.main_thread():
            return False
        if not self._process.may_change(roles.LOOP):
            return False
        self._shorten("steps", f"the loop was left after {self._steps}")
        return True

    def _cuts(self, iteration: Iteration) -> bool:
        if not iteration.trains:
            return self._cuts_evaluation(iteration)
        if self._epoch_batches:
            return iteration.fetched >= self._epoch_batches
        # One that saves its position would resume in the middle of an epoch that we had ended.
        if any(hasattr(part, "load_state_dict") for part in (iteration.loader, iteration.loader.dataset)):
            return False
        began = self._began.setdefault(iteration.number, self._steps)
        if self._pending or self._steps < self._patience:
            return False
        if self._steps == began and iteration.fetched < _IDLE_BATCHES:
            return False
        # Where its loop can be left, a job that takes a cut for the end of its data can do without.
        if roles.LOOP in self._caps and not self._process.may_change("end of an epoch"):
            return False
        self._shorten("epochs", f"cut short after the first {self._patience} steps")
        return True

    def _cuts_evaluation(self, iteration: Iteration) -> bool:
        """Before the first step it may be working out features, so only a job that is too slow is cut."""
        if roles.EVALUATION in self._caps:
            is_enough = iteration.fetched >= roles.EVALUATED
        else:
            is_enough = self._steps > 0 and iteration.fetched >= _EVALUATED_BATCHES
        return is_enough and self._process.may_change("batches of an evaluation")

    def _shorten(self, what: str, how: str) -> None:
        self._process.changed(what, how, "capped")
        self._process.tell(self._shortened)

    @cached_property
    def _shortened(self) -> Shortened:
        """With none of the user's own code to read, it may save."""
        source = "".join(line for file in users_files() for line in linecache.getlines(file))
        return Shortened(
            may_save=not source or bool(SAVES.search(source)),
            may_evaluate=".eval()" in source and bool(EVALUATES.search(source)),
        )
