"""An epoch's short last accumulation window is trained, and weighted rightly."""

from __future__ import annotations

import math
from dataclasses import replace

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.checks.command.epochs import trained_epochs
from shardgate_compat.command.order import Planned
from shardgate_compat.command.recording import Window
from shardgate_compat.observe.events import Backward, EpochEnd
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Unchecked, Verdict

_FIX = (
    "Step at an epoch's last batch too, and divide by the number of micro-batches that the window really has."
)


def check(case: Case) -> Verdict:
    rank = case.run.ranks[0]
    epochs, windows = trained_epochs(rank), [each for each in rank.windows if each.step.optimizer == 0]
    full = len(windows[0].passes)
    promised = case.framework is not None and case.framework.name != "Lightning"
    ended = bool(epochs) and EpochEnd(epochs[0].number, cut=False) in rank.of(EpochEnd)
    batches = len(epochs[0].order or ()) if epochs else 0
    if epochs and case.framework and not promised:
        # Lightning ends an epoch by its own count, before the loader runs out.
        ended, batches = True, sum(it.batch[0] == epochs[0].number for it in rank.of(Backward) if it.batch)
    last = (epochs[0].number, batches - 1) if epochs else None
    # Under Ulysses the ranks of a group train each other's batches in turn.
    batches *= len(case.run.group("sequence"))
    counted = all(each.batch for each in windows[0].passes)
    if (
        not (ended or promised)
        or not counted
        or full < 2
        or batches % full == 0
        or (case.framework and case.framework.generates)
    ):
        raise NotApplicable("No epoch was seen to end in a short accumulation window.")
    window = next((each for each in windows[::-1] if last in [it.batch for it in each.passes]), None)
    if window is None or window.passes[-1].batch != last:
        fate = (
            "are not trained" if window is None else "are left over, and added to the next epoch's first step"
        )
        return _finding(
            f"The last {batches % full} of an epoch's {batches} batches {fate}.",
            "dropped",
            promised,
            windows[0],
        )
    for plan in rank.of(Planned):
        if plan.steps < (needed := plan.epochs * math.ceil(batches / full)):
            reason = (
                f"Short last windows are not counted, so training ends early: {plan.epochs} epochs of "
                f"{batches} batches get {plan.steps} steps, and need {needed}."
            )
            return _finding(reason, "dropped", promised, window)
    answers = case.split.answers if promised else []
    if (
        answers
        and answers[0].kind == "same"
        and (short := [it for it in answers if it.reading.passes[0][-1].batch == last])
    ):
        if short[0].kind == "other":
            raise Unchecked(
                "The short window's gradient differs from its reference, for no reason that is known."
            )
        verdict = case.split.against_promise(short[0])
        return (
            replace(verdict, reason=f"In an epoch's short last window: {verdict.reason}")
            if verdict.reason
            else verdict
        )
    share = _weight(window) / (_weight(windows[0]) or math.nan)
    if math.isclose(share, len(window.passes) / full, rel_tol=0.01):
        reason = f"An epoch's short last window counts {share:.2g} times as much as the others."
        return _finding(reason, "scale", promised, window)
    return Verdict("pass")


def _weight(window: Window) -> float:
    return sum(term.coefficient for each in window.passes for term in each.terms if term.kind == "mean")


def _finding(reason: str, cause: str, promised: bool, window: Window) -> Verdict:
    if promised:
        return Verdict("fault", reason, cause, effect=CHANGES_THE_MODEL, place=window.step.place)
    return Verdict("pass", reason, cause, impact="design", fix=_FIX, place=window.step.place)
