"""A loader that shuffles does so anew in each epoch."""

from __future__ import annotations

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.checks.command.epochs import rows_of, trained_epochs
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Verdict

#: Fewer samples may well come in the same order twice.
_LEAST_ROWS = 8


def check(case: Case) -> Verdict:
    by_rank = [[each for each in trained_epochs(rank) if each.order] for rank in case.run.ranks]
    if not all(len(epochs) > 1 and epochs[1].shuffles for epochs in by_rank):
        raise NotApplicable("No loader that shuffles got to a second epoch.")
    first, second = ([row for epochs in by_rank for row in rows_of(epochs[index])] for index in (0, 1))
    if first != second:
        return Verdict("pass")
    if len(set(first)) < _LEAST_ROWS:
        raise NotApplicable("An epoch has too few samples to tell.")
    return Verdict(
        "fault",
        "The second epoch has the samples in the same order as the first.",
        "same-order",
        effect=CHANGES_THE_MODEL,
        fix="Call sampler.set_epoch(epoch) at the start of each epoch, and do not set the seed again.",
        place=by_rank[0][1].place,
    )
