"""Ranks that build the model from different seeds all start from rank 0's weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.training import trials
from shardgate_compat.oracle.identity import difference
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.subjects.trial import Trial


def check(bench: Bench) -> Iterator[Result]:
    if bench.job.world < 2:
        raise Unchecked("One rank has no other to start like. Add --world 2.")
    trial = dataclasses.replace(trials.first_probe(bench), variant="own seeds", steps=1, own_weights=True)
    yield bench.judge("broadcast", trial, _decide)


def _decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    given = bench.truth.layout.split(bench.truth.initial)
    for rank, seen in enumerate(ranks):
        start = seen.steps[0].before
        # A master weight may have been made from the rounded one, so it is held to no more than that.
        masters = {name: start.master[name].to(weight.dtype) for name, weight in start.running.items()}
        if found := difference(start.running, given) or difference(masters, given):
            return found.fault(
                "not-broadcast", f"Rank {rank} does not start from the weights that rank 0 built"
            )
    return Verdict("pass", error=0.0, tolerance=0.0)
