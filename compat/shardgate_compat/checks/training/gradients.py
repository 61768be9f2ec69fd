"""The accumulated, reduced gradient is the true one."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from shardgate_compat.checks.advice import by_design
from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.findings import gradient_faults
from shardgate_compat.checks.readings import ExpectedStep, read_probe
from shardgate_compat.checks.training import trials
from shardgate_compat.models.specimen import parts_outside
from shardgate_compat.oracle.diagnosis import judge_gradient
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL, effect_of
from shardgate_compat.oracle.optimizers import true_optimizer
from shardgate_compat.oracle.recipe import ParameterGroup
from shardgate_compat.oracle.tolerance import Comparison
from shardgate_compat.oracle.weighting import MEAN_OF_MEANS, TOKEN_MEAN
from shardgate_compat.protocol import Impact, Result, shapes
from shardgate_compat.protocol.catalog import MINIATURES
from shardgate_compat.protocol.verdict import Unchecked, Verdict, percent
from shardgate_compat.subjects.trial import Trial

_NAMED = 5


def check(bench: Bench) -> Iterator[Result]:
    for trial in trials.all_probes(bench):
        yield from bench.judge_all("gradients", trial, _every_cause)


def decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    """For the checks that only ask whether the gradient is right."""
    return next(_every_cause(bench, trial, ranks))


def _every_cause(bench: Bench, trial: Trial, ranks: Ranks) -> Iterator[Verdict]:
    reading = read_probe(bench.truth, trial, ranks)
    steps = [comparison for _, comparison in reading]
    notes = _notes(bench, [expected for expected, _ in reading])
    if all(comparison.excess <= 1 for comparison in steps):
        passed = dataclasses.replace(max(steps, key=lambda step: step.excess).verdict(), notes=notes)
        yield _weighted_by_design(passed, reading[0][0]) if trial.subject.token_mean else passed
        return
    impact, effect = _effect(bench, steps)
    for fault in gradient_faults(_by_step(trial, reading)):
        yield dataclasses.replace(fault, impact=impact, effect=effect, notes=notes)


def _by_step(trial: Trial, reading: list[tuple[ExpectedStep, Comparison]]) -> Iterator[Verdict]:
    previous = None
    for expected, seen in reading:
        skipped = not expected.ranks[0].stepped
        verdict = judge_gradient(trial.circumstances, expected, seen, previous, skipped=skipped)
        if previous:
            reason = f"{verdict.reason} It starts at step {expected.number}."
            verdict = dataclasses.replace(verdict, reason=reason, starts_at=expected.number)
        yield verdict
        previous = seen


def _effect(bench: Bench, steps: list[Comparison]) -> tuple[Impact, str]:
    recipe = trials.own_training(bench).recipe
    if not (recipe.optimizer_in_config and bench.job.setup.optimizer_replaced):
        with contextlib.suppress(Unchecked):
            build = true_optimizer(recipe, [ParameterGroup(bench.truth.layout.names, 1.0, 0.0)])
            return effect_of(steps, bench.truth.initial, build, recipe.title, recipe.clip)
    return "result", "It changes the model that you get, unless your optimizer hides it, which is not known."


def trace_to_gradient(bench: Bench, verdict: Verdict, *, maskable: bool = True) -> Verdict:
    """A wrong gradient makes all that follows it wrong. Give such a fault the gradient's cause.

    If `maskable`, it also matters as much or as little as the gradient's does.
    """
    if verdict.status != "fault":
        return verdict
    first = bench.judge("gradients", trials.first_probe(bench), decide)
    if first.status != "fault":
        return verdict
    if maskable:
        verdict = dataclasses.replace(verdict, impact=first.impact, effect=first.effect)
    return dataclasses.replace(
        verdict,
        cause=first.cause,
        fix=first.fix,
        scale=first.scale,
        starts_at=first.starts_at,
        reason=f"It follows from the gradient. {first.reason}",
    )


def _weighted_by_design(passed: Verdict, expected: ExpectedStep) -> Verdict:
    """For a subject that takes the mean over all tokens where the model and the arguments let it."""
    if torch.allclose(expected.weights, (tokens := expected.under(TOKEN_MEAN)).weights):
        return passed
    gap = float((expected.gradient - tokens.gradient).norm() / tokens.gradient.norm())
    fix = "Have the model's forward take num_items_in_batch, and divide its summed loss by that."
    return by_design(
        passed,
        expected.promise,
        gap,
        f"By design this is a mean of means. Its gradient is {percent(gap)} from the mean over all tokens.",
        f"{CHANGES_THE_MODEL} Tokens count for more in micro-batches that have few labels.",
        fix if expected.promise == MEAN_OF_MEANS else "Set average_tokens_across_devices=True.",
    )


def _notes(bench: Bench, steps: list[ExpectedStep]) -> tuple[str, ...]:
    notes = [bench.truth.own_loss] if bench.truth.own_loss else []
    # Our own models have an unused layer on purpose.
    if bench.job.model not in MINIATURES and not bench.job.model.startswith(shapes.PREFIX):
        used = frozenset().union(*(step.used for step in steps))
        if idle := parts_outside(bench.specimen.template, used):
            named = ", ".join(idle[:_NAMED]) + (f" and {len(idle) - _NAMED} more" * (len(idle) > _NAMED))
            notes.append(f"Not checked, because these samples give them no gradient: {named}.")
    return tuple(notes)
