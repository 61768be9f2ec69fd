"""What makes a fault the same fault in another run, or under other versions."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.verdict import Verdict

T = TypeVar("T")
Change = Literal["new", "fixed", "unchanged"]

#: The causes of a run that did not get as far as a comparison.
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
        run = Run(each.subject, each.model, each.world, each.check, each.variant_kind or each.variant, 0)
        runs[run._replace(ordinal=seen[run])] = each
        seen[run] += 1
    return runs


def counterpart(run: Run, others: dict[Run, Result]) -> Result | None:
    """A check that cannot start has one result with no variant, which stands for all of its runs."""
    if run in others:
        return others[run]
    # A command that did not get far enough to say how many ranks it has is on 0.
    worlds = [other.world for other in others if other[:2] == run[:2] and other.check == run.check]
    if worlds and run.world not in worlds and 0 in (run.world, *worlds):
        return counterpart(run._replace(world=worlds[0]), others)
    if run.variant:
        return others.get(run._replace(variant="", ordinal=0))
    return next((result for other, result in others.items() if other[:4] == run[:4]), None)


def cause_of(result: Verdict) -> str:
    """The name by which it is accepted or waived."""
    if result.status == "unchecked":
        return "unchecked"
    lacks_factor = result.cause == "scale" and (result.scale or 0) <= 0
    return result.cause if result.cause and not lacks_factor else "other"


def stopped(result: Verdict) -> bool:
    """Whether it crashed or hung, which hides whatever else is wrong."""
    return result.status == "fault" and result.cause in _STOPS


def same_fault(one: Result, other: Result) -> bool:
    """Whether two results of one run are faults, and the same."""
    if not (one.status == other.status == "fault" and one.cause == other.cause):
        return False
    if stopped(one):
        return gist(one) == gist(other)
    return one.cause != "scale" or _is_near(one.scale, other.scale)


def same_cause(one: Result, other: Result) -> bool:
    """Whether two findings, of any runs, are best told as one."""
    if (one.status, one.cause) != (other.status, other.cause):
        return False
    if stopped(one):
        return gist(one) == gist(other)
    if one.reason == other.reason:
        return True
    # Values that nothing explains may be wrong for any reason, so two models' are not taken to be one.
    if not one.cause or one.subject != other.subject or (one.cause == "values" and one.model != other.model):
        return False
    per_rank = (each.scale and each.scale / each.world for each in (one, other))
    return one.cause != "scale" or _is_near(one.scale, other.scale) or _is_near(*per_rank)


def by_cause(results: Iterable[Result]) -> list[list[Result]]:
    """The findings among `results`, in a group for each cause."""
    return clusters((result for result in results if result.impact), same_cause)


def clusters(items: Iterable[T], alike: Callable[[T, T], bool]) -> list[list[T]]:
    """Each item joins the first group whose first item it is like."""
    groups: list[list[T]] = []
    for item in items:
        if group := next((group for group in groups if alike(group[0], item)), None):
            group.append(item)
        else:
            groups.append([item])
    return groups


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


def gist(verdict: Verdict) -> str:
    """What it says, without what differs from one run or machine to the next."""
    crash = verdict.crash
    said = f"{crash.exception}: {crash.message}" if crash else verdict.reason
    return " ".join(_INCIDENTAL.sub("", said).split()).rstrip(". ")


def _is_near(one: float | None, other: float | None) -> bool:
    return not (one and other) or 1 / _SCALE_RATIO < one / other < _SCALE_RATIO
