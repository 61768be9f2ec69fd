"""Compares the gradients of two runs of a command, within what rounding can explain."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from shardgate_compat.checks.command.reduction import StepComparison
from shardgate_compat.command.events import Dropout
from shardgate_compat.command.recording import Recording
from shardgate_compat.command.spec import Experiment
from shardgate_compat.observe.events import Model, Step
from shardgate_compat.oracle.tolerance import MARGIN, Comparison, measure_noise
from shardgate_compat.protocol.verdict import Unchecked
from shardgate_compat.run.runs import Runs

#: Two runs in fp32 each round a few times, so no difference below this needs explaining.
_LEAST = 2.0**-21
#: A factor this far from 1 is beyond rounding, so no jittered run is needed to tell.
_CLEAR_FACTOR = 0.1


def without_dropout(runs: Runs, run: Recording, steps: int) -> Recording:
    """The job's first steps, for a rerun that cannot draw the same masks to be compared with."""
    if not run.of(Dropout):
        return run
    experiment = Experiment(weights=((),) * steps, batches=({},) * len(run.ranks))
    again = runs.again("unsplit", experiment, frozenset(run.kinds))
    if again.failure:
        raise Unchecked(f"The job could not be run without dropout, to compare with. {again.failure}")
    return again


def weights_of(run: Recording, steps: Iterable[Step]) -> tuple[tuple[Path, ...], ...]:
    """The files of what the model ran with in each step, frozen weights included."""
    frozen = tuple(file for model in run.ranks[0].of(Model) for file in model.weights)
    return tuple((*frozen, *step.weights) for step in steps)


def jitter(experiment: Experiment, comparison: StepComparison) -> Experiment:
    """What one rounding of each weight does to the gradient is what rounding can explain."""
    return replace(experiment, jitter=comparison.eps)


def compare(comparison: StepComparison, observed: Tensor, truth: Tensor, jittered: Tensor) -> Comparison:
    """`jittered` is `truth` under `jitter`, and `comparison` says how large the terms of it are."""
    mine, unit = comparison.expected, comparison.eps
    stretch = (truth.norm() / mine.gradient.norm()).nan_to_num(posinf=0)
    terms = mine.weights.view(-1, 1) * mine.parts * stretch
    if not terms.any():
        terms = truth[None]
    noise = measure_noise(mine.layout, truth, jittered, terms, terms, max(unit / 2, _LEAST))
    # A loss has few numbers to round, such as one ratio a sequence, so its noise may lie along the gradient.
    along = MARGIN / 2 * float((jittered - truth).norm() / truth.norm()) if unit < _LEAST else 0.0
    return Comparison(mine.layout, observed, truth, replace(noise, scale=max(noise.scale, along)))


def is_whole_factor(compared: Comparison) -> bool:
    return abs(compared.scale - 1) > _CLEAR_FACTOR and compared.is_multiple
