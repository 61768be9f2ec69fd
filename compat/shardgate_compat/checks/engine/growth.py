"""Nothing that an engine holds grows with the step count, and every rank can read a pipeline's timers."""

from __future__ import annotations

import dataclasses
import gc
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.configs import trials
from shardgate_compat.checks.engine.scenarios import engines
from shardgate_compat.checks.engine.scenarios.census import Census, take_census
from shardgate_compat.checks.engine.scenarios.pipeline_trial import (
    PipelineTrial,
    pipeline_trial,
    start_pipeline,
)
from shardgate_compat.checks.expected.steps import rehearse
from shardgate_compat.models.specimen import loss_of
from shardgate_compat.models.tasks import place, select
from shardgate_compat.protocol import Adjustment, Job, Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.protocol.wording import listed
from shardgate_compat.templates.deepspeed_config import deepspeed_config
from shardgate_compat.templates.trial import Trial

#: Engines empty their records when they print. Each census falls on such a step, and the first after warm-up.
_PERIOD = 4
_CENSUSES = (8, 12, 16)
_LR = 1e-3
_PRINTS = Adjustment("steps_per_print", "changed", f"{_PERIOD}, since records are rightly kept until then")


@dataclass(frozen=True)
class _Seen:
    #: What grew from each census to the next, with its size at each.
    grown: dict[tuple[str, str], tuple[int, ...]]
    updates: int
    #: What the timer of a whole batch read, in milliseconds. Only a pipeline has one.
    timer: float | None = None


def check(bench: Bench) -> Iterator[Result]:
    bench = bench.with_setup(accumulate=min(2, bench.job.setup.accumulate))
    trial = trials.plain(bench)
    rehearse(bench.truth, trial)
    run = partial(bench.scenario_all, "growth", decide=_decide, adjustments=(_PRINTS,))
    yield from run(f"ZeRO stage {trial.stage}", _zero, trial)
    yield from run("pipeline", _pipeline, pipeline_trial(bench.job))


def _config(trial: Trial) -> dict[str, Any]:
    return deepspeed_config(trial, []) | {"steps_per_print": _PERIOD, "gradient_clipping": 1.0}


def _batch(trial: Trial) -> dict[str, torch.Tensor]:
    return place(select(trial.samples(), trial.windows()[0][0][0]), engines.device_of(trial.job), trial.dtype)


def _zero(job: Job, trial: Trial) -> _Seen:
    gc.freeze()
    model, batch = trial.specimen.build().to(engines.device_of(job)), _batch(trial)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=_LR, eps=1e-4)
    engine = engines.start_engine(job, model, _config(trial), optimizer)

    def step() -> None:
        for _ in range(job.setup.accumulate):
            engine.backward(loss_of(engine(**batch)))
            engine.step()

    return _watch(job, engine, step)


def _pipeline(job: Job, trial: PipelineTrial) -> _Seen:
    gc.freeze()
    engine, batch = start_pipeline(trial, trial.specimen.build(), _config(trial), _LR), _batch(trial)
    data = itertools.repeat((batch["inputs"], batch["labels"]))
    seen = _watch(job, engine, lambda: engine.train_batch(data))
    # One more, because printing has just reset the timer.
    engine.train_batch(data)
    return dataclasses.replace(seen, timer=float(engine.timers("train_batch").elapsed(reset=False)))


def _watch(job: Job, engine: Any, step: Callable[[], object]) -> _Seen:
    censuses: list[Census] = []
    for number in range(1, _CENSUSES[-1] + 1):
        step()
        if number in _CENSUSES:
            censuses.append(take_census(engine, engines.library_of(job).__name__))
    sizes = {key: tuple(census.get(key, 0) for census in censuses) for key in censuses[0]}
    grown = {
        key: counts for key, counts in sizes.items() if all(a < b for a, b in itertools.pairwise(counts))
    }
    return _Seen(grown, engine.global_steps - engine.skipped_steps)


def _decide(ranks: list[_Seen]) -> Iterator[Verdict]:
    for rank, seen in enumerate(ranks):
        if seen.timer is not None and not 0 < seen.timer < math.inf:
            yield Verdict(
                "fault", f"After a batch, rank {rank}'s train_batch timer reads {seen.timer}.", "timer"
            )
    for seen in ranks:
        for (what, unit), sizes in seen.grown.items():
            numbers = [rank for rank, other in enumerate(ranks) if (what, unit) in other.grown]
            where = f"{'ranks' if numbers[1:] else 'rank'} {listed(numbers)}"
            reason = (
                f"{what} grows with the step count on {where}: "
                f"{sizes[0]:,} {unit} after {_CENSUSES[0]} steps, "
                f"and {sizes[-1]:,} after {_CENSUSES[-1]}."
            )
            rate = (sizes[-1] - sizes[0]) / (_CENSUSES[-1] - _CENSUSES[0])
            effect = f"It costs memory, {100_000 * rate:,.0f} {unit} in 100,000 steps, and changes no result."
            fix = "Restart from a checkpoint before memory runs out, or move to a release without it."
            yield Verdict("pass", reason, "growth", effect=effect, impact="cost", fix=fix)
    if (updates := min(seen.updates for seen in ranks)) < _CENSUSES[-1] - _CENSUSES[0]:
        raise Unchecked(
            f"Only {updates} of {_CENSUSES[-1]} steps updated the weights. The others overflowed."
        )
    yield Verdict("pass")
