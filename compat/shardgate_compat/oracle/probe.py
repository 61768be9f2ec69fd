"""Reads the gradient out of a probe's change of weights, and compares it with truth."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shardgate_compat.oracle import contract
from shardgate_compat.oracle.expectation import Expectation, expectations
from shardgate_compat.oracle.tolerance import Comparison, measure_noise
from shardgate_compat.oracle.truth import Truth
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.subjects.recipe import PROBE_LR
from shardgate_compat.subjects.trial import Observation, Trial

#: What torch and DeepSpeed add to the norm before they divide by it. Leaving it out is no fault.
_GUARD = 1e-6


def clip_factor(gradient: Tensor, limit: float) -> float:
    """The factor by which torch and DeepSpeed both say that they clip."""
    return min(1.0, limit / (float(gradient.norm()) + _GUARD)) if limit else 1.0


def read_probe(
    truth: Truth, trial: Trial, ranks: Sequence[Observation]
) -> list[tuple[Expectation, Comparison]]:
    """Each step's comparison, under whichever of the subject's promises fits the whole run best."""
    expected = expectations(truth, trial, ranks)
    for step in expected:
        if others := step.ranks[0].stepped - {"SGD"}:
            raise Unchecked(f"The probe needs plain SGD, and {min(others)} stepped in its place.")
    readings = [
        [(step, compare_step(truth, trial, step)) for step in (step.under(promise) for step in expected)]
        for promise in contract.promises(trial)
    ]
    return min(readings, key=lambda reading: max(1.0, *(comparison.excess for _, comparison in reading)))


def compare_step(truth: Truth, trial: Trial, expected: Expectation) -> Comparison:
    layout, step = truth.layout, expected.ranks[0]
    before = layout.flatten(step.before.master)
    observed = (before - layout.flatten(step.after.master)) / PROBE_LR
    factor = clip_factor(expected.gradient, trial.recipe.clip)
    # The twin goes through the same update and the same reading as the subject.
    moved = layout.split(before - PROBE_LR * clip_factor(expected.twin, trial.recipe.clip) * expected.twin)
    stored = layout.flatten(
        {name: weight.to(step.after.master[name].dtype) for name, weight in moved.items()}
    )
    unit = expected.arithmetic.roundoff
    if factor < 1:
        # The norm and the factor are both rounded, and either error is a pure scale. So is the guard.
        unit = 2 * unit + _GUARD / float(expected.gradient.norm())
    exact = factor * expected.gradient
    twin = (before - stored) / PROBE_LR
    noise = measure_noise(layout, exact, twin, factor * expected.terms, factor * expected.twin_terms, unit)
    return Comparison(layout, observed, exact, noise)


def fit_weights(parts: Tensor, observed: Tensor) -> Tensor:
    """The weight of each row of `parts` in `observed`, by least squares."""
    weights: Tensor = torch.linalg.lstsq(parts.T, observed.view(-1, 1), driver="gelsd").solution.flatten()
    return weights
