"""After each step all ranks run the same weights, and those are the master weights."""

from __future__ import annotations

from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.findings import severity
from shardgate_compat.checks.training import trials
from shardgate_compat.oracle.identity import difference
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.subjects.trial import Trial


def check(bench: Bench) -> Iterator[Result]:
    # Every probe counts: a gather bucket can garble the weights after a step whose gradient was right.
    by_cause: dict[str, Result] = {}
    for trial in trials.all_probes(bench):
        for result in bench.judge_all("agreement", trial, decide):
            by_cause.setdefault(f"{result.status} {result.cause}", result)
    results = sorted(by_cause.values(), key=severity)
    yield from [result for result in results if result.status != "pass"] or results


def decide(bench: Bench, trial: Trial, ranks: Ranks) -> Iterator[Verdict]:
    given = bench.truth.layout.split(bench.truth.initial)
    if untied := ranks[0].steps[0].before.running.keys() - given.keys():
        yield Verdict("fault", f"{min(untied)} was tied to another parameter, and now is a copy.", "untied")
    if found := difference(ranks[0].steps[0].before.running, given):
        yield found.fault(
            "initial-weights", "Before the first step the weights are not those that were given"
        )
    if not any(step.stepped for step in ranks[0].steps):
        raise Unchecked("The optimizer never stepped.")
    for number, steps in enumerate(zip(*(rank.steps for rank in ranks), strict=True), start=1):
        for rank, step in enumerate(steps):
            if found := difference(step.after.running, steps[0].after.running):
                yield found.fault(
                    "ranks-differ", f"After step {number}, rank {rank} has other weights than rank 0"
                )
        if found := difference(steps[0].after.running, steps[0].after.master):
            yield found.fault(
                "stale-weights", f"After step {number}, the model does not run its master weights"
            )
    yield Verdict("pass", error=0.0, tolerance=0.0)
