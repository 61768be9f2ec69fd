"""The loss that Trainer logs is the one that it trains on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from shardgate_compat.checks.command.case import CommandCase, NotApplicable
from shardgate_compat.checks.command.reduction import StepComparison
from shardgate_compat.checks.command.split import counts_first_labels
from shardgate_compat.command.events import Logged
from shardgate_compat.oracle.diagnosis import describe_scale
from shardgate_compat.oracle.tolerance import MARGIN
from shardgate_compat.protocol.verdict import Unchecked, Verdict

#: Trainer may round what it logs to four decimals.
_PRINTED = 1e-4


def check(case: CommandCase) -> Iterator[Verdict]:
    if not case.promises.logs_loss:
        raise NotApplicable("The job uses no framework that logs the loss of each step.")
    logged = case.compared.ranks[0].of(Logged)
    if not logged or not case.comparisons:
        raise Unchecked("The trainer logged no loss. If a subclass overrides log, have it call its base's.")
    comparison = case.comparisons[0]
    answers = [answer for answer in case.split.documented if answer.kind != "weights"]
    factor = 1.0
    with contextlib.suppress(Unchecked):
        # A gradient that is too large by a factor comes from a loss that is.
        if not answers and (split := case.split.verdict) and split.status == "fault":
            answers = [answer for answer in case.split.answers if answer.kind == "scale"]
            factor = split.scale if split.cause == "scale" and split.scale else 1.0
    answers = [answer for answer in answers if answer.comparison.passes is comparison.passes]
    true = _differentiated(answers[0].reference) if answers else _differentiated(comparison) / factor
    size = max(abs(true), *(abs(backward.loss) for backward in comparison.all_passes))
    allowed = _PRINTED + MARGIN * comparison.eps * size
    error, seen = abs(logged[0].loss - true), logged[0].loss
    scale = seen / true if true else None
    figures = Verdict("pass", error=error / (size or 1), tolerance=allowed / (size or 1), scale=scale)
    if error <= allowed:
        yield figures
        return
    how = describe_scale(seen / true, comparison.circumstances) if true else f"{seen:g}, and should be 0"
    cause = "first-label" if answers and counts_first_labels(answers[0]) else "scale"
    effect = "It changes the numbers that are reported."
    yield replace(figures, status="fault", reason=f"The loss is {how}.", cause=cause, effect=effect)


def _differentiated(comparison: StepComparison) -> float:
    return sum(backward.loss for backward in comparison.all_passes) / len(comparison.passes)
