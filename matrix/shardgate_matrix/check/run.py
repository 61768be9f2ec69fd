"""Runs a request: finds or builds its environment, plans for what that holds, and gathers the results."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from shardgate_compat.protocol import Event, Plan, Progress
from shardgate_compat.protocol.results import unchecked
from shardgate_matrix.cells import Cell, CellUnavailable, local_versions, prepare_cell, run_plan
from shardgate_matrix.check.acceptance import with_accepted
from shardgate_matrix.check.command import require_program
from shardgate_matrix.check.exported import with_exported_path
from shardgate_matrix.check.findings import enforced, row
from shardgate_matrix.check.known import with_known
from shardgate_matrix.check.options import TotalDeadline
from shardgate_matrix.check.plan import make_plan, needs_of
from shardgate_matrix.check.report import NotApplicable, Report
from shardgate_matrix.check.request import Request


def run_check(request: Request, progress: Callable[[str], None]) -> Report:
    """Check in the environment that the options describe. `progress` is told each step."""
    try:
        cell = cell_for(request, needs_for(request), progress)
    except CellUnavailable as error:
        return not_run(request, str(error))
    return with_accepted(check_in(cell, request, progress), cell.versions)


def cell_for(request: Request, needs: Sequence[str], progress: Callable[[str], None]) -> Cell:
    options = request.options
    return prepare_cell(
        options.requirements,
        python=options.python,
        needs=needs,
        progress=progress,
        modules=request.modules,
        lock=request.lock,
    )


def needs_for(request: Request) -> tuple[str, ...]:
    """The distributions that an environment built for this request must hold."""
    return needs_of(request, _at_hand(request))


def not_run(request: Request, reason: str) -> Report:
    """A report in which every check that would have run is unchecked."""
    planned = make_plan(request, {*_at_hand(request), *needs_for(request)})
    lost = [unchecked(job, check, reason) for job in planned.plan.jobs for check in job.checks]
    return Report(request, planned, (*lost, *planned.results))


def check_in(
    cell: Cell, request: Request, progress: Callable[[str], None], *, records_reads: bool = False
) -> Report:
    planned = make_plan(request, cell.versions)
    if not planned.plan.jobs:
        return Report(request, planned, planned.results, notes=cell.notes)
    if request.options.command:
        require_program(request.options.command, cell.python, list(cell.versions))
    progress("Importing the libraries")
    plan, left_out = with_exported_path(replace(planned.plan, records_reads=records_reads), cell)
    limit, start = request.options.total_deadline or TotalDeadline(math.inf), time.monotonic()
    outcome = run_plan(cell, plan, _narrator(plan, progress), limit.left)
    limit.used += time.monotonic() - start
    known = (with_known(result, outcome.versions, request.config) for result in outcome.results)
    results = (*(enforced(result, request.options) for result in known), *planned.results)
    idle = []
    for skipped in outcome.skipped:
        job = planned.plan.jobs[skipped.job]
        if skipped.check in request.checks:
            results += (unchecked(job, skipped.check, skipped.reason),)
        else:
            idle.append(NotApplicable(skipped.check, job.world, skipped.reason))
    notes = (*cell.notes, *left_out)
    return Report(
        request, planned, results, outcome.versions, outcome.python, notes, tuple(idle), outcome.reads
    )


def _at_hand(request: Request) -> set[str]:
    # A lock says which libraries its project trains with. Those that happen to be here are not its business.
    here = set(request.lock.packages if request.lock else local_versions())
    here |= {"torch", *(["accelerate"] if "transformers" in here and request.lock else [])}
    return {*here, *map(_name_in, request.options.requirements)}


def _name_in(requirement: str) -> str:
    """Whether the requirement is well formed is for `prepare_cell` to say."""
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip(), maxsplit=1)[0])


def _narrator(plan: Plan, progress: Callable[[str], None]) -> Callable[[Event], None]:
    def on_event(event: Event) -> None:
        if isinstance(event, Progress):
            progress(f"[{event.job + 1}/{len(plan.jobs)}] {row(plan.jobs[event.job])}: {event.doing}")

    return on_event
