"""Of several packages that moved, finds the one that brought a fault in, and its last good release."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from packaging.version import Version

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells.interpreters import version_of
from shardgate_matrix.check.identity import same_cause
from shardgate_matrix.check.request import Request, narrowed
from shardgate_matrix.check.run import needs_for
from shardgate_matrix.compare.attempts import attempt, with_requirements
from shardgate_matrix.compare.bisect import releases_between
from shardgate_matrix.compare.boundaries import Side, Trail, narrow, trails
from shardgate_matrix.compare.drift import following
from shardgate_matrix.compare.moves import Move
from shardgate_matrix.compare.upgrade import Culprit, Upgrade
from shardgate_matrix.index.releases import IndexUnavailable

#: Each try builds an environment and runs a check. Eight find one of 2 packages, and one of its 64 releases.
_MOST_TRIES = 8
_MOST_SECONDS = 600


class _BudgetSpent(Exception):
    pass


@dataclass
class Budget:
    """For all the searches of one review. The verdict is known by then, and must not wait long."""

    tries: int = 0
    start: float = field(default_factory=time.monotonic)

    def spend(self) -> None:
        if self.tries >= _MOST_TRIES or time.monotonic() - self.start > _MOST_SECONDS:
            raise _BudgetSpent
        self.tries += 1


def find_culprits(upgrade: Upgrade, budget: Budget, progress: Callable[[str], None]) -> Iterator[Culprit]:
    """One for each new fault that the earlier versions are seen not to have."""
    followed: list[Trail] = []
    moves = list(upgrade.suspects)
    for trail in trails(upgrade.today.results, upgrade.candidate.results):
        if not trail.fault.accepted and not any(same_cause(trail.fault, other.fault) for other in followed):
            followed.append(trail)
            culprit = _Search(upgrade.today.request, trail, budget, progress).culprit(moves)
            # The package that brought one fault is the likeliest to have brought the next.
            moves = sorted(moves, key=lambda move: move.name != culprit.package)
            yield culprit


@dataclass(frozen=True)
class _Search:
    #: With the earlier lock file.
    request: Request
    trail: Trail
    budget: Budget
    progress: Callable[[str], None]

    def culprit(self, moves: Sequence[Move]) -> Culprit:
        """The likeliest packages come first."""
        try:
            for move in moves:
                if len(moves) == 1 or (move.after and self._side(move.name, move.after.want.line) == "bad"):
                    place = move.after or move.before
                    assert place
                    found = Culprit(self.trail.fault, move.name, *move.versions, str(place.file), place.line)
                    return self._with_releases(found, move)
        except _BudgetSpent:
            return Culprit(self.trail.fault, is_cut_short=True)
        return Culprit(self.trail.fault)

    def _with_releases(self, culprit: Culprit, move: Move) -> Culprit:
        """With the last good release and the first bad one."""
        if not (move.before and move.after and move.before.want.kind == move.after.want.kind == "exact"):
            return culprit
        try:
            good, bad = (Version(version.partition("+")[0]) for version in move.versions)
            releases = releases_between(move.name, good, bad, version_of(self.request.options.python))
        except (BadInput, IndexUnavailable, ValueError):
            return culprit
        line = [good, *(release.version for release in releases[1:-1] if not release.unusable), bad]
        nearest = {"good": str(good), "bad": str(bad)}

        def side_at(position: int) -> Side:
            side = self._side(move.name, f"{move.name}=={line[position]}")
            nearest[side] = str(line[position])
            return side

        try:
            last, first = narrow(len(line), side_at)
        except _BudgetSpent:
            return replace(culprit, is_cut_short=True, between=(nearest["good"], nearest["bad"]))
        return replace(culprit, last_good=str(line[last]), first_bad=str(line[first]))

    def _side(self, name: str, requirement: str) -> Side:
        self.budget.spend()
        request = with_requirements(self.request, [requirement, *self.request.options.requirements])
        tried = attempt(
            narrowed(following(request, self.request), [self.trail.fault]),
            needs_for(request),
            lambda doing: self.progress(f"Moving only {name}: {doing}"),
        )
        side = self.trail.side_of(tried.report.results)
        if side == "unknown" and request.options.is_out_of_time:
            raise _BudgetSpent
        return side
