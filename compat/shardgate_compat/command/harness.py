"""Sets up, in one process of a command, the recorder and whatever else the purpose of the run needs."""

from __future__ import annotations

import copy
import pickle
from typing import Any, NoReturn

import torch
from torch import nn

from shardgate_compat.command.checkpoints import Checkpoints
from shardgate_compat.command.events import Stopped
from shardgate_compat.command.held_out import HeldOut
from shardgate_compat.command.leaks import find_leaks
from shardgate_compat.command.limiter import LEAST_STEPS, StepLimiter
from shardgate_compat.command.meshes import Meshes
from shardgate_compat.command.noise import steer_dropout
from shardgate_compat.command.player import Player
from shardgate_compat.command.process import Process
from shardgate_compat.command.repeater import REPEATED, Repeater
from shardgate_compat.command.replay import Replayer
from shardgate_compat.command.sizes import roles
from shardgate_compat.command.sizes.budget import Budget
from shardgate_compat.command.sizes.checkpoints import follow_model
from shardgate_compat.command.sizes.entries import Caps
from shardgate_compat.command.spec import Experiment
from shardgate_compat.command.tracer import Tracer
from shardgate_compat.observe.evaluations import Evaluations
from shardgate_compat.observe.events import Backward, Step
from shardgate_compat.observe.layers import LayerWatcher
from shardgate_compat.observe.targets import TargetWatcher
from shardgate_compat.observe.watcher import Watcher, rank_and_world


class Harness:
    """Each library's `fit` is handed this, and reaches the parts through it."""

    def __init__(self, process: Process, caps: Caps) -> None:
        self.process, self.spec, self.caps = process, process.spec, caps
        given = pickle.loads((self.spec.folder / "experiment").read_bytes())
        self.experiment: Experiment = given or Experiment(weights=())
        purpose = self.spec.purpose
        self.budget = Budget(process, LEAST_STEPS)
        if self.spec.fit.caps & roles.MODEL:
            follow_model(process)
        self.meshes = Meshes(process)
        self.watcher = watcher = Watcher(process.journal, process.patch, process.decline, self.spec.scratch)
        watcher.listeners += [self.budget.hear, self._hear]
        watcher.models.sketcher.whole = self.experiment.whole
        if purpose not in ("train", "echo", "unsplit"):
            watcher.steps.stored_steps = 0
        if purpose != "train" or self.experiment.epoch_batches:
            watcher.steps.updates.is_wanted = False
        self._limiter = StepLimiter(process, watcher, self.experiment.epoch_batches)
        caps.leaves_loop = self._limiter.leaves_loop
        self.targets = TargetWatcher(process.journal, shows_text=True)
        if purpose in ("train", "unsplit"):
            self.targets.install()
            watcher.before_forward.append(self.targets.before_forward)
        self.held_out = HeldOut(process, watcher.loaders)
        if purpose == "train":
            Evaluations(watcher, self.held_out.read_loaders)
            LayerWatcher(process.journal, watcher.models)
        self.repeater = Repeater(process, watcher, self.experiment)
        if purpose == "packing":
            watcher.before_forward.append(self._try_leaks)
        steer_dropout(process, self.experiment, watcher)
        self.player = Player(process, watcher, caps)
        self.checkpoints = Checkpoints(process, watcher)
        if purpose == "train" and self.spec.keeps is None:
            Replayer(watcher)
        self.tracer = Tracer(self, self.experiment.lead) if purpose == "trace" else None

    def stop(self) -> NoReturn:
        self.process.stop(Stopped(), rank_and_world()[1])

    def _hear(self, event: Backward | Step) -> None:
        self._limiter.count(event)
        self.caps.steps = self.watcher.steps.most
        if self.tracer and self.caps.steps == 1:
            self.caps.note_settings()
        if self.spec.purpose in REPEATED:
            is_done = self.repeater.is_done_after(event)
        elif self.experiment.steps:
            is_done = self.caps.steps >= self.experiment.steps
        else:
            is_done = self._limiter.ends_run()
        if is_done:
            self.stop()

    def _try_leaks(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.watcher.models.found:
            with torch.no_grad():
                model = self.watcher.models.found[0].inner
                for leak in find_leaks(module, args, copy.copy(kwargs), model, self.experiment.source):
                    self.process.tell(leak)
            self.stop()
