"""The accumulated, reduced gradient is the true one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.training import trials
from shardgate_compat.oracle import contract
from shardgate_compat.oracle.diagnosis import diagnose
from shardgate_compat.oracle.effect import describe_effect
from shardgate_compat.oracle.expectation import Expectation
from shardgate_compat.oracle.probe import read_probe
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Verdict, percent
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
    found = diagnose(trial, expected, seen, steps[wrong - 1] if wrong else None)
    return dataclasses.replace(
        seen.verdict(),
        reason=found.sentence + (f" It starts at step {expected.number}." if wrong else ""),
        cause=found.cause,
        effect=describe_effect(bench.truth, trials.own_training(bench).recipe, steps),
        notes=notes,
        weights=() if found.weights is None else tuple(map(tuple, found.weights.tolist())),
        expected_weights=tuple(map(tuple, expected.weights.tolist())),
    )


def trace_to_gradient(bench: Bench, verdict: Verdict) -> Verdict:
    """A wrong gradient makes all that follows it wrong. Give such a fault the gradient's cause."""
    if verdict.status != "fault":
        return verdict
    first = bench.judge("gradients", trials.first_probe(bench), decide)
    if first.status != "fault":
        return verdict
    return dataclasses.replace(
        verdict, cause=first.cause, reason=f"It follows from the gradient. {first.reason}"
    )


def _notes(bench: Bench, trial: Trial, expected: Expectation) -> tuple[str, ...]:
    notes = [bench.truth.own_loss] if bench.truth.own_loss else []
    if trial.job.subject == "trainer" and trial.ragged and expected.promise != contract.TOKEN_MEAN:
        tokens = expected.under(contract.TOKEN_MEAN).gradient
        gap = percent(float((expected.gradient - tokens).norm() / tokens.norm()))
        notes.append(
            f"By design this is a mean of means, and its gradient is {gap} from the mean over all tokens."
        )
    return tuple(notes)
