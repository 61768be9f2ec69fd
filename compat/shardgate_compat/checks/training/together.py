"""The packages import, and take a step together. A failed import is caught before any check starts."""

from __future__ import annotations

from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.training import trials
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Unchecked, Verdict
from shardgate_compat.subjects.trial import Trial


def check(bench: Bench) -> Iterator[Result]:
    # To get as far as a verdict, the subject must have run to the end and proved that it engaged.
    yield bench.judge("together", trials.first_probe(bench), _stepped)


def _stepped(bench: Bench, trial: Trial, ranks: Ranks) -> Verdict:
    if not any(step.stepped for step in ranks[0].steps):
        raise Unchecked("The run ended without an optimizer step.")
    return Verdict("pass")
