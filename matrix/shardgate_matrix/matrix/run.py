"""Runs the tasks of each cell, unless there is evidence of the very same run."""

from __future__ import annotations

import contextlib
import itertools
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardgate_compat.protocol import BadInput, Reads, Result, Side
from shardgate_compat.protocol.catalog import COMMAND, DRIFT
from shardgate_compat.protocol.wording import listed
from shardgate_compat.stamp import time_now
from shardgate_compat.stamp.installed import have_changed
from shardgate_compat.stamp.snapshot import Snapshot
from shardgate_matrix.cells import Cell, CellUnavailable
from shardgate_matrix.cells.cache import default_cache, digest
from shardgate_matrix.cells.sources import redact
from shardgate_matrix.check.needs import FRAMEWORKS
from shardgate_matrix.check.report import NotApplicable, Report
from shardgate_matrix.check.request import repeat_command
from shardgate_matrix.check.run import check_in, not_run
from shardgate_matrix.check.scale import worlds_of
from shardgate_matrix.compare.drift import with_drift
from shardgate_matrix.matrix.bounds import BoundFinder, crashes_in
from shardgate_matrix.matrix.cell_list import Listing
from shardgate_matrix.matrix.copies import outdated_copy
from shardgate_matrix.matrix.evidence import (
    NOT_OF_THE_PROJECT,
    Bound,
    Evidence,
    EvidenceUnit,
    decisive,
    misses_the_project,
    read_folder,
    save,
)
from shardgate_matrix.matrix.footing import footing_of
from shardgate_matrix.matrix.freshness import Rule, rule_of
from shardgate_matrix.matrix.inputs import PACKAGES, environment_digest, installed_for, runner_of
from shardgate_matrix.matrix.machine import cells_at_once, gpus_of, mismatch, side_by_side
from shardgate_matrix.matrix.rows import Grid, Row
from shardgate_matrix.matrix.spec import CellSpec, device_of
from shardgate_matrix.matrix.suite import run_suite, suite_not_run
from shardgate_matrix.matrix.tasks import Digests, MatrixTask, cell_of, request_in, tasks_of
from shardgate_matrix.project import Project

_Progress = Callable[[str], None]


def run_matrix(
    project: Project,
    listing: Listing,
    profile: str,
    progress: _Progress,
    *,
    jobs: int | None = None,
    force: bool = False,
    bounds: bool = True,
    rule: Rule | None = None,
) -> Grid:
    """Each task's evidence is saved as soon as it ends. With `force`, none is reused."""
    with contextlib.suppress(OSError):  # A job may list the folder above it. Saving says what is wrong.
        project.evidence.mkdir(parents=True, exist_ok=True)
    run = _Run(project, profile, force, rule or rule_of(project), Digests(project))
    specs, ended = list(listing.cells), itertools.count(1)
    world = max((world for request in project.requests for world in worlds_of(request)), default=1)

    def work(spec: CellSpec, tell: _Progress) -> Row:
        row = run.cell(spec, lambda doing: tell(f"{spec.name}: {doing}"))
        tell(f"[{next(ended)}/{len(specs)}] {spec.name}: {row.status}{' (unchanged)' if row.reused else ''}")
        return row

    with default_cache().in_use():
        rows = side_by_side(work, specs, jobs or (cells_at_once(world) if profile == "cpu" else 1), progress)
        if bounds:
            finder = BoundFinder(project, specs, progress)
            rows = [run.with_bounds(row, finder) for row in rows]
    rows = [run.with_other_faults(row) for row in rows]
    others = [name for name in project.profiles if name != profile]
    notes = (f"This ran the profile {profile}. --profile runs {listed(others)}.",) if others else ()
    return Grid(tuple(rows), listing.gaps, notes, tuple(run.unsaved))


@dataclass(frozen=True)
class _Run:
    project: Project
    profile: str
    force: bool
    rule: Rule
    digests: Digests
    unsaved: list[str] = field(default_factory=list)

    def cell(self, spec: CellSpec, progress: _Progress) -> Row:
        project, obstacle = self.project, ""
        try:
            cell = cell_of(spec, project, progress)
        except CellUnavailable as error:
            cell, obstacle = Cell(Path(), {}), str(error)
        environment = environment_digest(cell)
        evidence, reused = [], True
        for task in tasks_of(project):
            with self._turn(EvidenceUnit(spec.name, self.profile, task.name), progress):
                found = None if self.force or obstacle else self._reusable(spec, task, cell, environment)
                if not found:
                    found, reused = self._task(spec, task, cell, environment, obstacle, progress), False
                    self._save(found)
            evidence.append(found)
        copies = {outdated_copy(record, project, self.digests.tree) for record in evidence} - {""}
        lacking = [f"The run is from before a change to {copy}." for copy in sorted(copies)]
        if self.digests.has_code and misses_the_project(evidence):
            lacking.append(NOT_OF_THE_PROJECT)
        return Row(spec, self.profile, tuple(evidence), tuple(lacking), reused)

    def _earlier(self, spec: CellSpec, task: MatrixTask) -> Iterator[tuple[Evidence, list[str]]]:
        """All that there is of the task, each with what has changed since."""
        unit, inputs = EvidenceUnit(spec.name, self.profile, task.name), self.digests.inputs(spec, task)
        for record in read_folder(self.project.evidence, unit).files.values():
            yield record, self.digests.changes_since(inputs, record)

    def _reusable(self, spec: CellSpec, task: MatrixTask, cell: Cell, environment: str) -> Evidence | None:
        """Evidence of the very run that this would be."""
        tree, same = self.digests.tree, []
        for record, changes in self._earlier(spec, task):
            # The cell is at hand, so it can say itself whether a change of packages has reached it.
            others = [change for change in changes if change != PACKAGES]
            if record.environment == environment and not record.objection(self.rule, spec, others):
                same.append(record)
        found = decisive(record for record in same if not tree.uncompared(record))
        if not (found and found.is_finished):
            return None
        if found.checkout == tree.identity and have_changed(found.installed):
            self._save(found := replace(found, installed=installed_for(cell), runner=runner_of(tree)))
        return found

    def with_other_faults(self, row: Row) -> Row:
        """A pass here does not clear a fault that another runner found."""
        shown = {(record.unit, record.time) for record in row.evidence}
        faults = []
        for task in tasks_of(self.project):
            for record, changes in self._earlier(row.spec, task):
                is_other_fault = record.status == "fault" and (record.unit, record.time) not in shown
                if is_other_fault and not record.objection(self.rule, row.spec, changes):
                    faults.append(record)
        return replace(row, evidence=(*row.evidence, *faults))

    def with_bounds(self, row: Row, finder: BoundFinder) -> Row:
        """Look for the bound that fixes each crash, where no earlier run has."""
        evidence = []
        for task, record in zip(tasks_of(self.project), row.evidence, strict=True):
            found: list[Bound] = []
            for crash in crashes_in(record):
                if task.request and all(bound.crash != crash.reason for bound in record.bounds):
                    request = request_in(task.request, row.spec, self.project, self.profile)
                    found += filter(None, [finder.bound(row.spec, request, crash)])
            evidence.append(replace(record, bounds=(*record.bounds, *found)))
            if found:
                self._save(evidence[-1])
        return replace(row, evidence=tuple(evidence))

    @contextlib.contextmanager
    def _turn(self, unit: EvidenceUnit, progress: _Progress) -> Iterator[None]:
        """A second run waits here, and then finds the evidence of the first."""
        key = digest([str(self.project.evidence.resolve()), unit.stem])
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # Without the lock both run it, which is only slower.
                stack.enter_context(default_cache().lock(key, lambda: progress("Waiting for another run")))
            yield

    def _task(
        self,
        spec: CellSpec,
        task: MatrixTask,
        cell: Cell,
        environment: str,
        obstacle: str,
        progress: _Progress,
    ) -> Evidence:
        project, profile, start = self.project, self.profile, time.monotonic()
        inputs = self.digests.inputs(spec, task)
        snapshot, installed = Snapshot(Path.cwd()), installed_for(cell)
        gpus: tuple[str, ...] = ()
        reads: Reads | None = None
        if profile != "cpu" and not obstacle:
            obstacle = mismatch(profile, gpus := gpus_of(cell))
        python, notes = "", list(cell.notes)
        idle: tuple[NotApplicable, ...] = ()
        signatures: tuple[Result, ...] = ()
        if task.request:
            report = self._check(spec, task, cell, obstacle, progress)
            python, idle, reads = report.python, report.not_applicable, report.reads
            results = tuple(itertools.filterfalse(_is_signature, report.results))
            signatures = tuple(filter(_is_signature, report.results)) if report.versions else ()
            notes += _remarks(report, spec)
        elif obstacle:
            results = (suite_not_run(obstacle, profile),)
        else:
            progress("Running pytest")
            result, reads = run_suite(cell, project.pytest or (), project.pytest_deadline, profile)
            results = (result,)
        files, ran_project = footing_of(task, project, snapshot, reads, installed)
        return Evidence(
            unit=EvidenceUnit(spec.name, profile, task.name),
            inputs=inputs,
            files=files,
            ran_project=ran_project,
            installed=installed,
            checkout=snapshot.tree.identity,
            runner=runner_of(snapshot.tree),
            results=results,
            repeats=tuple(self._repeat(spec, task, r) if r.status == "fault" else "" for r in results),
            versions=cell.versions,
            environment=environment,
            python=python or spec.python,
            device=device_of(profile),
            gpus=gpus,
            commit=self.rule.commit,
            dirty=self.rule.dirty,
            time=time_now(),
            seconds=round(time.monotonic() - start, 1),
            notes=tuple(notes),
            not_applicable=idle,
            signatures=signatures,
        )

    def _check(
        self, spec: CellSpec, task: MatrixTask, cell: Cell, obstacle: str, progress: _Progress
    ) -> Report:
        assert task.request
        request = request_in(task.request, spec, self.project, self.profile)
        request = with_drift(replace(request, side=Side("", leads=True)))
        try:
            if obstacle:
                return not_run(request, obstacle)
            return check_in(cell, request, progress, records_reads=True)
        except BadInput as error:
            # Such as a model that is younger than this cell's transformers. The other cells may take it.
            return not_run(request, str(error))

    def _repeat(self, spec: CellSpec, task: MatrixTask, result: Result) -> str:
        if task.request and not spec.as_of:
            options = request_in(task.request, spec, self.project, self.profile).options
            return redact(repeat_command(options, [result]))
        return shlex.join(
            ["shardgate", "matrix", "run", "--cell", spec.name, "--profile", self.profile, "--force"]
        )

    def _save(self, evidence: Evidence) -> None:
        try:
            save(self.project.evidence, evidence)
        except BadInput as error:
            self.unsaved.append(str(error))


def _is_signature(result: Result) -> bool:
    """As the last check, drift may be the only one to say that the job failed, and that is a verdict."""
    return result.check == DRIFT and not result.cause == result.subject == COMMAND


def _remarks(report: Report, spec: CellSpec) -> list[str]:
    notes = list(report.request.config.warnings)
    idle = [name for name, _ in spec.pins if name in FRAMEWORKS and name not in report.versions]
    if idle and report.versions:
        notes.append(f"No check imported {listed(idle, 'or')}, so the verdict says nothing of that version.")
    return notes
