"""After each step all ranks run the same weights, and those are the master weights."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from shardgate_compat.bench import Bench, Ranks
from shardgate_compat.checks import trials
from shardgate_compat.protocol import Result
from shardgate_compat.trials.trial import Trial, Weights
from shardgate_compat.verdict import Unchecked, Verdict


def check(bench: Bench) -> Iterator[Result]:
    # Every probe counts: a gather bucket can garble the weights after a step whose gradient was right.
    results = [bench.judge("agreement", trial, decide) for trial in trials.all_probes(bench)]
    yield min(results, key=lambda result: ("fault", "unchecked", "pass").index(result.status))


def decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    given = bench.truth.layout.split(bench.truth.initial)
    if untied := ranks[0].steps[0].before.running.keys() - given.keys():
        return Verdict("fault", f"{min(untied)} was tied to another parameter, and now is a copy.", "untied")
    if found := _difference(ranks[0].steps[0].before.running, given):
        return _fault(
            "initial-weights", "Before the first step the weights are not those that were given", found
        )
    if not any(step.stepped for step in ranks[0].steps):
        raise Unchecked("The optimizer never stepped.")
    for number, steps in enumerate(zip(*(rank.steps for rank in ranks), strict=True), start=1):
        for rank, step in enumerate(steps):
            if found := _difference(step.after.running, steps[0].after.running):
                return _fault(
                    "ranks-differ", f"After step {number}, rank {rank} has other weights than rank 0", found
                )
        if found := _difference(steps[0].after.running, steps[0].after.master):
            return _fault(
                "stale-weights", f"After step {number}, the model does not run its master weights", found
            )
    return Verdict("pass", error=0.0, tolerance=0.0)


def _difference(weights: Weights, wanted: Weights) -> tuple[list[str], float] | None:
    """The tensors that differ at all, and the largest relative gap. These are copies, so nothing may."""
    gaps = {name: _gap(weight, wanted[name].to(weight.dtype)) for name, weight in weights.items()}
    names = [name for name, gap in gaps.items() if gap]
    return (names, max(gaps.values())) if names else None


def _gap(left: Tensor, right: Tensor) -> float:
    left, right = left.nan_to_num().double(), right.nan_to_num().double()
    return (
        0.0 if torch.equal(left, right) else float((left - right).norm() / left.norm().maximum(right.norm()))
    )


def _fault(cause: str, what: str, found: tuple[list[str], float]) -> Verdict:
    names, gap = found
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return Verdict("fault", f"{what}, in {names[0]}{others}.", cause, error=gap, tolerance=0.0)
