"""A layer that runs on some ranks only, as an expert may, gets the mean over all ranks of its gradient."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios import dictated, engines
from shardgate_compat.protocol import Job, Result
from shardgate_compat.protocol.verdict import Unchecked

_SGD = partial(torch.optim.SGD, lr=2.0**-6)
#: By step: the rank that skips a layer, and the layer.
_IDLE = ((1, 2), (0, 1))


def check(bench: Bench) -> Iterator[Result]:
    job = bench.job
    if job.world < 2:
        raise Unchecked("One rank cannot differ from another. Add --world 2.")
    gradients = dictated.exact_gradients(job, len(_IDLE))
    for step, (rank, layer) in enumerate(_IDLE):
        gradients[step, rank].split(dictated.SIZES, dim=-1)[layer].zero_()
    what = "At step {} a layer ran on some ranks only"
    decide = partial(dictated.judge_updates, _SGD, gradients, what, "uneven-ranks")
    result = bench.scenario("uneven-ranks", "", _train, gradients, decide=decide)
    yield engines.with_fix(
        result, "Run every layer on every rank: where it is idle, multiply its output by 0."
    )


def _train(job: Job, gradients: Tensor) -> list[dictated.Update]:
    training = dictated.Training(job, dictated.config_for(job), _SGD)
    return [
        training.step(each, [layer] if rank == dist.get_rank() else [])
        for each, (rank, layer) in zip(gradients, _IDLE, strict=True)
    ]
