"""Each step moves the weights as a float64 copy of the script's own optimizer does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from shardgate_compat.checks.command.case import Case
from shardgate_compat.observe.fingerprints import differing
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Unchecked, Verdict


def check(case: Case) -> Iterator[Verdict]:
    steps = [window.step for window in case.run.ranks[0].windows]
    for one, two, three in zip(steps, steps[1:], steps[2:], strict=False):
        anew = (
            len({one.optimizer, two.optimizer, three.optimizer}) == 3
            and one.options.keys() == three.options.keys()
        )
        if anew and two.options.keys() == one.options.keys() and _keeps_state(one.kind, one.options):
            reason = "Each step is taken by a new optimizer, so its moments start from nothing every time."
            fix = "Build the optimizer once, before the loop."
            yield Verdict("fault", reason, "state-lost", effect=CHANGES_THE_MODEL, fix=fix, place=two.place)
    if not any(differing(step.before, step.after) for step in steps):
        raise Unchecked(f"No weight moved in {len(steps)} steps, so nothing was trained. Is the rate 0?")
    judged = [window.step for windows in case.run.steps for window in windows if window.step.update]
    if not judged:
        raise Unchecked(
            "This optimizer cannot be copied and stepped by itself, as torch's usual ones can. "
            "To check the rest, pass --accept optimizer:unchecked."
        )
    for step in judged:
        assert step.update is not None
        found = step.update.status == "fault" or step.update.impact
        yield replace(step.update, place=step.place if found else "")
    if any(differing(one.after, two.before) for one, two in pairwise(steps)):
        yield Verdict("pass", notes=("The script changes weights between steps by its own means.",))


def _keeps_state(kind: str, options: dict[str, dict[str, object]]) -> bool:
    return not kind.endswith(".SGD") or any(group.get("momentum") for group in options.values())
