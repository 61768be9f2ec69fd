"""The accumulated, reduced gradient is the true one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.readings import ExpectedStep, read_probe
from shardgate_compat.checks.training import trials
from shardgate_compat.oracle.diagnosis import judge_gradient
from shardgate_compat.oracle.effect import effect_of
from shardgate_compat.oracle.optimizers import true_optimizer
from shardgate_compat.oracle.recipe import ParameterGroup
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.oracle.weighting import TOKEN_MEAN
from shardgate_compat.protocol import Impact, Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent
from shardgate_compat.subjects.trial import Trial


def check(bench: Bench) -> Iterator[Result]:
    for trial in trials.all_probes(bench):
        yield bench.judge("gradients", trial, decide)


def decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    reading = read_probe(bench.truth, trial, ranks)
    steps = [comparison for _, comparison in reading]
    notes = _notes(bench, trial, reading[0][0])
    wrong = next((index for index, comparison in enumerate(steps) if comparison.excess > 1), None)
    if wrong is None:
        return dataclasses.replace(max(steps, key=lambda step: step.excess).verdict(), notes=notes)
    expected, seen = reading[wrong]
    previous, skipped = steps[wrong - 1] if wrong else None, not expected.ranks[0].stepped
    fault = judge_gradient(trial.circumstances, expected, seen, previous, skipped=skipped)
    impact, effect = _effect(bench, steps)
    start = f" It starts at step {expected.number}." if wrong else ""
    return dataclasses.replace(
        fault,
        reason=fault.reason + start,
        impact=impact,
        effect=effect,
        notes=notes,
        starts_at=expected.number if wrong else 1,
    )


def _effect(bench: Bench, steps: list[Comparison]) -> tuple[Impact, str]:
    recipe = trials.own_training(bench).recipe
    try:
        build = true_optimizer(recipe, [ParameterGroup(bench.truth.layout.names, 1.0, 0.0)])
    except Unchecked:
        return (
            "result",
            f"It changes the model that you get, unless {recipe.title} hides it, which is not known.",
        )
    return effect_of(steps, bench.truth.initial, build, recipe.title, recipe.clip)


def trace_to_gradient(bench: Bench, verdict: Verdict) -> Verdict:
    """A wrong gradient makes all that follows it wrong. Give such a fault the gradient's cause."""
    if verdict.status != "fault":
        return verdict
    first = bench.judge("gradients", trials.first_probe(bench), decide)
    if first.status != "fault":
        return verdict
    return dataclasses.replace(
        verdict,
        cause=first.cause,
        scale=first.scale,
        starts_at=first.starts_at,
        reason=f"It follows from the gradient. {first.reason}",
    )


def _notes(bench: Bench, trial: Trial, expected: ExpectedStep) -> tuple[str, ...]:
    notes = [bench.truth.own_loss] if bench.truth.own_loss else []
    if trial.subject.token_mean and trial.ragged and expected.promise != TOKEN_MEAN:
        tokens = expected.under(TOKEN_MEAN).gradient
        gap = percent(float((expected.gradient - tokens).norm() / tokens.norm()))
        notes.append(
            f"By design this is a mean of means, and its gradient is {gap} from the mean over all tokens."
        )
    return tuple(notes)
