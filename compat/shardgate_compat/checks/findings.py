"""Collects all that a check says of a run: a verdict for each cause, so that accepting one hides no other."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from shardgate_compat.checks.blame import blame
from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.verdict import INTERNAL, Unchecked, Verdict
from shardgate_compat.ranks import RanksFailed

#: What a check answers: one verdict, or any number of them.
Verdicts = Verdict | Iterable[Verdict]
V = TypeVar("V", bound=Verdict)
_WORST_FIRST = ("fault", "unchecked", "pass")


def collect(ask: Callable[[], Verdicts]) -> list[Verdict]:
    """What `ask` says. If it gives up or fails halfway, what it had found by then still stands."""
    said: list[Verdict] = []
    try:
        answer = ask()
        for verdict in [answer] if isinstance(answer, Verdict) else answer:
            said.append(verdict)
    except Unchecked as unchecked:
        said.append(unchecked.verdict)
    except RanksFailed as failed:
        said.append(blame(failed))
    except BadInput:
        raise
    except Exception as error:
        said.append(internal_error(error))
    return distinct(said)


def confirm(run: Callable[[int], Verdicts]) -> list[Verdict]:
    """What ``run(0)`` says. A fault is run again, as ``run(1)``, before it is reported."""
    verdicts = collect(lambda: run(0))
    if not verdicts:
        return [Verdict("unchecked", "The check gave no verdict.", INTERNAL)]
    if verdicts[0].status != "fault":
        return verdicts
    if any(verdict.status != "pass" for verdict in collect(lambda: run(1))):
        return verdicts
    return [_intermittent(verdict) if verdict.status == "fault" else verdict for verdict in verdicts]


def _intermittent(fault: Verdict) -> Verdict:
    return replace(
        fault, reason=f"{fault.reason} It is intermittent: a second run passed.", intermittent=True
    )


def internal_error(error: Exception) -> Verdict:
    """Call it while `error` is being handled."""
    reason = f"shardgate itself failed: {type(error).__name__}: {error}"
    return Verdict("unchecked", reason, INTERNAL, stacks=traceback.format_exc())


def distinct(verdicts: Iterable[V]) -> list[V]:
    """The first verdict with each cause: faults, then what is unchecked, then warnings.

    A plain pass is kept only if there is nothing else. The notes of those that go move to the first verdict.
    """
    by_cause: dict[tuple[str, str], V] = {}
    passes = []
    for verdict in verdicts:
        if verdict.status == "pass" and not verdict.impact:
            passes.append(verdict)
        else:
            by_cause.setdefault((verdict.status, verdict.cause), verdict)
    kept = sorted(by_cause.values(), key=lambda verdict: _WORST_FIRST.index(verdict.status))
    if not passes:
        return kept
    first, *others = kept or [max(passes, key=lambda verdict: verdict.error or 0.0)]
    notes = dict.fromkeys(note for verdict in (first, *passes) for note in verdict.notes)
    schedule = next((verdict.schedule for verdict in (first, *passes) if verdict.schedule), ())
    return [replace(first, notes=tuple(notes), schedule=schedule), *others]


def gradient_faults(by_step: Iterable[Verdict]) -> Iterator[Verdict]:
    """An error that no weighting explains takes another shape in each step, so it is told once."""
    told_unexplained = False
    for verdict in by_step:
        if verdict.status == "fault" and (verdict.weights or not told_unexplained):
            told_unexplained |= not verdict.weights
            yield verdict
