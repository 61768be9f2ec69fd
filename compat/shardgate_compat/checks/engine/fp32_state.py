"""What should be kept in fp32 beside a 16-bit model is: master weights, moments and, if asked, sums."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios import dictated
from shardgate_compat.protocol import Result

_ADAM = partial(torch.optim.AdamW, lr=2.0**-7, weight_decay=0.0)
_SGD = partial(torch.optim.SGD, lr=2.0**-6)
#: By micro-batch. Beside the first, neither bf16 nor fp16 holds the second.
_CANCELLING = (2048.0, 0.5, 0.5, -2048.0)


def check(bench: Bench) -> Iterator[Result]:
    written = bench.job.setup
    precision = "bf16" if written.precision == "fp32" else written.precision
    bench = bench.with_setup(precision=precision)
    types = written.deepspeed.get("data_types", {}) if precision == written.precision else {}
    config = dictated.config_for(bench.job, data_types=types)
    gradients = dictated.exact_gradients(bench.job, 3)
    what = "AdamW's step {} on exact gradients is less precise than fp32 master weights and moments make it"
    runs: dict[str, tuple[Any, ...]] = {"master weights and moments": (_ADAM, gradients, what)}
    if types.get("grad_accum_dtype") == "fp32":
        terms = dictated.ACCUMULATE * torch.tensor(_CANCELLING, dtype=torch.float64).view(-1, 1)
        what = "Small gradients were lost beside a large one, although grad_accum_dtype is fp32"
        runs["accumulation"] = (_SGD, terms.expand_as(gradients[:1]), what)
    for variant, (optimizer, steps, what) in runs.items():
        decide = partial(dictated.judge_updates, optimizer, steps, what, "precision")
        yield bench.scenario("fp32-state", variant, dictated.train, config, optimizer, steps, decide=decide)
