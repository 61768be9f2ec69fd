"""Gradients are clipped by their norm over all ranks, and only above the limit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.readings import read_probe
from shardgate_compat.checks.training import trials
from shardgate_compat.checks.training.gradients import trace_to_gradient
from shardgate_compat.models.tasks import select
from shardgate_compat.oracle.locate import locate
from shardgate_compat.protocol import Adjustment, Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.subjects.recipe import probe_recipe
from shardgate_compat.subjects.trial import Trial

_BITES = "limit below the norm"
_MOVED = Adjustment(
    "gradient_clipping", "changed", "off for the gradients, then below and above the model's norm"
)


def check(bench: Bench) -> Iterator[Result]:
    for trial in probes(bench):
        yield bench.judge("clipping", trial, decide)


def probes(bench: Bench) -> list[Trial]:
    """With the limit below the norm, and above it."""
    first = trials.first_probe(bench)
    norm = _typical_norm(bench, first)
    return [
        dataclasses.replace(first, variant=variant, recipe=probe_recipe(limit, (_MOVED,)), steps=steps)
        for variant, limit, steps in ((_BITES, norm / 8, 2), ("limit above the norm", norm * 8, 1))
    ]


def decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    limit = trial.recipe.clip
    reading = read_probe(bench.truth, trial, ranks)
    if any(step.gradient.norm() > limit for step, _ in reading) != (trial.variant == _BITES):
        raise Unchecked(f"The gradient's norm varies too much to put a {trial.variant}.")
    expected, seen = max(reading, key=lambda pair: pair[1].excess)
    if seen.excess <= 1:
        return seen.verdict()
    norm, left = float(expected.gradient.norm()), float(seen.observed.norm())
    if seen.fits(expected.gradient) and norm > limit:
        cause, reason = (
            "not-clipped",
            f"The gradient was not clipped: its norm is {norm:.3g} and the limit {limit:.3g}.",
        )
    elif seen.fits(seen.scale * seen.truth):
        cause = "clip-factor"
        reason = (
            f"A gradient of norm {norm:.3g} under a limit of {limit:.3g} came out with a norm of {left:.3g}."
        )
    else:
        cause, reason = locate(trial.circumstances, seen, "clipped gradient")
        reason += " Every element must shrink by one factor, from the norm over all ranks."
    return trace_to_gradient(bench, dataclasses.replace(seen.verdict(), cause=cause, reason=reason))


def _typical_norm(bench: Bench, trial: Trial) -> float:
    """The power of two nearest to the norm of one step's gradient."""
    batches = [select(trial.samples(), rows) for window in trial.windows()[0] for rows in window]
    parts = bench.truth.evaluate(bench.truth.initial, batches, 0)
    norm = float(sum(part.gradient for part in parts).norm()) / len(parts)  # type: ignore[union-attr]
    if not 0 < norm < math.inf:
        raise Unchecked(f"The true gradient has a norm of {norm}, so there is nothing to clip.")
    return float(2.0 ** round(math.log2(norm)))
