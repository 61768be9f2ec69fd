"""A loader that shuffles does so anew in each epoch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.training import trials
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.subjects.trial import Trial

#: With this many, two orders are the same by chance once in 479 million.
_LEAST_SAMPLES = 12


def check(bench: Bench) -> Iterator[Result]:
    one_step = dataclasses.replace(trials.first_probe(bench), variant="two epochs", steps=1)
    steps = -(-_LEAST_SAMPLES // one_step.size)
    yield bench.judge("shuffling", dataclasses.replace(one_step, steps=2 * steps, epochs=2), _decide)


def _decide(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    steps = list(zip(*(rank.steps for rank in ranks), strict=True))
    if len(steps) != trial.steps:
        raise Unchecked(f"Two epochs took {len(steps)} steps, not {trial.steps}.")
    dealt = [zip(*(step.rows for step in each), strict=True) for each in steps]
    order = [row for step in dealt for micro_batch in step for rows in micro_batch for row in rows]
    first, second = order[: trial.size], order[trial.size :]
    if first != second:
        return Verdict("pass")
    if first == sorted(first):
        raise Unchecked("The loader does not shuffle with these arguments.")
    reason = f"The second epoch trained its {trial.size} samples in the same shuffled order as the first."
    return Verdict("fault", reason, "same-order")
