"""What makes a fault the same fault in another run, or under other versions."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.secrets import masked
from shardgate_compat.protocol.verdict import Verdict

T = TypeVar("T")
Change = Literal["new", "fixed", "unchanged"]

#: Stands for the cause of a finding that names none.
OTHER = "other"
#: The causes of a run that did not get as far as a comparison.
_STOPS = ("crash", "hang", "import")
#: How little a result says that a fault of another cause is gone.
_DOUBT = {"pass": 0, "fault": 1, "unchecked": 2}
#: Two factors this far apart are two faults. Counts differ by more, and other samples by less.
_SCALE_RATIO = 1.2
#: Paths, addresses and numbers, in the message of an exception.
_INCIDENTAL = re.compile(r"\S*/\S*|0x[0-9a-f]+|\d+")


class Run(NamedTuple):
    """One result of one run of a check, named so that another release gives it the same name."""

    subject: str
    model: str
    world: int
    check: str
    #: Without its sizes: a miniature's layers, and so its buckets, differ between releases.
    variant: str
    #: Tells apart the runs that differ only in those sizes.
    ordinal: int
    #: A run has a result for each cause that it finds. The second tells apart those of one cause.
    cause: str = ""
    repeat: int = 0

    @property
    def whole(self) -> Run:
        """The run, whichever of its results this is."""
        return self._replace(cause="", repeat=0)


@dataclass(frozen=True)
class Compared:
    result: Result
    change: Change
    #: The same run under the earlier versions, if there was one.
    before: Result | None


def by_run(results: Iterable[Result]) -> dict[Run, Result]:
    """Every one of `results`, in their order."""
    variants: dict[Run, list[str]] = {}
    runs: dict[Run, Result] = {}
    for result in results:
        kind = result.variant_kind or result.variant
        run = Run(result.subject, result.model, result.world, result.check, kind, 0)
        seen = variants.setdefault(run, [])
        if result.variant not in seen:
            seen.append(result.variant)
        run = run._replace(ordinal=seen.index(result.variant), cause=cause_of(result))
        while run in runs:
            run = run._replace(repeat=run.repeat + 1)
        runs[run] = result
    return runs


def counterpart(run: Run, others: dict[Run, Result]) -> Result | None:
    """The same run's result of the same cause, or else the one that is furthest from a pass."""
    if run in others:
        return others[run]
    of_check = {other: result for other, result in others.items() if other[:4] == run[:4]}
    # A command that did not get far enough to say how many ranks it has is on 0.
    worlds = [other.world for other in others if other[:2] == run[:2] and other.check == run.check]
    if worlds and not of_check and 0 in (run.world, *worlds):
        return counterpart(run._replace(world=worlds[0]), others)
    # A check that cannot start has one result with no variant, which stands for all of its runs.
    stand_in = Run(*run[:4], "", 0) if run.variant else next(iter(of_check), run).whole
    for whole in (run.whole, stand_in):
        if own := [result for other, result in of_check.items() if other.whole == whole]:
            return max(own, key=lambda result: (cause_of(result) == run.cause, _DOUBT[result.status]))
    return None


def cause_of(result: Verdict) -> str:
    """The name by which it is accepted or waived."""
    return "unchecked" if result.status == "unchecked" else result.cause or OTHER


def job_of(result: Result) -> tuple[str, str, int]:
    return result.subject, result.model, result.world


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
    if (one.status, one.cause, one.accepted) != (other.status, other.cause, other.accepted):
        return False
    if stopped(one):
        return gist(one) == gist(other)
    if one.reason == other.reason:
        return True
    # Values that nothing explains may be wrong for any reason, so two models' are not taken to be one.
    if not one.cause or one.subject != other.subject or (one.cause == "values" and one.model != other.model):
        return False
    per_rank = (result.scale and result.scale / result.world for result in (one, other))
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
    if _is_too_coarse(fault, now):
        return False
    return now.status == "pass" or (stopped(fault) and now.status == "fault" and not stopped(now))


def _is_too_coarse(fault: Result, now: Result) -> bool:
    """Whether another precision allows as much error as the fault had."""
    return now.precision != fault.precision and 0 < (fault.error or 0) <= (now.tolerance or 0)


def compare(earlier: Sequence[Result], later: Sequence[Result]) -> list[Compared]:
    """Each of `later`, with what changed. A fault is new unless the same run is known to have had it."""
    known, runs = by_run(earlier), by_run(later)
    failing = {run.whole for run, result in runs.items() if result.status != "pass"}
    compared = []
    for run, result in runs.items():
        before = counterpart(run, known)
        change: Change = "unchanged"
        if result.status == "fault" and not (before and same_fault(before, result)):
            change = "new"
        elif (
            run.whole not in failing
            and before
            and before.status == "fault"
            and not _is_too_coarse(before, result)
        ):
            change = "fixed"
        compared.append(Compared(result, change, before))
    return compared


def fixed_faults(earlier: Sequence[Result], later: Sequence[Result]) -> list[Result]:
    """Those of `earlier` whose run now passes, or has only faults that stood beside them before."""
    runs = by_run(later)
    # What is new or unchecked may hide them.
    doubtful = {
        run.whole
        for run, now in zip(runs, compare(earlier, later), strict=True)
        if now.change == "new" or now.result.status == "unchecked" or stopped(now.result)
    }
    clear = [result for run, result in runs.items() if run.whole not in doubtful]
    gone = [old for old in compare(later, earlier) if old.change == "new" and old.before in clear]
    return [old.result for old in gone if old.before and not _is_too_coarse(old.result, old.before)]


def gist(verdict: Verdict) -> str:
    """What it says, without what differs from one run or machine to the next."""
    crash = verdict.crash
    said = f"{crash.exception}: {crash.message}" if crash else verdict.reason
    return " ".join(_INCIDENTAL.sub("", masked(said)).split()).rstrip(". ")


def _is_near(one: float | None, other: float | None) -> bool:
    return not (one and other) or 1 / _SCALE_RATIO < one / other < _SCALE_RATIO
