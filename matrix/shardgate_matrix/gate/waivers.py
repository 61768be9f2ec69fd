"""What a waiver covers. It names a fault by its cause."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from shardgate_compat.protocol import Crash, Result
from shardgate_compat.protocol.catalog import COMMAND
from shardgate_compat.protocol.verdict import Verdict
from shardgate_matrix.check.identity import cause_of, clusters, gist
from shardgate_matrix.check.needs import frameworks_in, modules_of
from shardgate_matrix.matrix.evidence import Evidence
from shardgate_matrix.project import LIBRARIES
from shardgate_matrix.project.choices import is_release

#: Other releases build other miniatures, which moves a measured figure a little.
_DRIFT = 0.1
_DRAFT_DAYS = 90
#: Causes that are too wide to waive without this other key.
NARROWED = {"scale": "scale", "crash": "exception", "import": "exception"}


@dataclass(frozen=True)
class Sighting:
    """One result, in the evidence that holds it."""

    evidence: Evidence
    result: Result
    repeat: str

    @property
    def cell(self) -> tuple[str, str]:
        """With its profile."""
        return self.evidence.unit.cell, self.evidence.unit.profile


@dataclass(frozen=True)
class Waiver:
    #: Its file and line.
    place: str
    checks: tuple[str, ...]
    subject: str
    model: str
    #: Requirements, all of which a cell must meet.
    versions: tuple[str, ...]
    reason: str
    #: The last day on which it holds, in UTC.
    expires: date
    #: Empty for any.
    configs: tuple[str, ...] = ()
    profiles: tuple[str, ...] = ()
    max_error: float | None = None
    cause: str = ""
    #: These narrow the cause. The second is a class, or a class, a colon and its message.
    scale: float | None = None
    exception: str = ""

    @property
    def title(self) -> str:
        what = [self.cause, self.scale and f"{self.scale:g}", self.exception]
        return f"{self.subject}, {self.model}: {' '.join(each for each in what if each)}"

    def names(self, result: Result) -> bool:
        """Whether the finding of a run that it is about is the one that it names."""
        return (
            self.cause in (result.cause, cause_of(result))
            and (self.scale is None or _is_scaled(result, self.scale))
            and (not self.exception or _raised(result, self.exception))
        )

    def is_about(self, seen: Sighting) -> bool:
        """Whether this is a run that it speaks of, whatever came of that run and under any versions."""
        unit, result = seen.evidence.unit, seen.result
        return (
            (result.subject, result.model) == (self.subject, self.model)
            and result.check in self.checks
            and unit.task in (self.configs or (unit.task,))
            and unit.profile in (self.profiles or (unit.profile,))
        )

    def admits(self, versions: Mapping[str, str]) -> bool:
        return all(
            is_release(version := versions.get(each.name, ""))
            and each.specifier.contains(version, prereleases=True)
            for each in map(Requirement, self.versions)
        )

    def objection(self, seen: Sighting, today: date) -> str:
        """Why it does not cover the fault of a run that it is about. Empty if it does."""
        error = seen.result.error
        if not self.names(seen.result):
            return "names another fault"
        if not self.admits(seen.evidence.versions):
            return f"is only for {' with '.join(self.versions)}"
        if self.max_error is not None and (error is None or error > self.max_error):
            return f"is only for an error of up to {self.max_error:g}"
        return f"expired on {self.expires}" if today > self.expires else ""


def _is_scaled(result: Result, scale: float) -> bool:
    """A factor near 1 is held to its distance from 1, or 1% too large would cover 9%."""
    found = result.scale or 0.0
    return all(math.isclose(found - shift, scale - shift, rel_tol=_DRIFT) for shift in (0, 1))


def _raised(result: Result, exception: str) -> bool:
    if not (result.crash and result.crash.exception):
        return gist(Verdict("fault", result.reason)) == gist(Verdict("fault", exception))
    name, colon, message = exception.partition(":")
    if result.crash.exception != name:
        return False
    return not colon or gist(result) == gist(Verdict("fault", crash=Crash(name, message.strip())))


def draft(sightings: Sequence[Sighting], today: date) -> str:
    """The narrowest waivers for one fault, as TOML. They are not valid until someone has given a reason."""

    def one_covers(first: Sighting, other: Sighting) -> bool:
        runs = {(each.evidence.unit.task, each.result.subject, each.result.model) for each in (first, other)}
        waiver = Waiver("", (), "", "", (), "", today, **_identity(first.result))
        return len(runs) == 1 and waiver.names(other.result)

    return "\n\n".join(_draft(group, today) for group in clusters(sightings, one_covers))


def _identity(result: Result) -> dict[str, Any]:
    """The keys that name its fault."""
    cause, crash = cause_of(result), result.crash
    if crash and crash.exception:
        return {"cause": cause, "exception": f"{crash.exception}: {crash.message}"}
    if NARROWED.get(cause) == "exception":
        return {"cause": cause, "exception": result.reason}
    if cause == "scale":
        return {"cause": cause, "scale": float(f"{result.scale:.6g}")}
    return {"cause": cause}


def _draft(sightings: Sequence[Sighting], today: date) -> str:
    first, evidence = sightings[0].result, [each.evidence for each in sightings]
    errors = [each.result.error or 0.0 for each in sightings]
    identity = _identity(first)
    # A cause alone does not say how wrong.
    is_sized = identity.keys() == {"cause"} and all(0 < error < math.inf for error in errors)
    libraries = frameworks_in(modules_of(shlex.split(first.model))) if first.subject == COMMAND else LIBRARIES
    keys = {
        "check": list(dict.fromkeys(each.result.check for each in sightings)),
        "subject": first.subject,
        "model": first.model,
        "config": [] if evidence[0].unit.task in ("checks", first.model) else evidence[0].unit.task,
        "profile": list(dict.fromkeys(each.unit.profile for each in evidence)),
        **identity,
        "max-error": float(f"{(1 + _DRIFT) * max(errors):.2g}") if is_sized else [],
        "versions": [span for name in libraries if (span := _span(name, evidence))],
        "reason": "",
    }
    return "\n".join(
        [
            "[[tool.shardgate.gate.waivers]]",
            *(f"{key} = {_toml(value)}" for key, value in keys.items() if value != []),
            f"expires = {today + timedelta(_DRAFT_DAYS)}",
        ]
    )


def _span(name: str, evidence: Sequence[Evidence]) -> str:
    found = [each.versions.get(name, "") for each in evidence]
    if not all(map(is_release, found)):
        return ""
    lowest, highest = (end(map(Version, found)).public for end in (min, max))
    return f"{name}=={lowest}" if lowest == highest else f"{name}>={lowest},<={highest}"


def _toml(value: object) -> str:
    text = json.dumps(value[0] if isinstance(value, list) and len(value) == 1 else value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
