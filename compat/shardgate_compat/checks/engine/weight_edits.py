"""What one rank writes into a weight under ``GatheredParameters`` reaches every rank."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios import dictated, engines
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.verdict import Verdict


def check(bench: Bench) -> Iterator[Result]:
    # Below stage 3 DeepSpeed gathers nothing, and so sends no edit either.
    zero = engines.zero_of(bench.job)
    bench = bench.with_setup(deepspeed={"zero_optimization": zero if zero["stage"] == 3 else {"stage": 3}})
    yield bench.scenario("weight-edits", "ZeRO stage 3", _edit, decide=_decide)


def _edit(job: Job) -> dict[int, tuple[Tensor, Tensor]]:
    """For each rank that edits, the running weights before and after it has doubled them."""
    training = dictated.Training(job, dictated.config_for(job), partial(torch.optim.SGD, lr=1.0))
    parameters, seen = list(training.model.parameters()), {}
    for editor in sorted({0, job.world - 1}):
        before = training.weights()[1]
        with engines.library_of(job).zero.GatheredParameters(parameters, modifier_rank=editor):
            for parameter in parameters if dist.get_rank() == editor else ():
                parameter.data.mul_(2)
        seen[editor] = (before, training.weights()[1])
    return seen


def _decide(ranks: list[dict[int, tuple[Tensor, Tensor]]]) -> Verdict:
    for rank, seen in enumerate(ranks):
        for editor, (before, after) in seen.items():
            if lost := int((after != 2 * before).sum()):
                reason = (
                    f"Rank {editor} changed weights under GatheredParameters(modifier_rank={editor}), and "
                    f"rank {rank} lacks the change in {lost} of {len(after)}."
                )
                return Verdict("fault", reason, "edit-lost")
    return Verdict("pass", error=0.0, tolerance=0.0)
