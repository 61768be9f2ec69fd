"""Whoever initialises first, there is one default process group, and it keeps the user's timeout."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios import engines
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.catalog import SUBJECTS
from shardgate_compat.protocol.verdict import Unchecked, Verdict

#: No library's default.
_TIMEOUT = timedelta(seconds=4321)


@dataclass(frozen=True)
class _Seen:
    #: Whether the default group at the end is the one that was made first.
    same: bool
    size: int
    #: In seconds: the default group's timeout, and those of the groups that were made beside it.
    timeout: float
    others: tuple[float, ...]
    #: After one step from zero, on a gradient of this rank's number plus one.
    weight: float


def check(bench: Bench) -> Iterator[Result]:
    job = bench.job
    if job.world < 2:
        raise Unchecked("One process needs no group. Add --world 2.")
    firsts = ["torch", job.subject]
    on_deepspeed = job.setup.backend == "deepspeed"
    if SUBJECTS[job.subject].follows_backend and on_deepspeed:
        firsts.append("deepspeed")
    plain = bench.with_setup(precision="fp32", backend="deepspeed" if on_deepspeed else "ddp")
    for first in firsts:
        decide = partial(_decide, job.world, first)
        yield from plain.scenario_all(
            "process-group", f"{first} first", _train, first, decide=decide, join=False
        )


def _train(job: Job, first: str) -> _Seen:
    backend = "nccl" if job.device == "cuda" else "gloo"
    accelerator = None
    if first == "torch":
        dist.init_process_group(backend, timeout=_TIMEOUT)
    elif first == "accelerate":
        accelerator = _accelerator(job, backend, _TIMEOUT)
    else:
        engines.library_of(job).init_distributed(dist_backend=backend, timeout=_TIMEOUT)
    if not dist.is_initialized():
        raise Unchecked(f"{first} made no process group on this device.")
    group = dist.group.WORLD
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    inputs = torch.tensor([[dist.get_rank() + 1.0]])
    if SUBJECTS[job.subject].follows_backend:
        accelerator = accelerator or _accelerator(job, backend, None)
        wrapped, stepper = accelerator.prepare(model, optimizer)
        if job.setup.backend == "deepspeed" and not hasattr(wrapped, "zero_optimization_stage"):
            raise Unchecked("accelerate did not set up DeepSpeed, which the config asks for.")
        accelerator.backward(wrapped(inputs.to(accelerator.device)).sum())
        stepper.step()
    else:
        engines.library_of(job).init_distributed(dist_backend=backend)
        engine = engines.start_engine(job, model, _config(), optimizer)
        engine.backward(engine(inputs.to(engine.device)).sum())
        engine.step()
    c10d: Any = importlib.import_module("torch.distributed.distributed_c10d")
    others = tuple(_timeout(job, other) for other in c10d._world.pg_map if other is not dist.group.WORLD)
    timeout = _timeout(job, dist.group.WORLD)
    return _Seen(dist.group.WORLD is group, dist.get_world_size(), timeout, others, model.weight.item())


def _config() -> dict[str, Any]:
    return engines.plain_config({"stage": 0}, gradient_accumulation_steps=1)


def _accelerator(job: Job, backend: str, timeout: timedelta | None) -> Any:
    from accelerate import Accelerator, PartialState, utils

    handlers = [utils.InitProcessGroupKwargs(backend=backend, timeout=timeout)] if timeout else []
    if job.setup.backend != "deepspeed":
        return Accelerator(cpu=job.device == "cpu", kwargs_handlers=handlers)
    if job.device == "cpu":
        # As in the accelerate subject: with its CPU flag, Accelerator would turn DeepSpeed into DDP.
        PartialState(cpu=True, **(handlers[0].to_kwargs() if handlers else {}))
    return Accelerator(
        deepspeed_plugin=utils.DeepSpeedPlugin(hf_ds_config=_config()), kwargs_handlers=handlers
    )


def _timeout(job: Job, group: Any) -> float:
    try:
        return float(group._get_backend(torch.device(job.device)).options._timeout.total_seconds())
    except AttributeError:
        raise Unchecked("This torch does not tell a process group's timeout.") from None


def _decide(world: int, first: str, ranks: list[_Seen]) -> Iterator[Verdict]:
    wanted = _TIMEOUT.total_seconds()
    for rank, seen in enumerate(ranks):
        if not seen.same:
            yield Verdict(
                "fault", f"On rank {rank}, the group that {first} made was replaced.", "second-group"
            )
        if seen.timeout != wanted:
            reason = f"{first} was given a timeout of {wanted:g} s, and rank {rank} has {seen.timeout:g} s."
            fix = (
                None if first == "torch" else "Call torch's init_process_group(timeout=...) yourself, first."
            )
            yield Verdict("fault", reason, "timeout", fix=fix)
        if seen.size != world or not abs(seen.weight + (world + 1) / 2) <= 1e-4:
            reason = (
                f"The ranks did not train together: in a group of {seen.size}, rank {rank} stepped by "
                f"{-seen.weight:g} where the mean gradient is {(world + 1) / 2:g}."
            )
            yield Verdict("fault", reason, "apart")
    if lost := [timeout for timeout in ranks[0].others if timeout != wanted]:
        note = (
            f"The default group keeps the timeout of {wanted:g} s. Groups made beside it have {lost[0]:g} s, "
            "which is what a collective on one of them waits."
        )
        yield Verdict("pass", notes=(note,))
    yield Verdict("pass")
