"""Running a schedule: `train_batch` and `eval_batch`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..comm import Wait
from ..config import Config, ConfigError
from ..engine import Engine
from ..grid import Grid
from ..lockstep import Phase
from ..unit import Unit
from ..utils import RepeatingLoader
from . import wire
from .module import PipelineModule
from .schedules import Action, Instruction, Schedule, gpipe, interleaved, one_f_one_b
from .timers import Timers


@dataclass
class _Batch:
    """What is under way during one batch."""

    data: Iterator[Any] | None
    compute_loss: bool = True
    keep_outputs: bool = False
    inputs: dict[Action, Any] = field(default_factory=dict)  # of actions still to run or to be sent
    graphs: dict[tuple[int, int], tuple[Any, Any]] = field(default_factory=dict)  # awaiting their backward
    labels: dict[int, Any] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)


class PipelineEngine(Engine):
    """The first and last stages each read (inputs, labels) from their own iterator, in the same order."""

    module: PipelineModule
    takes_whole_batches = True

    def __init__(self, module: PipelineModule, config: Config, grid: Grid, optimizer: Optimizer | None):
        if config.zero.stage > 1:
            raise ConfigError("A pipeline takes zero_optimization.stage 0 or 1, as in DeepSpeed.")
        super().__init__(module, config, grid, optimizer)
        self.timers = Timers("train_batch", "eval_batch", "forward", "backward", "send", "receive", "step")
        self.schedule = self._schedule(self.gradient_accumulation_steps())
        self._program = self._program_of(self.schedule)
        self._wire = wire.Wire(grid.pipe, grid.device)
        self._data: Iterator[Any] | None = None

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """Collective: one update from a whole batch. Every rank gets the mean loss."""
        if not torch.is_grad_enabled():
            raise RuntimeError("train_batch needs gradients. Use eval_batch under torch.no_grad().")
        if data_iter is not None:
            self._data = data_iter
        self.module.train()
        self.lockstep.phase = Phase.IN_BACKWARD
        with self.timers("train_batch").running():
            batch = self._run(self._program, _Batch(self._data))
            loss = self._mean_loss(batch)
            with self.timers("step").running():
                self.lockstep.unreduced = True
                self._update({})
            self.micro_steps += self.schedule.micro_batches
            return loss()

    @torch.no_grad()
    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        *,
        num_micro_batches: int | None = None,
    ) -> Any:
        """Collective: the mean loss on every rank, or without `compute_loss` the last stage's outputs."""
        self.module.eval()
        schedule = self._schedule(num_micro_batches or self.schedule.micro_batches).forward_only()
        with self.timers("eval_batch").running():
            batch = _Batch(data_iter, compute_loss, keep_outputs=return_logits or not compute_loss)
            self._run(self._program_of(schedule), batch)
            result = self._mean_loss(batch)() if compute_loss else batch.outputs or None
        return (result, batch.outputs[-1] if batch.outputs else None) if return_logits else result

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        self._data = RepeatingLoader(loader)

    def is_first_stage(self) -> bool:
        return self.grid.pipe.rank == 0

    def is_last_stage(self) -> bool:
        return self.grid.pipe.rank == self.grid.pipe.size - 1

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("A pipeline has no separate forward, backward and step. Call train_batch.")

    backward = step = forward

    def _schedule(self, micro_batches: int) -> Schedule:
        stages, chunks = self.module.num_stages, self.module.chunks
        if self.settings.pipeline_schedule == "gpipe":
            return gpipe(stages, micro_batches, chunks)
        return (
            interleaved(stages, micro_batches, chunks) if chunks > 1 else one_f_one_b(stages, micro_batches)
        )

    def _program_of(self, schedule: Schedule) -> list[Instruction]:
        # On NCCL, a send holds up the transfers behind it.
        return schedule.programs(blocking=self.device.type != "cpu")[self.grid.pipe.rank]

    def _run(self, program: list[Instruction], batch: _Batch) -> _Batch:
        sending: list[Wait] = []
        due = Counter(peer for verb, _, peer in program if verb == "receive")
        for verb, action, peer in program:
            if peer is None:
                name, run = ("forward", self._forward) if action.kind == "F" else ("backward", self._backward)
                with self.timers(name).running():
                    run(action, batch)
                continue
            with self.timers(verb).running():
                if verb == "receive":
                    batch.inputs[action] = self._wire.receive(peer)
                    due[peer] -= 1
                    if due[peer]:
                        self._wire.expect(peer)
                else:
                    for wait in sending:
                        wait()
                    sending = self._wire.send(peer, batch.inputs.pop(action))
        for wait in sending:
            wait()
        return batch

    def _forward(self, action: Action, batch: _Batch) -> None:
        _, micro_batch, part = action
        last = part == self.schedule.parts - 1
        received = batch.inputs.pop(action, ())
        # Autograd forbids changing a leaf in place, as ReLU(inplace=True) at the start of a part would.
        value = _each_tensor(lambda t: t.clone() if t.requires_grad else t, received)
        if part == 0:
            value = self._load(micro_batch, batch)
        elif last and not self.is_first_stage():
            self._load(micro_batch, batch)
        output = self.module(value, part)
        if last:
            if batch.keep_outputs:
                batch.outputs.append(output)
            labels = batch.labels.pop(micro_batch)
            if batch.compute_loss:
                output = self.module.loss_fn(output, labels) if self.module.loss_fn else output
                batch.losses.append(output.detach())
        else:
            cut = tuple(each.detach().requires_grad_(each.requires_grad) for each in wire.as_tuple(output))
            batch.inputs[Action("F", micro_batch, part + 1)] = cut[0] if isinstance(output, Tensor) else cut
        if torch.is_grad_enabled():
            batch.graphs[micro_batch, part] = (received, output)

    def _backward(self, action: Action, batch: _Batch) -> None:
        _, micro_batch, part = action
        received, output = batch.graphs.pop((micro_batch, part))
        with self.lockstep.backward(reduce=False):
            if part == self.schedule.parts - 1:
                self._backpropagate(output, self.schedule.micro_batches)
            else:
                tracked = [each for each in wire.as_tuple(output) if each.requires_grad]
                torch.autograd.backward(tracked, batch.inputs.pop(action))
        if part:
            leaves = [each for each in wire.as_tuple(received) if each.requires_grad]
            grads = tuple(torch.zeros_like(each) if each.grad is None else each.grad for each in leaves)
            batch.inputs[Action("B", micro_batch, part - 1)] = grads

    def _load(self, micro_batch: int, batch: _Batch) -> Any:
        item = None if batch.data is None else next(batch.data, None)
        if item is None:
            raise ValueError(
                f"Stage {self.grid.pipe.rank} has no data for micro-batch {micro_batch}. The first and last "
                "stages need an iterator of (inputs, labels), one for each micro-batch."
            )
        inputs, labels = (tuple(each) if isinstance(each, list) else each for each in item[:2])
        inputs, labels = (_each_tensor(lambda t: t.to(self.device), part) for part in (inputs, labels))
        if self.is_last_stage():
            batch.labels[micro_batch] = labels
        return self._cast(inputs)

    def _mean_loss(self, batch: _Batch) -> Wait:
        losses = torch.zeros(self.world_size, dtype=torch.float32, device=self.device)
        if batch.losses:
            losses[self.global_rank] = torch.stack(batch.losses).float().mean()
        gathered = self.grid.world.all_gather(losses)
        return lambda: gathered().view(self.grid.pipe.size, -1)[-1].mean()

    def _reduced_gradients(self) -> dict[Unit, Tensor]:
        grads = super()._reduced_gradients()
        for key, stages in self.module.ties.items():  # one order on every stage
            for unit, grad in grads.items():
                if unit.kind.tie == key:
                    grad.copy_(stages.all_reduce(grad.to(self.device))())
        return grads


def _each_tensor(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Walking a tree takes longer than a small layer does."""
    return change(value) if isinstance(value, Tensor) else tree_map_only(Tensor, change, value)
