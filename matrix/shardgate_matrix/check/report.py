"""The verdict of one run of ``shardgate check``, and its JSON."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shardgate_compat.protocol import Adjustment, Reads, Result, Status, to_data
from shardgate_compat.protocol.secrets import masked_words
from shardgate_matrix.check.plan import Planned
from shardgate_matrix.check.request import Request, repeat_command

SCHEMA = 1
EXIT_STATUS: dict[Status, int] = {"pass": 0, "fault": 1, "unchecked": 3}


def worst_status(statuses: Iterable[Status]) -> Status:
    """A fault outranks all else. A pass takes at least one status, and nothing but passes."""
    found = set(statuses)
    if "fault" in found:
        return "fault"
    return "pass" if found == {"pass"} else "unchecked"


def worst(results: Iterable[Result]) -> Status:
    """What is accepted stands in the way of nothing."""
    return worst_status(result.status if result.is_blocking else "pass" for result in results)


@dataclass(frozen=True)
class NotApplicable:
    """A check that has nothing to judge in a command, such as `resume` where nothing is saved."""

    check: str
    #: As it was asked for: 0 if the command decides.
    world: int
    reason: str


@dataclass(frozen=True)
class Report:
    request: Request
    planned: Planned
    results: tuple[Result, ...]
    #: Of the libraries that the cell imported. Empty if nothing ran.
    versions: dict[str, str] = field(default_factory=dict)
    python: str = ""
    #: What there is to say about the environment, such as which versions had to move.
    notes: tuple[str, ...] = ()
    not_applicable: tuple[NotApplicable, ...] = ()
    reads: Reads | None = None

    @property
    def status(self) -> Status:
        return worst(self.results)

    @property
    def gaps(self) -> list[Result]:
        return [result for result in self.results if result.status == "unchecked" and not result.accepted]

    @property
    def adjustments(self) -> tuple[Adjustment, ...]:
        """The planner's and the worker's, each once."""
        inside = (change for result in self.results for change in result.adjustments)
        return tuple(dict.fromkeys((*self.planned.adjustments, *inside)))


def report_data(report: Report) -> dict[str, Any]:
    """What ``--json`` writes."""
    options = report.request.options
    return {
        "schema": SCHEMA,
        "status": report.status,
        "versions": report.versions,
        "python": report.python,
        "config": None if options.config is None else str(options.config),
        "command": masked_words(options.command) or None,
        "device": report.request.device,
        "seed": options.seed,
        "warnings": list(report.request.config.warnings),
        "notes": list(report.notes),
        "left_out": to_data(report.planned.left_out),
        "not_applicable": to_data(report.not_applicable),
        "adjustments": to_data(report.adjustments),
        "results": [
            to_data(result)
            | {"repeat": repeat_command(options, [result]) if result.status == "fault" else None}
            for result in report.results
        ],
    }
