"""All ranks start from the same weights, and have the same weights after each step."""

from __future__ import annotations

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.observe.fingerprints import Fingerprints, differing
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Verdict, some


def check(case: Case) -> Verdict:
    for number, windows in enumerate(case.run.steps, 1):
        step = windows[0].step
        if lagging := [name for window in windows for name in window.step.lagging]:
            reason = (
                f"After step {number} the weights that run are not the master weights, in {some(lagging)}."
            )
            return Verdict(
                "fault", reason, "master", effect=CHANGES_THE_MODEL, place=step.place, starts_at=number
            )
        for rank, other in enumerate(windows):
            if number == 1 and (names := differing(step.before, other.step.before)):
                reason = f"Rank {rank} starts from other weights than rank 0, in {some(names)}."
                fix = "Build the model from one seed on all ranks, or broadcast rank 0's weights."
                return _fault(reason, "start", step.before, other.step.before, fix, "", 1)
            if names := differing(step.after, other.step.after):
                reason = f"After step {number} rank {rank} has other weights than rank 0, in {some(names)}."
                fix = "Reduce the gradients over all ranks, and take the same step on each."
                return _fault(reason, "ranks", step.after, other.step.after, fix, step.place, number)
    if len(case.run.ranks) == 1 and not case.run.model.wrapper:
        raise NotApplicable("There is one rank, with one copy of the weights.")
    return Verdict("pass", error=0.0, tolerance=0.0)


def _fault(
    reason: str, cause: str, one: Fingerprints, other: Fingerprints, fix: str, place: str, step: int
) -> Verdict:
    pairs = [(one[name].sample.double(), other[name].sample.double()) for name in differing(one, other)]
    gap = max(float((left - right).norm() / left.norm().maximum(right.norm())) for left, right in pairs)
    return Verdict(
        "fault", reason, cause, gap, 0.0, None, CHANGES_THE_MODEL, fix=fix, place=place, starts_at=step
    )
