"""Turns a worker's events into results, so that nothing passes that did not run on the cell's versions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from shardgate_compat.protocol import (
    BadInput,
    Event,
    Finished,
    Judged,
    Plan,
    Progress,
    Reads,
    Refused,
    Result,
    Skipped,
    Started,
)
from shardgate_compat.protocol.results import unchecked
from shardgate_matrix.cells.cell import Cell


@dataclass(frozen=True)
class PlanOutcome:
    #: The versions that the worker imported. Empty if it died before that.
    versions: dict[str, str]
    python: str
    #: In the order of the plan's jobs.
    results: tuple[Result, ...]
    #: The checks that do not apply, and so have no result.
    skipped: tuple[Skipped, ...] = ()
    #: None if the plan did not ask, or the worker did not finish.
    reads: Reads | None = None


class Ledger:
    def __init__(self, cell: Cell, plan: Plan, on_event: Callable[[Event], None]) -> None:
        self.finished = False
        self._cell = cell
        self._plan = plan
        self._on_event = on_event
        self._started = Started({}, "")
        self._doubt = "The worker did not say which versions it imported."
        self._results: list[list[Result]] = [[] for _ in plan.jobs]
        self._skipped: dict[tuple[int, str], Skipped] = {}
        self._current_job: int | None = None
        self._reads: Reads | None = None

    def add(self, event: Event) -> None:
        match event:
            case Refused():
                raise BadInput(event.message)
            case Started():
                self._started = event
                self._doubt = shadowing(self._cell, event.versions)
            case Progress():
                self._current_job = event.job
            case Judged():
                self._current_job = event.job
                if self._doubt and event.result.status != "unchecked":
                    # A fault goes too: it would be laid at the door of a release that did not run.
                    event = Judged(event.job, self._unchecked(event.job, event.result.check, self._doubt))
                self._results[event.job].append(event.result)
            case Skipped():
                self._skipped[event.job, event.check] = event
            case Reads():
                self._reads = event.joined(self._reads or Reads())
            case Finished():
                self.finished = True
        self._on_event(event)

    def close(self, ending: str, log: str) -> PlanOutcome:
        """Fill in what has no result. `ending` completes "The worker ...", and `log` is its last output."""
        reason = f"The worker {ending} with no verdict on this check."
        if log and not self.finished:
            reason += f" Its last output: {log.splitlines()[-1].strip()[:300]}"
        for index, job in enumerate(self._plan.jobs):
            # A check can have several runs, so no result shows that an interrupted job did them all.
            # Not even a fault does: it may be accepted.
            interrupted = index == self._current_job and not self.finished
            for check in job.checks:
                has_result = any(result.check == check for result in self._results[index])
                if has_result:
                    self._skipped.pop((index, check), None)
                if (interrupted or not has_result) and (index, check) not in self._skipped:
                    result = dataclasses.replace(
                        self._unchecked(index, check, reason), stacks=log, cause="worker"
                    )
                    self._results[index].append(result)
                    self._on_event(Judged(index, result))
        results = tuple(result for of_job in self._results for result in of_job)
        reads = self._reads if self.finished else None
        return PlanOutcome(
            self._started.versions, self._started.python, results, tuple(self._skipped.values()), reads
        )

    def _unchecked(self, index: int, check: str, reason: str) -> Result:
        job = self._plan.jobs[index]
        world = job.world or next((result.world for result in self._results[index]), 0)
        return unchecked(dataclasses.replace(job, world=world), check, reason)


def shadowing(cell: Cell, imported: dict[str, str]) -> str:
    """Why the versions that ran are not the cell's, or nothing if they are."""
    wrong = [
        f"{name} {version} was imported, but {installed or 'none'} is installed"
        for name, version in imported.items()
        if not _same_release(version, installed := cell.versions.get(canonicalize_name(name), ""))
    ]
    if not wrong:
        return ""
    return "; ".join(wrong) + ". Look for a copy on PYTHONPATH, or reinstall an editable checkout."


def _same_release(imported: str, installed: str) -> bool:
    try:
        one, other = Version(imported), Version(installed)
    except InvalidVersion:
        return imported == installed
    # PyPI's torch 2.9.1 calls itself 2.9.1+cu128, and DeepSpeed adds +unknown.
    return one == other if one.local and other.local else Version(one.public) == Version(other.public)
