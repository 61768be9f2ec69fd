"""The verdict on each cell, from evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardgate_compat.protocol import Status, to_data
from shardgate_matrix.check.report import SCHEMA, worst
from shardgate_matrix.common.wording import listed
from shardgate_matrix.matrix.cell_list import Listing
from shardgate_matrix.matrix.evidence import Evidence, EvidenceUnit, Inputs, decisive, read_folder
from shardgate_matrix.matrix.spec import CellSpec
from shardgate_matrix.matrix.tasks import Digests, tasks_of
from shardgate_matrix.project import Project

__all__ = ["Grid", "Row", "grid_data", "judge_evidence"]

_INPUTS = {"config": "the config or the declaration", "code": "your code", "shardgate": "shardgate"}


@dataclass(frozen=True)
class Row:
    spec: CellSpec
    profile: str
    #: For each task that has any.
    evidence: tuple[Evidence, ...]
    #: Why the other tasks have none.
    lacking: tuple[str, ...] = ()
    #: Whether nothing had to be run.
    reused: bool = False

    @property
    def status(self) -> Status:
        found = worst(result for each in self.evidence for result in each.results)
        return "unchecked" if found == "pass" and self.lacking else found


@dataclass(frozen=True)
class Grid:
    rows: tuple[Row, ...]
    #: What keeps it from passing, whatever its rows say.
    gaps: tuple[str, ...]
    notes: tuple[str, ...] = ()
    #: Why evidence could not be written.
    unsaved: tuple[str, ...] = ()

    @property
    def status(self) -> Status:
        statuses = {row.status for row in self.rows}
        if "fault" in statuses:
            return "fault"
        return "pass" if statuses == {"pass"} and not self.gaps else "unchecked"


def judge_evidence(project: Project, listing: Listing, profiles: Sequence[str]) -> Grid:
    """From the evidence folder alone. What is missing, stale or unreadable is never a pass."""
    folder, digests = read_folder(project.evidence), Digests(project)
    by_unit: dict[EvidenceUnit, list[Evidence]] = {}
    for each in folder.files.values():
        by_unit.setdefault(each.unit, []).append(each)
    rows = []
    for profile in profiles:
        for spec in listing.cells:
            evidence, lacking = [], []
            for task in tasks_of(project):
                inputs, found = (
                    digests.inputs(spec, task),
                    by_unit.get(EvidenceUnit(spec.name, profile, task.name), []),
                )
                if current := decisive(each for each in found if each.inputs == inputs):
                    evidence.append(current)
                else:
                    remedy = "shardgate matrix run" + (
                        f" --profile {profile}" if profile != project.profiles[0] else ""
                    )
                    lacking.append(f"{task.name}: {_why_none(found, inputs)}. `{remedy}` makes it.")
            rows.append(Row(spec, profile, tuple(evidence), tuple(lacking), reused=True))
    return Grid(tuple(rows), (*listing.gaps, *folder.unreadable.values()))


def _why_none(found: Sequence[Evidence], inputs: Inputs) -> str:
    if not found:
        return "there is no evidence"
    last = max(found, key=lambda each: each.time).inputs
    changed = (words for name, words in _INPUTS.items() if getattr(last, name) != getattr(inputs, name))
    return f"the evidence is stale, from before a change to {listed(changed)}"


def grid_data(grid: Grid) -> dict[str, Any]:
    """What ``--json`` writes."""
    return {
        "schema": SCHEMA,
        "status": grid.status,
        "gaps": list(grid.gaps),
        "cells": [
            {
                "cell": row.spec.name,
                "profile": row.profile,
                "status": row.status,
                "versions": row.evidence[0].versions if row.evidence else {},
                "reused": row.reused,
                "lacking": list(row.lacking),
                "bounds": [to_data(bound) for each in row.evidence for bound in each.bounds],
            }
            for row in grid.rows
        ],
        "results": [
            {**to_data(each.unit), **to_data(result), "repeat": repeat or None}
            for row in grid.rows
            for each in row.evidence
            for result, repeat in zip(each.results, each.repeats, strict=True)
        ],
    }
