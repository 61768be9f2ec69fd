"""The verdict on each cell, from evidence."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from more_itertools import map_reduce

from shardgate_compat.protocol import Status, to_data
from shardgate_matrix.check.report import SCHEMA, worst, worst_status
from shardgate_matrix.matrix.cell_list import Listing
from shardgate_matrix.matrix.evidence import (
    NOT_OF_THE_PROJECT,
    Evidence,
    EvidenceUnit,
    decisive,
    misses_the_project,
    read_folder,
)
from shardgate_matrix.matrix.freshness import rule_of
from shardgate_matrix.matrix.sameness import Sameness, compare_environments
from shardgate_matrix.matrix.spec import CellSpec
from shardgate_matrix.matrix.tasks import Digests, tasks_of
from shardgate_matrix.project import Project


@dataclass(frozen=True)
class Row:
    spec: CellSpec
    profile: str
    #: For each task that has any. After a run, other runners' faults follow.
    evidence: tuple[Evidence, ...]
    #: Why the other tasks have none.
    lacking: tuple[str, ...] = ()
    #: Whether nothing had to be run.
    reused: bool = False

    @property
    def status(self) -> Status:
        found = worst(result for record in self.evidence for result in record.results)
        return "unchecked" if found == "pass" and self.lacking else found


@dataclass(frozen=True)
class Grid:
    rows: tuple[Row, ...]
    #: What keeps it from passing, whatever its rows say.
    gaps: tuple[str, ...]
    notes: tuple[str, ...] = ()
    #: Why evidence could not be written.
    unsaved: tuple[str, ...] = ()

    @cached_property
    def sameness(self) -> Sameness:
        return compare_environments([record for row in self.rows for record in row.evidence])

    @property
    def status(self) -> Status:
        found = worst_status(row.status for row in self.rows)
        return "unchecked" if found == "pass" and self.gaps else found


def judge_evidence(project: Project, listing: Listing, profiles: Sequence[str]) -> Grid:
    """From the evidence folder alone. What is missing, stale or unreadable is never a pass."""
    folder, digests, rule = read_folder(project.evidence), Digests(project), rule_of(project)
    by_unit = map_reduce(folder.files.values(), lambda record: record.unit)
    rows = []
    for profile, spec in itertools.product(profiles, listing.cells):
        evidence, lacking = [], []
        remedy = "shardgate matrix run" + (f" --profile {profile}" if profile != project.profiles[0] else "")
        for task in tasks_of(project):
            inputs, counting, why = digests.inputs(spec, task), [], "there is no evidence"
            found = by_unit.get(EvidenceUnit(spec.name, profile, task.name), [])
            for record in sorted(found, key=lambda record: record.time):
                if objection := record.objection(rule, spec, digests.changes_since(inputs, record)):
                    why = f"the evidence {objection}"
                else:
                    counting.append(record)
            if current := decisive(counting):
                evidence.append(current)
            else:
                lacking.append(f"{task.name}: {why}. `{remedy}` makes it.")
        if not lacking and digests.has_code and misses_the_project(evidence):
            lacking.append(NOT_OF_THE_PROJECT)
        rows.append(Row(spec, profile, tuple(evidence), tuple(lacking), reused=True))
    return Grid(tuple(rows), (*listing.gaps, *folder.unreadable.values()))


def grid_data(grid: Grid) -> dict[str, Any]:
    """What ``--json`` writes."""
    return {
        "schema": SCHEMA,
        "status": grid.status,
        "gaps": list(grid.gaps),
        "drift": grid.sameness.data,
        "cells": [
            {
                "cell": row.spec.name,
                "profile": row.profile,
                "status": row.status,
                "computes": grid.sameness.letters.get((row.spec.name, row.profile)),
                "versions": row.evidence[0].versions if row.evidence else {},
                "reused": row.reused,
                "lacking": list(row.lacking),
                "bounds": [to_data(bound) for record in row.evidence for bound in record.bounds],
            }
            for row in grid.rows
        ],
        "results": [
            {**to_data(record.unit), **to_data(result), "repeat": repeat or None}
            for row in grid.rows
            for record in row.evidence
            for result, repeat in zip(record.results, record.repeats, strict=True)
        ],
    }
