"""The verdict of ``shardgate bump check``, and its JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from shardgate_compat.protocol import Status, to_data
from shardgate_matrix.check.report import SCHEMA, worst_status

Check = Literal["version", "places", "built", "step", "tag", "index", "api", "dependencies", "python"]


class CannotCompare(Exception):
    """Two releases cannot be compared. The message is a clause that says why."""


@dataclass(frozen=True)
class BumpResult:
    check: Check
    status: Status
    #: Whole sentences. Unless it passed, they say what to do.
    reason: str
    #: A line for each break, place or file that the reason sums up.
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class BumpReport:
    #: Of the distribution. Empty if the project does not say.
    name: str
    #: The one that was checked. Empty if there is none.
    version: str
    #: The last release on this line of history. Empty if there is none.
    last_release: str
    #: HEAD. Empty outside a repository.
    commit: str
    #: At most one for each check.
    results: tuple[BumpResult, ...]
    #: What was left out and why, and what else is worth knowing.
    notes: tuple[str, ...] = ()

    @property
    def status(self) -> Status:
        return worst_status(result.status for result in self.results)


def bump_data(report: BumpReport) -> dict[str, Any]:
    """What ``--json`` writes."""
    versions = {report.name or "project": report.version} if report.version else {}
    return {"schema": SCHEMA, "status": report.status, "versions": versions, **to_data(report)}
