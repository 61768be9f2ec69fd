"""An epoch trains every sample once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from shardgate_compat.checks.bench import Bench, Ranks
from shardgate_compat.checks.training import trials
from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Verdict
from shardgate_compat.subjects.trial import Trial


def check(bench: Bench) -> Iterator[Result]:
    yield from bench.judge_all("samples", trials.first_probe(bench), decide)


def decide(bench: Bench, trial: Trial, ranks: Ranks) -> Iterator[Verdict]:
    # The samples fill whole micro-batches on every rank, so there is no call to pad by repeating.
    fed = Counter(row for rank in ranks for step in rank.steps for rows in step.rows for row in rows)
    trained = f"An epoch trained {len(fed)} of {trial.size} samples"
    error = (trial.size - len(fed)) / trial.size
    if repeated := sum(count > 1 for count in fed.values()):
        reason = f"{trained}, {repeated} of them more than once."
        yield Verdict("fault", reason, "repeated-samples", max(error, repeated / trial.size), 0.0)
    if fed.total() < trial.size:
        yield Verdict("fault", f"{trained}.", "dropped-samples", error, 0.0)
    yield Verdict("pass", error=0.0, tolerance=0.0)
