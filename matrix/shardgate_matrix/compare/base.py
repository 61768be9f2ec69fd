"""``upgrade --base``: the lock files of a git ref against those of the working tree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardgate_compat.protocol import Result, Status
from shardgate_matrix.cells.interpreters import version_of
from shardgate_matrix.cells.locks import Lock, read_lock
from shardgate_matrix.cells.wants import parse_wants
from shardgate_matrix.check.plan import CONFIG_CHECK
from shardgate_matrix.check.report import SCHEMA
from shardgate_matrix.check.request import Request
from shardgate_matrix.compare.attempts import Attempt
from shardgate_matrix.compare.culprits import find_culprits
from shardgate_matrix.compare.moves import Move, commit_of, lock_at, lock_files, moves_between, used_by
from shardgate_matrix.compare.upgrade import Upgrade, judge_upgrade, run_both, upgrade_data

__all__ = ["Review", "review_data", "run_review"]

_WORST_FIRST: tuple[Status, ...] = ("fault", "unchecked", "pass")


@dataclass(frozen=True)
class Review:
    ref: str
    files: tuple[Path, ...]
    #: One for each config or command that uses something which moved, the worst first.
    upgrades: tuple[Upgrade, ...]
    #: The moves that no check uses, and those that only a GPU would show.
    unrelated: dict[str, tuple[str, str]]
    for_gpus: dict[str, tuple[str, str]]
    #: The folders and archives that only one side names. Neither side installs them.
    local: tuple[str, ...]

    @property
    def is_settled(self) -> bool:
        """Whether the worst comparison gives the verdict."""
        return bool(self.upgrades) and not (self.local and self.upgrades[0].status == "pass")

    @property
    def status(self) -> Status:
        # A move of torch takes its CUDA libraries along, and is still worth a verdict.
        if self.is_settled:
            return self.upgrades[0].status
        return "unchecked" if self.for_gpus or self.local else "pass"


def run_review(requests: Sequence[Request], ref: str, progress: Callable[[str], None]) -> Review:
    """The requests share their ``--lock`` and ``--python``. Without the first, every lock file counts."""
    options, commit = requests[0].options, commit_of(ref)
    python, files = version_of(options.python), [options.lock] if options.lock else lock_files()
    upgrades: dict[tuple[object, ...], Upgrade] = {}
    every: dict[str, tuple[str, str]] = {}
    for_gpus: dict[str, tuple[str, str]] = {}
    used: set[str] = set()
    local: set[str] = set()
    for file in files:
        before, after = lock_at(commit, file, python), read_lock(file, python)
        moves = moves_between(before, after)
        local |= set(before.local) ^ set(after.local) if before.packages else set()
        every |= {move.name: move.versions for move in moves}
        for number, request in enumerate(requests if moves else ()):
            earlier, later = _with_lock(request, before), _with_lock(request, after)
            names = used_by(earlier, before, after) | used_by(later, before, after)
            # What --with names is the same on both sides.
            names -= {want.name for want in parse_wants(request.options.requirements)}
            used |= names & {move.name for move in moves}
            unseen = [m for m in moves if m.name in names and m.is_for_gpus and request.device == "cpu"]
            for_gpus |= {move.name: move.versions for move in unseen}
            seen = [move for move in moves if move.name in names and move not in unseen]
            # A requirements file is often exported from another lock file, and moves with it.
            key = (number, *((move.name, move.versions) for move in seen))
            if seen and key not in upgrades:
                upgrades[key] = _compare(earlier, later, seen, progress)
    ordered = sorted(upgrades.values(), key=lambda upgrade: _WORST_FIRST.index(upgrade.status))
    unrelated = {name: versions for name, versions in every.items() if name not in used}
    return Review(ref, tuple(files), tuple(ordered), unrelated, for_gpus, tuple(sorted(local)))


def _with_lock(request: Request, lock: Lock) -> Request:
    return replace(request, lock=lock, options=replace(request.options, lock=lock.path))


def _compare(earlier: Request, later: Request, moves: list[Move], progress: Callable[[str], None]) -> Upgrade:
    today, candidate = run_both(earlier, later, progress)
    results = (*candidate.report.results, *_not_as_locked(candidate, moves))
    candidate = replace(candidate, report=replace(candidate.report, results=results))
    upgrade = judge_upgrade(today, candidate, [move.name for move in moves])
    # What is in neither environment cannot be to blame.
    suspects = [move for move in moves if move.name in {*today.installed, *candidate.installed}]
    return replace(upgrade, culprits=tuple(find_culprits(upgrade, suspects, progress)))


def _not_as_locked(candidate: Attempt, moves: Sequence[Move]) -> Iterator[Result]:
    """A pass must not speak for a version that did not run."""
    request = candidate.report.request
    for move in moves if candidate.installed else ():
        version = candidate.installed.get(move.name)
        if move.after and not (move.after.want.allows(version) if version else not request.modules):
            reason = (
                f"{move.name} {move.after.version} could not be installed beside the rest, so it did not run."
            )
            yield Result(
                CONFIG_CHECK, "", "", 0, "unchecked", reason, variant=move.name, device=request.device
            )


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
        "comparisons": comparisons,
    }
