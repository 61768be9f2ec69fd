"""Of several packages that moved, finds the one that brought a fault in, and its last good release."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from packaging.version import Version

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells.interpreters import version_of
from shardgate_matrix.check.identity import same_cause
from shardgate_matrix.check.request import Request, narrowed
from shardgate_matrix.check.run import needs_for
from shardgate_matrix.compare.attempts import attempt, with_requirements
from shardgate_matrix.compare.bisect import releases_between
from shardgate_matrix.compare.boundaries import Side, Trail, narrow, trails
from shardgate_matrix.compare.moves import Move
from shardgate_matrix.compare.upgrade import Culprit, Upgrade
from shardgate_matrix.index.releases import IndexUnavailable

__all__ = ["find_culprits"]

#: Each try builds an environment and runs a check. The likeliest packages are tried first.
_MOST_PACKAGES = 8


def find_culprits(
    upgrade: Upgrade, moves: Sequence[Move], progress: Callable[[str], None]
) -> Iterator[Culprit]:
    """One for each new fault that the earlier versions are seen not to have."""
    followed: list[Trail] = []
    for trail in trails(upgrade.today.results, upgrade.candidate.results):
        if not trail.fault.accepted and not any(same_cause(trail.fault, other.fault) for other in followed):
            followed.append(trail)
            culprit = _Search(upgrade.today.request, trail, progress).culprit(moves)
            # The package that brought one fault is the likeliest to have brought the next.
            moves = sorted(moves, key=lambda move: move.name != culprit.package)
            yield culprit


@dataclass(frozen=True)
class _Search:
    #: With the earlier lock file.
    request: Request
    trail: Trail
    progress: Callable[[str], None]

    def culprit(self, moves: Sequence[Move]) -> Culprit:
        for move in moves[:_MOST_PACKAGES]:
            if len(moves) == 1 or (move.after and self._side(move.name, move.after.want.line) == "bad"):
                place = move.after or move.before
                assert place
                ends = self._boundary(move)
                return Culprit(
                    self.trail.fault, move.name, *move.versions, str(place.file), place.line, *ends
                )
        return Culprit(self.trail.fault)

    def _boundary(self, move: Move) -> tuple[str, str]:
        """The last good release and the first bad one."""
        if not (move.before and move.after and move.before.want.kind == move.after.want.kind == "exact"):
            return "", ""
        try:
            good, bad = (Version(version.partition("+")[0]) for version in move.versions)
            releases = releases_between(move.name, good, bad, version_of(self.request.options.python))
        except (BadInput, IndexUnavailable, ValueError):
            return "", ""
        line = [good, *(release.version for release in releases[1:-1] if not release.unusable), bad]
        last, first = narrow(len(line), lambda at: self._side(move.name, f"{move.name}=={line[at]}"))
        return str(line[last]), str(line[first])

    def _side(self, name: str, requirement: str) -> Side:
        request = with_requirements(self.request, [requirement, *self.request.options.requirements])
        tried = attempt(
            narrowed(request, [self.trail.fault]),
            needs_for(request),
            lambda doing: self.progress(f"Moving only {name}: {doing}"),
        )
        return self.trail.side_of(tried.report.results)
