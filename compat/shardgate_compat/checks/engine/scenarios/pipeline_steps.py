"""Reads a pipeline's gradients from how plain SGD moves the weights. Its stages count as one model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shardgate_compat.checks.bench import Bench
from shardgate_compat.checks.engine.scenarios.pipeline_trial import TIE, PipelineTrial, stage_of, train
from shardgate_compat.checks.expected.case import ComparedStep
from shardgate_compat.checks.expected.engagement import require_precision
from shardgate_compat.checks.expected.steps import (
    Inputs,
    all_overflowed,
    dealt_batches,
    expect_step,
    may_overflow,
)
from shardgate_compat.checks.findings import Verdicts, collect
from shardgate_compat.libraries.readers import reader_of
from shardgate_compat.models.truth import Truth
from shardgate_compat.observe.weights import Snapshot, Weights
from shardgate_compat.protocol import Adjustment, Job, Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.templates.supplies import Supplies

#: Takes the trial, its steps, and the loss that each returned.
Decide = Callable[[PipelineTrial, list[ComparedStep], list[float]], Verdicts]


@dataclass(frozen=True)
class _Stage:
    #: Before the first step, and after each.
    weights: list[Snapshot]
    losses: list[float]
    adjustments: tuple[Adjustment, ...]


def judge(bench: Bench, check: str, trial: PipelineTrial, decide: Decide) -> list[Result]:
    """Run the trial, and `decide` on each step's comparison with the float64 reference."""
    fields: dict[str, Any] = {}

    def on_ranks(ranks: list[_Stage]) -> Iterator[Verdict]:
        fields["engagement"] = _prove_pipeline(trial, ranks)
        fields["adjustments"] = trial.recipe.adjustments + ranks[0].adjustments
        yield from collect(lambda: decide(trial, _compared(trial, ranks), ranks[0].losses))
        for step in range(1, trial.steps + 1):
            yield from _copies_differ(ranks, step)

    results = bench.scenario_all(check, trial.variant, _run_stage, trial, decide=on_ranks)
    return [replace(result, **fields) for result in results]


def _run_stage(job: Job, trial: PipelineTrial) -> _Stage:
    supplies = Supplies(trial, trial.specimen.build(), trial.samples())
    weights: list[Snapshot] = []

    def read(engine: Any) -> None:
        snapshot = reader_of(engine).read()
        weights.append(Snapshot(_renamed(snapshot.running), _renamed(snapshot.master)))

    train(trial, supplies, read)
    return _Stage(weights, [loss for loss, _ in supplies.logged], tuple(supplies.adjustments))


def _renamed(weights: Weights) -> Weights:
    """From a pipeline module's names to those of the whole model."""
    return {"model." + name.replace(f"tied_modules.{TIE}", "0"): value for name, value in weights.items()}


def _compared(trial: PipelineTrial, ranks: list[_Stage]) -> list[ComparedStep]:
    """Of a weight that several ranks hold, the first rank's copy counts."""
    truth, steps = Truth(trial.specimen), []
    masters = [
        {name: weight for stage in reversed(moment) for name, weight in stage.master.items()}
        for moment in zip(*(rank.weights for rank in ranks), strict=True)
    ]
    for index, (before, after) in enumerate(pairwise(masters)):
        start = truth.layout.flatten(before)
        batches = dealt_batches(trial, index)
        given = Inputs(number=index + 1, weights=start, batches=batches, arithmetic=trial.arithmetic)
        skipped = torch.equal(start, truth.layout.flatten(after))
        if skipped and may_overflow(truth, given):
            continue
        expected = expect_step(truth, trial, given)
        seen = expected.compare_update(before, after, trial.recipe.options["lr"], trial.recipe.clip)
        steps.append(ComparedStep(expected=expected, plain=expected, seen=seen, skipped=skipped))
        # Either would spoil the next step too.
        if seen.excess > 1 or any(_copies_differ(ranks, index + 1)):
            break
    if not steps:
        raise all_overflowed(trial)
    return steps


def _prove_pipeline(trial: PipelineTrial, ranks: list[_Stage]) -> str:
    job = trial.job
    for rank, stage in enumerate(ranks):
        running = stage.weights[0].running
        require_precision(trial, (weight.dtype for weight in running.values()))
        if (found := max(map(stage_of, running))) != rank // job.world:
            raise Unchecked(f"Rank {rank} held stage {found}: the pipeline was not laid out as expected.")
    copies = f", {job.world} replicas," if job.world > 1 else ""
    return (
        f"{job.subject} ZeRO-{trial.stage} pipeline of {trial.stages} stages{copies} in {job.setup.precision}"
    )


def _copies_differ(ranks: list[_Stage], step: int) -> Iterator[Verdict]:
    """One copy of each weight was judged. The others, tied or replicated, must equal it after this step."""
    first: dict[str, tuple[int, Tensor]] = {}
    for rank, stage in enumerate(ranks):
        for name, weight in stage.weights[step].master.items():
            holder, other = first.setdefault(name, (rank, weight))
            if not torch.equal(weight, other):
                reason = f"After a step, ranks {holder} and {rank} hold different values of {name}."
                yield Verdict("fault", reason, "copies-differ")
