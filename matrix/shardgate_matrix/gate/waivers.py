"""What a waiver covers. A fault is named by its diagnosis, the sentence that says what is wrong."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

from packaging.requirements import Requirement
from packaging.version import Version

from shardgate_compat.protocol import Result
from shardgate_matrix.check.identity import same_fault, stopped
from shardgate_matrix.matrix.evidence import Evidence
from shardgate_matrix.project import LIBRARIES
from shardgate_matrix.project.choices import is_release

__all__ = ["Sighting", "Waiver", "diagnosis", "draft", "says"]

#: What a reason adds about one run or one check, and not about the fault.
_ASIDES = re.compile(
    r"^It follows from the gradient\. | It is intermittent: a second run passed\.$"
    r"| It reads \S+ where truth is \S+"
)
#: A number that stands alone, and so is no part of a tensor's name.
_NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?%?)(?!\w|\.\w)")
#: Other releases build other miniatures, which moves a measured figure a little.
_DRIFT = 0.1
_DRAFT_DAYS = 90


@dataclass(frozen=True)
class Sighting:
    """One result, in the evidence that holds it."""

    evidence: Evidence
    result: Result
    repeat: str


@dataclass(frozen=True)
class Waiver:
    #: Its file and line.
    place: str
    checks: tuple[str, ...]
    subject: str
    model: str
    fault: str
    #: Requirements, all of which a cell must meet.
    versions: tuple[str, ...]
    reason: str
    #: The last day on which it holds, in UTC.
    expires: date
    #: Empty for any.
    configs: tuple[str, ...] = ()
    profiles: tuple[str, ...] = ()
    max_error: float | None = None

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
        if not says(seen.result, self.fault):
            return "names another fault"
        if not self.admits(seen.evidence.versions):
            return f"is only for {' with '.join(self.versions)}"
        if self.max_error is not None and (error is None or error > self.max_error):
            return f"is only for an error of up to {self.max_error:g}"
        return f"expired on {self.expires}" if today > self.expires else ""


def diagnosis(result: Result) -> str:
    return " ".join(_ASIDES.sub("", result.reason).split())


def says(result: Result, sentence: str) -> bool:
    """Whether `sentence` is its diagnosis. Counts must be equal, and measured figures near."""
    own, other = diagnosis(result), diagnosis(replace(result, reason=sentence))
    if stopped(result):
        return same_fault(replace(result, reason=own), replace(result, reason=other))
    ours, theirs = _NUMBER.split(own.rstrip(".")), _NUMBER.split(other.rstrip("."))
    return ours[::2] == theirs[::2] and all(map(_is_near, ours[1::2], theirs[1::2]))


def _is_near(one: str, other: str) -> bool:
    if (one.isdigit() and other.isdigit()) or one.endswith("%") != other.endswith("%"):
        return one == other
    return math.isclose(float(one.rstrip("%")), float(other.rstrip("%")), rel_tol=_DRIFT)


def draft(sightings: Sequence[Sighting], today: date) -> str:
    """The narrowest waiver for one fault, as TOML. It is not valid until someone has given a reason."""
    first, evidence = sightings[0].result, [each.evidence for each in sightings]
    errors = [each.result.error for each in sightings if each.result.error is not None]
    keys = {
        "check": list(dict.fromkeys(each.result.check for each in sightings)),
        "subject": first.subject,
        "model": first.model,
        "config": [] if evidence[0].unit.task == "checks" else evidence[0].unit.task,
        "profile": list(dict.fromkeys(each.unit.profile for each in evidence)),
        "fault": diagnosis(first),
        # "Wrong in these tensors" does not say how wrong.
        "max-error": float(f"{(1 + _DRIFT) * max(errors):.2g}") if first.cause == "values" and errors else [],
        "versions": [span for name in LIBRARIES if (span := _span(name, evidence))],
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
