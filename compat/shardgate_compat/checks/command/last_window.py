"""An epoch's short last accumulation window is trained, and weighted rightly."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from shardgate_compat.checks.command.case import Case, CommandCase, NotApplicable
from shardgate_compat.checks.command.epochs import trained_epochs
from shardgate_compat.checks.command.verdicts import fault, warning
from shardgate_compat.command.events import Planned
from shardgate_compat.command.recording import Rank, Window
from shardgate_compat.command.spec import Experiment
from shardgate_compat.observe.events import Backward, Batch, EpochEnd
from shardgate_compat.protocol.verdict import Unchecked, Verdict

_FIX = (
    "Step at an epoch's last batch too, and divide by the number of micro-batches that the window really has."
)


def check(case: Case) -> Iterator[Verdict]:
    rank, framework, promised = case.run.ranks[0], case.framework, case.promises.trains_last_window
    epochs, usual = trained_epochs(rank), rank.windows[0]
    full = len(_batches(usual))
    if all(len(window.passes) < 2 for window in rank.windows):
        raise NotApplicable("The job does not accumulate gradients.")
    if not epochs or full < 2 or (framework and framework.generates):
        raise NotApplicable("The job's accumulation windows do not divide up a DataLoader's epoch.")
    first, batches = epochs[0].number, epochs[0].batches
    ended = bool(framework) or EpochEnd(first, cut=False) in rank.of(EpochEnd)
    if framework and not promised:
        # It may end an epoch by its own count, before the loader runs out.
        batches = sum(backward.batch[0] == first for backward in rank.of(Backward) if backward.batch)
    elif ended and not promised:
        batches = sum(batch.epoch == first for batch in rank.of(Batch))
    last = (first, batches - 1)
    # Under Ulysses the ranks of a group train each other's batches in turn.
    batches *= len(case.run.group("sequence"))
    if not batches or not (ended or case.stopped or EpochEnd(first, cut=True) in rank.of(EpochEnd)):
        raise NotApplicable("The job's steps reach no end of an epoch.")
    if batches % full == 0:
        raise NotApplicable("An epoch is a whole number of accumulation windows.")
    if not ended:
        assert isinstance(case, CommandCase)  # A template's epochs always end.
        rank, last = _with_short_epochs(case, full + batches % full)
    window = next((window for window in reversed(rank.windows) if last in _batches(window)), None)
    if window and not promised and _batches(window)[-1] != last and len(_batches(window)) == full:
        yield Verdict("pass", notes=("An epoch's last window is filled up from the next epoch.",))
        return
    if window is None or _batches(window)[-1] != last:
        fate = "are not trained" if window is None else "are left over, and get no step of their own"
        reason = f"The last {batches % full} of an epoch's {batches} batches {fate}."
        yield _finding(reason, "dropped", promised, usual)
        return
    for plan in rank.of(Planned):
        if plan.steps < (needed := plan.epochs * math.ceil(batches / full)):
            reason = (
                f"Short last windows are not counted, so training ends early: {plan.epochs} epochs of "
                f"{batches} batches get {plan.steps} steps, and need {needed}."
            )
            yield _finding(reason, "dropped", promised, window)
    if isinstance(case, CommandCase):  # A template's is compared with the float64 reference.
        yield _weighted(case, window, usual, promised)


def _with_short_epochs(case: CommandCase, batches: int) -> tuple[Rank, tuple[int, int]]:
    """The job again, with loaders that have only so many batches. Also the first epoch's last one."""
    run = case.runs.again("train", Experiment(weights=(), epoch_batches=batches), frozenset(case.run.kinds))
    epochs = trained_epochs(run.ranks[0]) if run.steps else []
    if not epochs or EpochEnd(epochs[0].number, cut=True) not in run.ranks[0].of(EpochEnd):
        raise Unchecked(
            "An epoch ends in a short accumulation window, which the run did not reach. Give the job less "
            f"data. {run.failure}".strip()
        )
    return run.ranks[0], (epochs[0].number, batches - 1)


def _batches(window: Window) -> list[tuple[int, int]]:
    return [backward.batch for backward in window.passes if backward.batch]


def _weighted(case: CommandCase, short: Window, full: Window, promised: bool) -> Verdict:
    answers = case.split.answers if promised else []
    if answers and answers[0].kind == "same":
        for answer in answers:
            if answer.comparison.passes[0][-1].batch != _batches(short)[-1]:
                continue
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
    return sum(
        term.coefficient for backward in window.passes for term in backward.terms if term.kind == "mean"
    )


def _finding(reason: str, cause: str, promised: bool, window: Window) -> Verdict:
    if promised:
        return fault(reason, cause, fix=None, place=window.step.place)
    return warning(reason, cause, _FIX, window.step.place)
