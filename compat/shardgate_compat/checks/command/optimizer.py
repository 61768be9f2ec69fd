"""Each step moves the weights as a float64 copy of the script's own optimizer does."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.observe.fingerprints import differing
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Unchecked, Verdict

_ORDER = {"fault": 2, "unchecked": 1, "pass": 0}


def check(case: Case) -> Verdict:
    steps = [window.step for window in case.run.ranks[0].windows]
    for one, two, three in zip(steps, steps[1:], steps[2:], strict=False):
        anew = (
            len({one.optimizer, two.optimizer, three.optimizer}) == 3
            and one.options.keys() == three.options.keys()
        )
        if anew and two.options.keys() == one.options.keys() and _keeps_state(one.kind, one.options):
            reason = "Each step is taken by a new optimizer, so its moments start from nothing every time."
            fix = "Build the optimizer once, before the loop."
            return Verdict("fault", reason, "state-lost", effect=CHANGES_THE_MODEL, fix=fix, place=two.place)
    if not any(differing(step.before, step.after) for step in steps):
        raise Unchecked(f"No weight moved in {len(steps)} steps, so nothing was trained.")
    if not (judged := [it.step for step in case.run.steps for it in step if it.step.update]):
        raise NotApplicable(
            "This optimizer cannot be copied and stepped by itself, as torch's usual ones can."
        )
    worst = max(judged, key=lambda step: (_ORDER[step.update.status], bool(step.update.impact)))  # type: ignore[union-attr]
    assert worst.update is not None
    edited = any(differing(one.after, two.before) for one, two in pairwise(steps))
    notes = ("The script changes weights between steps by its own means.",) * edited
    found = worst.update.status == "fault" or worst.update.impact
    return replace(worst.update, place=worst.place if found else "", notes=worst.update.notes + notes)


def _keeps_state(kind: str, options: dict[str, dict[str, object]]) -> bool:
    return not kind.endswith(".SGD") or any(group.get("momentum") for group in options.values())
