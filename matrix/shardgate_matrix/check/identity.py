"""What makes a fault the same fault under other versions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardgate_compat.protocol import Result

__all__ = [
    "Change",
    "Compared",
    "Run",
    "by_run",
    "compare",
    "counterpart",
    "is_gone",
    "same_fault",
    "stopped",
]

Change = Literal["new", "fixed", "unchanged"]

#: The causes of a run that did not get as far as a comparison with truth.
_STOPS = ("crash", "hang", "import")
#: Two factors this far apart are two faults. Counts differ by more, and other samples by less.
_SCALE_RATIO = 1.2
#: Paths, addresses and numbers, in the message of an exception.
_INCIDENTAL = re.compile(r"\S*/\S*|0x[0-9a-f]+|\d+")


class Run(NamedTuple):
    """One run of one check, named so that another release gives it the same name."""

    subject: str
    model: str
    world: int
    check: str
    #: Without its sizes: a miniature's layers, and so its buckets, differ between releases.
    variant: str
    #: Tells apart the runs that differ only in those sizes.
    ordinal: int


@dataclass(frozen=True)
class Compared:
    result: Result
    change: Change
    #: The same run under the earlier versions, if there was one.
    before: Result | None


def by_run(results: Iterable[Result]) -> dict[Run, Result]:
    seen: Counter[Run] = Counter()
    runs = {}
    for each in results:
        variant = re.sub(r"\d+ elements", "N elements", each.variant)
        run = Run(each.subject, each.model, each.world, each.check, variant, 0)
        runs[run._replace(ordinal=seen[run])] = each
        seen[run] += 1
    return runs


def counterpart(run: Run, others: dict[Run, Result]) -> Result | None:
    """A check that cannot start has one result with no variant, which stands for all of its runs."""
    if run in others:
        return others[run]
    if run.variant:
        return others.get(run._replace(variant="", ordinal=0))
    return next((result for other, result in others.items() if other[:4] == run[:4]), None)


def stopped(result: Result) -> bool:
    """Whether it crashed or hung, which hides whatever else is wrong."""
    return result.status == "fault" and result.cause in _STOPS


def same_fault(one: Result, other: Result) -> bool:
    """Whether two results of one run are faults, and the same."""
    if not (one.status == other.status == "fault" and one.cause == other.cause):
        return False
    if stopped(one):
        return _gist(one.reason) == _gist(other.reason)
    if one.cause == "scale" and one.scale and other.scale:
        return 1 / _SCALE_RATIO < one.scale / other.scale < _SCALE_RATIO
    return True


def is_gone(fault: Result, now: Result) -> bool:
    """Whether `now` proves it. A wrong number shows that a crash is gone, but may hide another one."""
    return now.status == "pass" or (stopped(fault) and now.status == "fault" and not stopped(now))


def compare(earlier: Sequence[Result], later: Sequence[Result]) -> list[Compared]:
    """Each of `later`, with what changed. A fault is new unless the same run is known to have had it."""
    known = by_run(earlier)
    compared = []
    for run, result in by_run(later).items():
        before = counterpart(run, known)
        change: Change = "unchanged"
        if result.status == "fault" and not (before and same_fault(before, result)):
            change = "new"
        elif result.status == "pass" and before and before.status == "fault":
            change = "fixed"
        compared.append(Compared(result, change, before))
    return compared


def _gist(reason: str) -> str:
    return _INCIDENTAL.sub("", reason.partition(" It is intermittent")[0]).rstrip(".")
