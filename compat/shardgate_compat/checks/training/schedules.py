"""Every common warm-up schedule gives each group its own rate, whichever the config names."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.training import learning_rate, trials
from shardgate_compat.protocol import Result

_DEEPSPEED: dict[str, dict[str, Any]] = {
    "WarmupLR up to each group's rate": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.002}},
    "WarmupDecayLR": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.02, "warmup_type": "linear"}},
    "WarmupCosineLR": {"type": "WarmupCosineLR", "params": {"warmup_min_ratio": 0.1, "cos_min_ratio": 0.2}},
}
_TRAINER = ("linear", "cosine", "constant_with_warmup")


def check(bench: Bench) -> Iterator[Result]:
    setup = dataclasses.replace(bench.job.setup, accumulate=min(2, bench.job.setup.accumulate))
    bare = {key: value for key, value in setup.deepspeed.items() if key not in ("optimizer", "scheduler")}
    if bench.subject.is_trainer:
        setups = {
            name: dataclasses.replace(
                setup, deepspeed=bare, trainer=setup.trainer | {"lr_scheduler_type": name}
            )
            for name in _TRAINER
        }
    else:
        setups = {
            name: dataclasses.replace(setup, deepspeed=bare | {"scheduler": scheduler})
            for name, scheduler in _DEEPSPEED.items()
        }
    for variant, changed in setups.items():
        other = bench.beside(setup=changed)
        trial = dataclasses.replace(trials.own_training(other), variant=variant)
        yield other.judge("schedules", trial, learning_rate.decide)
