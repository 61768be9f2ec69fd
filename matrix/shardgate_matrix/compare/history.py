"""What a bisection found, and its JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from shardgate_compat.protocol import Result, Status, to_data
from shardgate_matrix.check.identity import job_of
from shardgate_matrix.check.report import Report, report_data, worst
from shardgate_matrix.compare.attempts import Attempt, differences
from shardgate_matrix.compare.boundaries import Boundary, Side, Trail
from shardgate_matrix.index.releases import Release

_SIDES: dict[Status, Side] = {"pass": "good", "fault": "bad", "unchecked": "unknown"}


@dataclass(frozen=True)
class Candidate:
    release: Release
    #: None if it was not run.
    attempt: Attempt | None


@dataclass(frozen=True)
class Bisection:
    package: str
    good: Version
    bad: Version
    #: Every release from one end to the other, oldest first.
    steps: tuple[Candidate, ...]
    #: Of the first bad release, or else of the bad end.
    report: Report
    trail: Trail | None = None
    last_good: Version | None = None
    first_bad: Version | None = None
    #: Why there was nothing to search for, such as an end that is not what it was said to be.
    obstacle: str = ""
    #: The bad end's faults of other causes.
    others: tuple[Result, ...] = ()
    is_scan: bool = False
    #: Of a scan. Their positions are those of `steps`.
    boundaries: tuple[Boundary, ...] = ()

    @property
    def status(self) -> Status:
        if not self.is_scan:
            return "fault" if self.first_bad else "unchecked"
        return worst(result for step in self.steps for result in self.results_of(step))

    @property
    def culprits(self) -> list[Result]:
        """The fault that was followed, as the first bad release has it. A scan has its boundaries instead."""
        if self.is_scan or not (self.trail and self.first_bad):
            return []
        return [self.trail.result_in(self.report.results) or self.trail.fault]

    def results_of(self, step: Candidate) -> list[Result]:
        """Those that bear on the search: of the check that is followed, if one is."""
        results = step.attempt.report.results if step.attempt else ()
        if self.trail is None:
            return list(results)
        fault = self.trail.fault
        return [
            result for result in results if result.check == fault.check and job_of(result) == job_of(fault)
        ]

    def verdict(self, step: Candidate) -> tuple[Side, str] | None:
        """The side that a release is on, and why. None for one that the search did not need."""
        if step.attempt is None:
            return ("unknown", step.release.unusable) if step.release.unusable else None
        results = self.results_of(step)
        if self.trail is None or self.is_scan:
            status = worst(results)
            return _SIDES[status], next((r.reason for r in results if r.status == status), "It was not run.")
        result = self.trail.result_in(results)
        if result is None:
            return "unknown", next((r.reason for r in results if r.reason), "It has no such run.")
        side = self.trail.side_of(results)
        is_other = side != "bad" and result.status == "fault"
        return side, f"Another fault: {result.reason}" if is_other else result.reason

    def between(self, one: Version | None, other: Version | None) -> list[Version]:
        """The releases that had to be stepped over between two neighbours."""
        if one is None or other is None:
            return []
        versions = (step.release.version for step in self.steps)
        return [version for version in versions if min(one, other) < version < max(one, other)]

    def moved(self, one: Version | None, other: Version | None) -> dict[str, tuple[str, str]]:
        """The other packages that could not be held still between two releases."""
        attempts = {step.release.version: step.attempt for step in self.steps}
        first, second = one and attempts[one], other and attempts[other]
        found = differences(first, second) if first and second else {}
        return {name: pair for name, pair in found.items() if name != self.package}


def bisection_data(found: Bisection) -> dict[str, Any]:
    """What ``--json`` writes."""

    def gap(one: Version | None, other: Version | None) -> dict[str, Any]:
        stepped_over = list(map(str, found.between(one, other)))
        return {"stepped_over": stepped_over, "moved": to_data(found.moved(one, other))}

    versions = [step.release.version for step in found.steps]
    return report_data(found.report) | {
        "status": found.status,
        "package": found.package,
        "last_good": found.last_good and str(found.last_good),
        "first_bad": found.first_bad and str(found.first_bad),
        **gap(found.last_good, found.first_bad),
        "reason": found.obstacle,
        "followed": found.trail and to_data(found.trail.fault),
        "releases": [
            {
                "version": str(step.release.version),
                "verdict": verdict[0],
                "reason": verdict[1],
                "versions": step.attempt.report.versions if step.attempt else {},
            }
            for step in found.steps
            if (verdict := found.verdict(step))
        ],
        "boundaries": [
            {
                "before": str(versions[boundary.before]),
                "after": str(versions[boundary.after]),
                "new": to_data(boundary.new),
                "ended": to_data(boundary.ended),
                **gap(versions[boundary.before], versions[boundary.after]),
            }
            for boundary in found.boundaries
        ],
    }
