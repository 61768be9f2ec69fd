"""The two searches over releases, as plain functions that run nothing themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from shardgate_compat.protocol import Result
from shardgate_matrix.check.identity import by_run, compare, counterpart, is_gone, same_fault, stopped
from shardgate_matrix.check.report import worst

Side = Literal["good", "bad", "unknown"]


@dataclass(frozen=True)
class Trail:
    """One fault, and how the same run came out at the good end."""

    fault: Result
    healthy: Result
    #: All results of the end that has the fault, among which its run has its name.
    origin: tuple[Result, ...]

    def result_in(self, results: Sequence[Result]) -> Result | None:
        run = next(run for run, result in by_run(self.origin).items() if result is self.fault)
        return counterpart(run, by_run(results))

    def side_of(self, results: Sequence[Result]) -> Side:
        result = self.result_in(results)
        if result is None:
            return "unknown"
        if same_fault(self.fault, result):
            return "bad"
        return "good" if is_gone(self.fault, result) or same_fault(self.healthy, result) else "unknown"


@dataclass(frozen=True)
class Boundary:
    """Two releases, by position, between which the faults change. Those in between gave no verdict."""

    before: int
    after: int
    new: tuple[Result, ...]
    #: The faults of `before` that `after` does not show: fixed, or else replaced by one of `new`.
    ended: tuple[Result, ...]


def trails(good: Sequence[Result], bad: Sequence[Result]) -> list[Trail]:
    """The faults of `bad` that `good` is seen not to have. A crash at the good end shows nothing."""
    return [
        Trail(compared.result, compared.before, tuple(bad))
        for compared in compare(good, bad)
        if compared.change == "new" and compared.before and compared.before.status != "unchecked"
        if not stopped(compared.before)
    ]


def narrow(count: int, side_at: Callable[[int], Side]) -> tuple[int, int]:
    """A good and a bad position with only unknown ones between, given that 0 is good and `count - 1` bad.

    Neither end is asked about, and no position twice.
    """
    good, bad = 0, count - 1
    unknown: list[int] = []
    while True:
        # Releases that cannot be judged come in runs, so the next try is far from those that are known.
        marks = sorted([good, bad, *(position for position in unknown if good < position < bad)])
        low, high = max(pairwise(marks), key=lambda gap: gap[1] - gap[0])
        if high - low == 1:
            return good, bad
        middle = (low + high) // 2
        match side_at(middle):
            case "good":
                good = middle
            case "bad":
                bad = middle
            case "unknown":
                unknown.append(middle)


def boundaries(releases: Sequence[Sequence[Result]]) -> list[Boundary]:
    """Every change of faults. Each check is compared with the last release at which it had a verdict."""
    last: dict[tuple[object, ...], tuple[int, list[Result]]] = {}
    found: dict[tuple[int, int], tuple[list[Result], list[Result]]] = {}
    for position, results in enumerate(releases):
        checks: dict[tuple[object, ...], list[Result]] = {}
        for run, result in by_run(results).items():
            checks.setdefault(run[:4], []).append(result)
        for check, own in checks.items():
            if worst(own) == "unchecked":
                continue
            if check in last:
                before, earlier = last[check]
                new, ended = found.setdefault((position, before), ([], []))
                new += _only_in(own, earlier)
                ended += _only_in(earlier, own)
            last[check] = position, own
    return [
        Boundary(before, after, tuple(new), tuple(ended))
        for (after, before), (new, ended) in sorted(found.items())
        if new or ended
    ]


def _only_in(these: Sequence[Result], others: Sequence[Result]) -> list[Result]:
    return [
        compared.result
        for compared in compare(others, these)
        if compared.change == "new" and compared.before and compared.before.status != "unchecked"
    ]
