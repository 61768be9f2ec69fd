"""An epoch's short last accumulation window is trained, and weighted rightly."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from shardgate_compat.checks.command.case import Case, NotApplicable
from shardgate_compat.checks.command.epochs import trained_epochs
from shardgate_compat.command.order import Planned
from shardgate_compat.command.recording import Window
from shardgate_compat.observe.events import Backward, Batch, EpochEnd
from shardgate_compat.observe.loaders import MAX_BATCHES
from shardgate_compat.oracle.effect import CHANGES_THE_MODEL
from shardgate_compat.protocol.verdict import Unchecked, Verdict

_FIX = (
    "Step at an epoch's last batch too, and divide by the number of micro-batches that the window really has."
)


def check(case: Case) -> Iterator[Verdict]:
    rank, framework = case.run.ranks[0], case.framework
    epochs, windows = trained_epochs(rank), [window for window in rank.windows if window.step.optimizer == 0]
    full = sum(backward.batch is not None for backward in windows[0].passes)
    if len(windows[0].passes) < 2:
        raise NotApplicable("The job does not accumulate gradients.")
    if not epochs or full < 2 or (framework and framework.generates):
        raise NotApplicable("The job's micro-batches are not the batches of a DataLoader's epoch.")
    promised = case.promises.trains_last_window
    first = epochs[0].number
    ended = EpochEnd(first, cut=False) in rank.of(EpochEnd)
    batches = len(epochs[0].order or ())
    if framework and not promised:
        # It may end an epoch by its own count, before the loader runs out.
        ended, batches = True, sum(done.batch[0] == first for done in rank.of(Backward) if done.batch)
    elif ended and not promised:
        batches = sum(batch.epoch == first for batch in rank.of(Batch))
    last, known = (first, batches - 1), ended or 0 < batches < MAX_BATCHES
    # Under Ulysses the ranks of a group train each other's batches in turn.
    batches *= len(case.run.group("sequence"))
    if known and batches % full == 0:
        raise NotApplicable("An epoch is a whole number of accumulation windows.")
    if not (ended or (promised and known)):
        if batches and (case.stopped or EpochEnd(first, cut=True) in rank.of(EpochEnd)):
            raise Unchecked(
                "The run was cut short before an epoch's last accumulation window, which is a short one. "
                f"Give the job less data, or a number of batches that {full} divides."
            )
        raise NotApplicable("The job's steps reach no end of an epoch.")
    window = next((one for one in windows[::-1] if last in _batches(one)), None)
    if window is None or _batches(window)[-1] != last:
        fate = (
            "are not trained" if window is None else "are left over, and added to the next epoch's first step"
        )
        reason = f"The last {batches % full} of an epoch's {batches} batches {fate}."
        yield _finding(reason, "dropped", promised, windows[0])
        return
    for plan in rank.of(Planned):
        if plan.steps < (needed := plan.epochs * math.ceil(batches / full)):
            reason = (
                f"Short last windows are not counted, so training ends early: {plan.epochs} epochs of "
                f"{batches} batches get {plan.steps} steps, and need {needed}."
            )
            yield _finding(reason, "dropped", promised, window)
    yield _weighted(case, window, windows[0], promised)


def _batches(window: Window) -> list[tuple[int, int]]:
    return [backward.batch for backward in window.passes if backward.batch]


def _weighted(case: Case, short: Window, full: Window, promised: bool) -> Verdict:
    answers = case.split.answers if promised else []
    if answers and answers[0].kind == "same":
        for answer in (
            answer for answer in answers if answer.reading.passes[0][-1].batch == _batches(short)[-1]
        ):
            if answer.kind == "other":
                raise Unchecked(
                    "The short window's gradient differs from its reference, for no reason that is known."
                )
            verdict = case.split.against_promise(answer)
            if verdict.reason:
                return replace(verdict, reason=f"In an epoch's short last window: {verdict.reason}")
            return verdict
    share = _weight(short) / (_weight(full) or math.nan)
    if math.isclose(share, len(short.passes) / len(full.passes), rel_tol=0.01):
        reason = f"An epoch's short last window counts {share:.2g} times as much as the others."
        return _finding(reason, "scale", promised, short)
    return Verdict("pass")


def _weight(window: Window) -> float:
    return sum(term.coefficient for each in window.passes for term in each.terms if term.kind == "mean")


def _finding(reason: str, cause: str, promised: bool, window: Window) -> Verdict:
    if promised:
        return Verdict("fault", reason, cause, effect=CHANGES_THE_MODEL, place=window.step.place)
    return Verdict("pass", reason, cause, impact="design", fix=_FIX, place=window.step.place)
