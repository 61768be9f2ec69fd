"""Watches a subject from inside a rank: what it is fed, what steps, and how the weights move."""

from __future__ import annotations

import importlib
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardgate_compat.libraries import install_shims
from shardgate_compat.models.dropout import dropout_off
from shardgate_compat.models.routing import recording_choices
from shardgate_compat.models.specimen import enter_step
from shardgate_compat.models.tasks import Batch, place, select
from shardgate_compat.observe.weights import WeightAccess, local
from shardgate_compat.oracle.recipe import ParameterGroup
from shardgate_compat.protocol import Adjustment
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.subjects.trial import Observation, ObservedStep, Trial


class Recorder:
    """A subject calls `attach` once, `feed` for every micro-batch and `end_step` after every step."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        cuda = trial.job.device == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        self.samples = trial.samples()
        self.model = trial.specimen.build()
        if trial.own_weights:
            for parameter in self.model.parameters():
                parameter.data += dist.get_rank()
        self.shims: set[str] = set()
        self.adjustments: list[Adjustment] = []
        self.notes: list[str] = []
        self.losses: list[float] = []
        self.choices: list[Tensor] = []
        #: Where in `choices` each micro-batch starts.
        self._starts: list[int] = []
        self._steps: list[ObservedStep] = []
        self._rows: list[tuple[int, ...]] = []
        self._lrs: tuple[float, ...] = ()
        self._decays: tuple[float, ...] = ()
        self._stepped: set[str] = set()
        self._optimized: dict[int, tuple[Tensor, Tensor]] = {}
        self._products: set[tuple[torch.dtype, str]] = set()
        for module in self.model.modules():
            # Conv1D is GPT-2's name for a linear layer.
            if isinstance(module, (nn.Linear, nn.modules.conv._ConvNd)) or type(module).__name__ == "Conv1D":
                module.register_forward_hook(self._see_product)
        register_optimizer_step_pre_hook(self._see_step)

    def attach(
        self, weights: WeightAccess, optimizer: Any, groups: list[ParameterGroup], ran_as: str, world: int
    ) -> None:
        self._weights, self._optimizer, self._groups = weights, optimizer, groups
        self._ran_as, self._world = ran_as, world
        self._before = weights.read()
        self._primed = bool(self._stepped)
        self._stepped.clear()

    @property
    def done(self) -> int:
        """The number of steps so far, those before a checkpoint included."""
        return self.trial.first_step + len(self._steps)

    def windows(self) -> list[list[tuple[int, ...]]]:
        """For scripts with no data loader: this rank's micro-batches of each step."""
        return [step[dist.get_rank()] for step in self.trial.windows()[self.done :]]

    def feed(self, rows: tuple[int, ...]) -> Batch:
        """Note that these samples are trained on now, and return them as the model takes them."""
        enter_step(self.model, self.done)
        self._rows.append(rows)
        self._starts.append(len(self.choices))
        self._lrs = tuple(float(group["lr"]) for group in self._optimizer.param_groups)
        self._decays = tuple(float(group.get("weight_decay", 0)) for group in self._optimizer.param_groups)
        dtype = self.trial.dtype if self.trial.backend == "deepspeed" else torch.float32
        return place(select(self.samples, rows), self.device, dtype)

    def end_step(self, norm: float | Tensor | None = None) -> None:
        after = self._weights.read()
        stepped = frozenset(self._stepped)
        rows, losses, norm = tuple(self._rows), tuple(self.losses), None if norm is None else float(norm)
        choices = tuple(tuple(self.choices[a:b]) for a, b in pairwise([*self._starts, len(self.choices)]))
        self._steps.append(
            ObservedStep(rows, losses, self._lrs, self._decays, stepped, self._before, after, norm, choices)
        )
        for held in (self._rows, self.losses, self._stepped, self.choices, self._starts):
            held.clear()
        if self.trial.recipe.probe and len(self._steps) < self.trial.steps:
            with torch.no_grad():
                for tensor, original in self._optimized.values():
                    tensor.copy_(original)
                self._weights.restore(self._before)
            after = self._weights.read()
        self._before = after

    def observation(self) -> Observation:
        return Observation(
            steps=tuple(self._steps),
            groups=tuple(self._groups),
            primed=self._primed,
            ran_as=self._ran_as,
            world=self._world,
            dtypes=frozenset(dtype for dtype, _ in self._products),
            devices=frozenset(device for _, device in self._products),
            optimized=sum(local(tensor).numel() for tensor, _ in self._optimized.values()),
            held=self._weights.held(),
            shims=tuple(sorted(self.shims)),
            adjustments=tuple(self.adjustments),
            notes=tuple(self.notes),
        )

    def _see_product(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self._products.add((output.dtype, output.device.type))

    def _see_step(self, optimizer: torch.optim.Optimizer, arguments: Any, keywords: Any) -> None:
        # ZeRO lends its master shards to the optimizer only for the step, so this is where to meet them.
        self._stepped.add(type(optimizer).__name__)
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                if id(tensor) not in self._optimized:
                    self._optimized[id(tensor)] = (tensor, tensor.detach().clone())


def require_shared(folder: str, device: str) -> None:
    """Asked of all ranks together: if one alone declined to run, the others would hang."""
    seen = torch.tensor(int(Path(folder).is_dir()), device=device)
    dist.all_reduce(seen, dist.ReduceOp.MIN)
    if not seen:
        raise Unchecked("The ranks share no folder for a checkpoint. Set TMPDIR to one that they do share.")


def run_trial(trial: Trial) -> Observation:
    """The body of a rank."""
    if trial.checkpoint:
        require_shared(trial.checkpoint.folder, trial.job.device)
    recorder = Recorder(trial)
    if trial.job.device == "cpu":
        install_shims(recorder.shims)
    with dropout_off(), recording_choices(recorder.choices):
        importlib.import_module(trial.subject.module).train(trial, recorder)
    return recorder.observation()
