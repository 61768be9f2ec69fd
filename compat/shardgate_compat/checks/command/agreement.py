"""All ranks start from the same weights, and have the same weights after each step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.checks.command.reduction import LOCAL
from shardgate_compat.observe.fingerprints import Fingerprints, differing
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Verdict, some

JOINED = Verdict(
    "pass",
    "Under join() some ranks take more steps than others, and join() brings only the weights together again. "
    "The ranks then go on with different moments or learning rates, and drift apart.",
    "joined",
    impact="design",
    fix="Give every rank as many batches, or copy the optimizer's and the scheduler's state after each join.",
)


def check(case: Case) -> Iterator[Verdict]:
    if len(case.run.ranks) == 1 and case.run.steps[0][0].step.engine_clip is None:
        raise NotApplicable("There is one rank, with one copy of the weights.")
    for number, windows in enumerate(case.run.steps, 1):
        step = windows[0].step
        if lagging := [name for window in windows for name in window.step.lagging]:
            reason = (
                f"After step {number} the weights that run are not the master weights, in {some(lagging)}."
            )
            yield Verdict(
                "fault", reason, "master", effect=CHANGES_THE_MODEL, place=step.place, starts_at=number
            )
        for rank, other in enumerate(windows[1:], 1):
            at_start = differing(case.run.steps[0][0].step.before, case.run.steps[0][rank].step.before)
            if number == 1 and at_start:
                yield _fault(
                    f"Rank {rank} starts from other weights than rank 0, in {some(at_start)}.",
                    cause="start",
                    gap=_gap(step.before, other.step.before),
                    fix="Build the model from one seed on all ranks, or broadcast rank 0's weights.",
                )
            names = [name for name in differing(step.after, other.step.after) if name not in at_start]
            if names and case.run.is_local:
                yield LOCAL
            elif names and number > case.run.even_steps:
                yield replace(JOINED, place=step.place)
            elif names:
                verdict = _fault(
                    f"After step {number} rank {rank} has other weights than rank 0, in {some(names)}.",
                    cause="ranks",
                    gap=_gap(step.after, other.step.after),
                    fix="Reduce the gradients over all ranks, and take the same step on each.",
                )
                yield replace(verdict, place=step.place, starts_at=number)
    yield Verdict("pass", error=0.0, tolerance=0.0)


def _gap(one: Fingerprints, other: Fingerprints) -> float:
    pairs = [(one[name].sample.double(), other[name].sample.double()) for name in differing(one, other)]
    return max(float((left - right).norm() / left.norm().maximum(right.norm())) for left, right in pairs)


def _fault(reason: str, *, cause: str, gap: float, fix: str) -> Verdict:
    return Verdict("fault", reason, cause, error=gap, tolerance=0.0, effect=CHANGES_THE_MODEL, fix=fix)
