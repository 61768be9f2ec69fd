"""Runs what is missing, and reads all that the gate judges."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_matrix.bump.check import check_version
from shardgate_matrix.cells.sources import has_gpu
from shardgate_matrix.common.git import head_commit, is_dirty
from shardgate_matrix.gate.decision import Gathered, judge
from shardgate_matrix.gate.policy import Policy, read_policy
from shardgate_matrix.gate.proof import demands_of, objection
from shardgate_matrix.gate.verdict import Checkout, GateVerdict
from shardgate_matrix.matrix.cell_list import Listing, list_cells
from shardgate_matrix.matrix.evidence import EvidenceUnit, read_folder
from shardgate_matrix.matrix.machine import mismatch
from shardgate_matrix.matrix.run import run_matrix
from shardgate_matrix.project import Project

_Progress = Callable[[str], None]
_HELD = "An environment with a fault is not run again. If it has changed, use `shardgate matrix run`."


def run_gate(
    project: Project, *, run: bool, version: str | None, until: datetime | None, progress: _Progress
) -> GateVerdict:
    """Call it inside `open_project`. Without `run`, no check and no test is run."""
    policy = read_policy(project.document)
    if version is not None and "bump" not in policy.require:
        raise BadInput("VERSION would not be checked: bump is not in require of [tool.shardgate.gate].")
    gathered = Gathered(_checkout(project))
    # The quickest comes first, so that a wrong setting does not show only after the matrix has run.
    if "bump" in policy.require:
        progress("Checking the version")
        gathered = replace(gathered, bump=check_version(Path.cwd(), version))
    if "audit" in policy.require:
        from shardgate_matrix.audit.run import audit_project

        audit = audit_project(project, run=run, progress=progress, same_commit=policy.same_commit)
        gathered = replace(gathered, audit=audit)
    if "matrix" in policy.require:
        listing = list_cells(project, until)
        notes = (f"Releases after {until:%Y-%m-%d %H:%M} UTC are left out.",) if until else ()
        gathered = _read(project, listing, replace(gathered, notes=notes))
        if run:
            gathered = _run(project, listing, gathered, policy, progress)
    return judge(gathered, policy)


def _checkout(project: Project) -> Checkout:
    return Checkout(
        name=str(project.document.get("project", "name") or Path.cwd().name),
        commit=head_commit(),
        dirty=is_dirty(),
        now=datetime.now(timezone.utc),
    )


def _read(project: Project, listing: Listing, gathered: Gathered) -> Gathered:
    return replace(
        gathered,
        checkout=_checkout(project),
        demands=tuple(demands_of(project, listing)),
        unlisted=listing.gaps,
        folder=read_folder(project.evidence),
    )


def _run(
    project: Project, listing: Listing, before: Gathered, policy: Policy, progress: _Progress
) -> Gathered:
    # A new run would replace the evidence of the fault, and the gate could be tried until it passed.
    held = {(cell.spec.name, cell.profile) for cell in judge(before, policy).cells if cell.status == "fault"}
    refused = _refused(before, policy)
    environments = {}
    for profile, force in itertools.product(project.profiles, (False, True)):
        cells = {
            spec: why
            for spec, why in listing.cells.items()
            if (spec.name, profile) not in held and ((spec.name, profile) in refused) == force
        }
        if not cells or not (profile == "cpu" or has_gpu()):
            continue
        grid = run_matrix(project, replace(listing, cells=cells), profile, progress, force=force)
        if grid.unsaved:
            raise BadInput(f"{grid.unsaved[0]}\nThe gate judges only evidence that was saved.")
        for each in (evidence for row in grid.rows for evidence in row.evidence):
            # What this machine cannot run says nothing against a runner's evidence.
            if each.versions and (profile == "cpu" or not mismatch(profile, each.gpus)):
                environments[each.unit] = each.environment
    after = _read(project, listing, before)
    return replace(
        after,
        demands=tuple(replace(each, environment=environments.get(each.unit, "")) for each in after.demands),
        notes=(*after.notes, *([_HELD] if held else [])),
    )


def _refused(gathered: Gathered, policy: Policy) -> set[tuple[str, str]]:
    """The cells and profiles with evidence that the matrix would reuse, and none that the policy takes."""
    by_unit = {demand.unit: demand for demand in gathered.demands}
    refused: set[EvidenceUnit] = set()
    taken: set[EvidenceUnit] = set()
    for each in gathered.folder.files.values():
        if (demand := by_unit.get(each.unit)) and each.inputs == demand.inputs and each.is_finished:
            (refused if objection(demand, each, policy, gathered.checkout) else taken).add(each.unit)
    return {(unit.cell, unit.profile) for unit in refused - taken}
