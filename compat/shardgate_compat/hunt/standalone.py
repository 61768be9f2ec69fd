"""What a standalone script runs around a subject's own loop. `script` copies it in, and nothing here runs it.

`trial` is a namespace with those fields of the real one that the script reads. The script reads the gradient
from one step of SGD at a large rate. Earlier steps have a rate of 0, so no weights need restoring.
"""

from __future__ import annotations

import contextlib
import copy
import faulthandler
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardgate_compat.checks.engine.scenarios.pipeline_trial import squared_error
from shardgate_compat.models.specimen import enter_step, loss_of
from shardgate_compat.models.tasks import Batch, place, select


def main(trial: Any, build: Callable[[], nn.Module], train: Callable[[Any, Any], None]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        method = "fork" if sys.platform == "linux" and trial.job.device == "cpu" else "spawn"
        launcher: Any = torch.multiprocessing
        launcher.start_processes(run, (folder, trial, build, train), nprocs=trial.ranks, start_method=method)


def run(rank: int, folder: str, trial: Any, build: Callable[[], nn.Module], train: Any) -> None:
    faulthandler.dump_traceback_later(trial.deadline, exit=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(trial.ranks), LOCAL_WORLD_SIZE=str(trial.ranks))
    if trial.job.device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(trial.process_group, f"file://{folder}/store", rank=rank, world_size=trial.ranks)
    recorder = ScriptRecorder(trial, build())
    train(trial, recorder)
    own = recorder.weights()
    ranks: list[Any] = [None] * trial.ranks
    dist.all_gather_object(ranks, (recorder.rows, own))
    # A pipeline's stage holds only some of the weights.
    after = {name: weight for _, weights in ranks for name, weight in weights.items()} | own
    model = build().double()
    true = true_gradient(trial, model, {rows for fed, _ in ranks for rows in fed})
    seen = {name: (p.detach() - after[plain_name(name)]) / trial.lr for name, p in model.named_parameters()}
    left, right = (torch.cat([each[name].flatten() for name in true]) for each in (seen, true))
    error, scale = float((left - right).norm() / right.norm()), float(left @ right / (right @ right))
    verdict = "right" if error <= trial.tolerance else "WRONG"
    lines = [f"  {name}: norm {seen[name].norm():.4g}, true {true[name].norm():.4g}" for name in true]
    lines.append(f"rank {rank}: {verdict}: error {error:.4g}, scale {scale:.4g}")
    print("\n".join(lines) + "\n", end="", flush=True)
    dist.barrier()
    os._exit(verdict == "WRONG")


def true_gradient(trial: Any, model: nn.Module, micro_batches: set[tuple[int, ...]]) -> dict[str, Tensor]:
    """The last step's mean gradient, in one process, in float64."""
    enter_step(model, trial.steps - 1)
    for rows in micro_batches:
        batch = place(select(trial.data, rows), "cpu", torch.float64)
        torch.autograd.backward(loss_of(model(**batch)) / len(micro_batches))
    if trial.recipe.clip:
        nn.utils.clip_grad_norm_(model.parameters(), trial.recipe.clip)
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}


def plain_name(name: str) -> str:
    """A parameter's name without what wrappers add to it."""
    name = re.sub(r"\b(_\w+_wrapped_)?module\.", "", name.replace("tied_modules.ends", "0"))
    return name.removeprefix("model.")


class ScriptRecorder:
    """Feeds the loop, and lets only its last step move the weights: by the rate times the gradient."""

    def __init__(self, trial: Any, model: nn.Module) -> None:
        self.trial, self.model, self.samples = trial, model, trial.data
        self.device, self.done = torch.device(trial.job.device), 0
        self.rows: list[tuple[int, ...]] = []
        self.losses: list[float] = []
        self.adjustments = self.notes = None

    def attach(self, weights: Wrapped, optimizer: Any, *_: Any) -> None:
        self.wrapped, self.optimizer = weights.model, optimizer
        self.begin_step()

    def begin_step(self) -> None:
        self.rows = []
        enter_step(self.model, self.done)
        for group in self.optimizer.param_groups:
            group["lr"] = self.trial.lr if self.done == self.trial.steps - 1 else 0.0

    def windows(self) -> list[Any]:
        return [step[dist.get_rank()] for step in self.trial.windows()]

    def feed(self, rows: tuple[int, ...]) -> Batch:
        self.rows.append(rows)
        dtype = self.trial.dtype if self.trial.backend == "deepspeed" else torch.float32
        return place(select(self.samples, rows), self.device, dtype)

    def end_step(self, *_: Any) -> None:
        self.done += 1
        if self.done < self.trial.steps:
            self.begin_step()

    def weights(self) -> dict[str, Tensor]:
        with contextlib.ExitStack() as whole:
            if self.trial.backend == "deepspeed" and self.trial.stage == 3:
                gather = library_of(self.trial.job).zero.GatheredParameters
                whole.enter_context(gather(list(self.wrapped.parameters())))
            elif hasattr(self.wrapped, "summon_full_params"):
                whole.enter_context(self.wrapped.summon_full_params(self.wrapped))
            named = {plain_name(name): p.detach() for name, p in self.wrapped.named_parameters()}
            return {
                name: (p.full_tensor() if hasattr(p, "full_tensor") else p).to("cpu", torch.float64)
                for name, p in named.items()
            }


class Wrapped:
    """The model as the library under test has wrapped it."""

    def __init__(self, model: Any, *_: Any) -> None:
        self.model = model

    def describe(self) -> str:
        return ""


class Layers(nn.Module):
    """A pipeline's layers in one process."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.model = nn.Sequential(*layers)

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": squared_error(self.model(inputs), labels)}


def attach(recorder: ScriptRecorder, accelerator: Any, wrapped: Any, optimizer: Any, groups: Any) -> None:
    recorder.attach(Wrapped(wrapped), optimizer)


def deepspeed_config(trial: Any, *_: Any, **__: Any) -> Any:
    return copy.deepcopy(trial.config)


def library_of(job: Any) -> Any:
    return importlib.import_module(job.engine)


def start_engine(job: Any, model: nn.Module, config: dict[str, Any], optimizer: Any) -> Any:
    return library_of(job).initialize(model=model, config=config, optimizer=optimizer)[0]


#: What a script has in place of each of these names in a subject's code. None drops a call of it.
STAND_INS: dict[str, Any] = {
    **dict.fromkeys(("DeepSpeedWeights", "EngineWeights", "TorchWeights", "reader_of"), Wrapped),
    **dict.fromkeys(("BadInput", "Unchecked"), RuntimeError),
    **dict.fromkeys(("launch.set_launch_environment", "recorder.adjustments.append", "used")),
    **{each.__name__: each for each in (deepspeed_config, library_of, start_engine)},
    "launch.attach": attach,
}
