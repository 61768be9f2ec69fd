"""``upgrade --base``: the lock files of a git ref against those of the working tree."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardgate_compat.protocol import Result, Status
from shardgate_compat.protocol.wording import some
from shardgate_matrix.cells.interpreters import version_of
from shardgate_matrix.cells.locks import PROJECT_FILES, Lock
from shardgate_matrix.cells.wants import parse_wants
from shardgate_matrix.check.plan import about_config
from shardgate_matrix.check.report import SCHEMA
from shardgate_matrix.check.request import Request
from shardgate_matrix.check.run import needs_for
from shardgate_matrix.compare.attempts import Attempt, with_lock
from shardgate_matrix.compare.changes import Changes, dependency_files
from shardgate_matrix.compare.culprits import Budget, find_culprits
from shardgate_matrix.compare.moves import Move, moved_elsewhere, moves_between, used_by
from shardgate_matrix.compare.sides import Sides, read_sides, stated_in
from shardgate_matrix.compare.trees import Trees, commit_of
from shardgate_matrix.compare.upgrade import Upgrade, judge_upgrade, run_both, upgrade_data

_WORST_FIRST: tuple[Status, ...] = ("fault", "unchecked", "pass")


@dataclass(frozen=True, kw_only=True)
class Review:
    ref: str
    files: tuple[Path, ...]
    #: One for each config or command that uses something which moved, the worst first.
    upgrades: tuple[Upgrade, ...]
    #: The moves that no check uses, and those that only a GPU would show.
    unrelated: dict[str, tuple[str, str]]
    for_gpus: dict[str, tuple[str, str]]
    #: The local folders and archives that changed. Neither side installs them.
    local: tuple[str, ...]
    #: A sentence for each other change that could not be tried.
    gaps: tuple[str, ...]

    @property
    def is_settled(self) -> bool:
        """Whether the worst comparison gives the verdict."""
        return bool(self.upgrades) and not ((self.local or self.gaps) and self.upgrades[0].status == "pass")

    @property
    def status(self) -> Status:
        # A move of torch takes its CUDA libraries along, and is still worth a verdict.
        if self.is_settled:
            return self.upgrades[0].status
        return "unchecked" if self.for_gpus or self.local or self.gaps else "pass"


@dataclass
class _Tally:
    """What the files have shown so far."""

    requests: Sequence[Request]
    scratch: Path
    progress: Callable[[str], None]
    comparisons: dict[tuple[object, ...], Upgrade] = field(default_factory=dict)
    moved: dict[str, tuple[str, str]] = field(default_factory=dict)
    for_gpus: dict[str, tuple[str, str]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    local: set[str] = field(default_factory=set)
    gaps: list[str] = field(default_factory=list)

    def add(self, sides: Sides) -> None:
        self.local.update(sides.local)
        self.gaps += sides.gaps
        here: set[str] = set()
        elsewhere: dict[str, Path] = {}
        for before, after in sides.pairs:
            if sides.unresolved and not (self._is_frozen(before) and self._is_frozen(after)):
                self.gaps.append(sides.unresolved)
            moves = moves_between(before, after)
            self.moved |= {move.name: move.versions for move in moves if move.is_other_version}
            here.update(move.name for move in moves)
            elsewhere.update(dict.fromkeys(sorted(moved_elsewhere(before, after)), after.path))
            for number in range(len(self.requests) if moves else 0):
                self._try(number, before, after, moves)
        for name, file in elsewhere.items():
            if name not in here:
                self.gaps.append(
                    f"{name} moved in {file} only for another platform, Python or extra. "
                    "Check it there, or with --python."
                )

    def _is_frozen(self, lock: Lock) -> bool:
        """Whether it pins all that the checks need, as ``pip freeze`` does. Nothing else can move that."""
        has_ranges = any(entry.want.kind == "range" for entry in lock.packages.values())
        if has_ranges or lock.path.name in PROJECT_FILES:
            return False
        needs = {name for request in self.requests for name in needs_for(with_lock(request, lock))}
        return needs <= lock.packages.keys()

    def _try(self, number: int, before: Lock, after: Lock, moves: list[Move]) -> None:
        request = self.requests[number]
        earlier, later = with_lock(request, before), with_lock(request, after)
        names = used_by(earlier, before, after) | used_by(later, before, after)
        # What --with names is the same on both sides.
        names -= {want.name for want in parse_wants(request.options.requirements)}
        seen, by_index = [], defaultdict(list)
        for move in moves:
            if move.name not in names:
                continue
            self.used.add(move.name)
            if move.other_index:
                by_index[move.other_index].append(move.name)
            if move.is_for_gpus and request.device == "cpu":
                self.for_gpus[move.name] = move.versions
            elif move.is_other_version:
                seen.append(move)
        for index, packages in by_index.items():
            self.gaps.append(f"{after.path} now takes {some(packages)} from {index}, which was not tried.")
        # A requirements file is often exported from another lock file, and moves with it.
        key = (number, *((move.name, move.versions) for move in seen))
        if seen and key not in self.comparisons:
            trace = self.scratch / f"trace-{len(self.comparisons)}"
            self.comparisons[key] = _compare(earlier, later, seen, trace, self.progress)


def run_review(
    requests: Sequence[Request], ref: str, lock: Path | None, scratch: Path, progress: Callable[[str], None]
) -> Review:
    """The requests share their ``--python``. Without `lock`, every dependency file counts.

    `scratch` holds the earlier side's archives, which `with_culprits` needs too.
    """
    commit, python = commit_of(ref), version_of(requests[0].options.python)
    files = [Path(os.path.relpath(lock))] if lock else dependency_files(python)
    locks = [stated_in(file, python) for file in files]
    inputs = [file for stated in locks for file in (stated.path, *stated.included)]
    tally = _Tally(requests, scratch, progress)
    changes = Changes(Trees(commit, scratch.resolve(), inputs), python, locks)
    if lock is None:
        tally.gaps += changes.unread()
    for sides in read_sides(changes, progress):
        tally.add(sides)
    ordered = sorted(tally.comparisons.values(), key=lambda upgrade: _WORST_FIRST.index(upgrade.status))
    return Review(
        ref=ref,
        files=tuple(files),
        upgrades=tuple(ordered),
        unrelated={name: versions for name, versions in tally.moved.items() if name not in tally.used},
        for_gpus=tally.for_gpus,
        local=tuple(sorted(tally.local)),
        gaps=tuple(dict.fromkeys(tally.gaps)),
    )


def with_culprits(review: Review, progress: Callable[[str], None]) -> Review:
    """Search for the package and the release that brought each new fault. The verdict stays as it is."""
    budget, upgrades = Budget(), []
    for upgrade in review.upgrades:
        upgrades.append(replace(upgrade, culprits=tuple(find_culprits(upgrade, budget, progress))))
    return replace(review, upgrades=tuple(upgrades))


def _compare(
    earlier: Request, later: Request, moves: list[Move], trace: Path, progress: Callable[[str], None]
) -> Upgrade:
    today, candidate = run_both(earlier, later, trace, progress)
    results = (*candidate.report.results, *_not_as_locked(candidate, moves))
    candidate = replace(candidate, report=replace(candidate.report, results=results))
    upgrade = judge_upgrade(today, candidate, [move.name for move in moves])
    # What is in neither environment cannot be to blame.
    suspects = [move for move in moves if move.name in {*today.installed, *candidate.installed}]
    return replace(upgrade, suspects=tuple(suspects))


def _not_as_locked(candidate: Attempt, moves: Sequence[Move]) -> Iterator[Result]:
    """A pass must not speak for a version that did not run."""
    request = candidate.report.request
    if not candidate.installed:
        return
    for move in moves:
        version = candidate.installed.get(move.name)
        if move.after and not (move.after.want.allows(version) if version else not request.modules):
            reason = (
                f"{move.name} {move.after.version} could not be installed beside the rest, so it did not run."
            )
            yield about_config(request, move.name, reason)


def review_data(review: Review) -> dict[str, Any]:
    """What ``--json`` writes: the fields of the worst comparison, and then all of them."""
    comparisons = list(map(upgrade_data, review.upgrades))
    return (
        comparisons[0] if comparisons else {"schema": SCHEMA, "results": [], "moved": {}, "culprits": []}
    ) | {
        "status": review.status,
        "base": review.ref,
        "locks": list(map(str, review.files)),
        "unrelated": review.unrelated,
        "for_gpus": review.for_gpus,
        "local": list(review.local),
        "gaps": list(review.gaps),
        "comparisons": comparisons,
    }
