"""Writes the waivers that would cover a fault."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any

from packaging.version import Version

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.catalog import COMMAND, LIBRARIES
from shardgate_matrix.check.identity import OTHER, cause_of, clusters
from shardgate_matrix.check.needs import frameworks_in, modules_of
from shardgate_matrix.check.waivers import DRIFT, Waiver, has_factor
from shardgate_matrix.gate.policy import NARROWED
from shardgate_matrix.gate.verdict import Sighting
from shardgate_matrix.matrix.evidence import Evidence
from shardgate_matrix.project.choices import is_release

_DRAFT_DAYS = 90


def draft(sightings: Sequence[Sighting], today: date) -> str:
    """The narrowest waivers for one fault, as TOML. They are not valid until someone has given a reason."""

    def one_covers(first: Sighting, other: Sighting) -> bool:
        runs = {(seen.evidence.unit.task, seen.result.subject, seen.result.model) for seen in (first, other)}
        return len(runs) == 1 and Waiver(place="", checks=(), **_identity(first.result)).names(other.result)

    return "\n\n".join(_draft(group, today) for group in clusters(sightings, one_covers))


def _identity(result: Result) -> dict[str, Any]:
    """The keys that name its fault."""
    cause, crash = cause_of(result), result.crash
    if crash and crash.exception:
        return {"cause": cause, "exception": f"{crash.exception}: {crash.message}"}
    if NARROWED.get(cause) == "exception":
        return {"cause": cause, "exception": result.reason}
    if cause == "scale" and has_factor(result):
        return {"cause": cause, "scale": float(f"{result.scale:.6g}")}
    return {"cause": OTHER if cause == "scale" else cause}


def _draft(sightings: Sequence[Sighting], today: date) -> str:
    first, evidence = sightings[0].result, [sighting.evidence for sighting in sightings]
    errors = [sighting.result.error or 0.0 for sighting in sightings]
    identity = _identity(first)
    # A cause alone does not say how wrong.
    is_sized = identity.keys() == {"cause"} and all(0 < error < math.inf for error in errors)
    libraries = frameworks_in(modules_of(shlex.split(first.model))) if first.subject == COMMAND else LIBRARIES
    keys = {
        "check": list(dict.fromkeys(sighting.result.check for sighting in sightings)),
        "subject": first.subject,
        "model": first.model,
        "config": [] if evidence[0].unit.task in ("checks", first.model) else evidence[0].unit.task,
        "profile": list(dict.fromkeys(record.unit.profile for record in evidence)),
        **identity,
        "max-error": float(f"{(1 + DRIFT) * max(errors):.2g}") if is_sized else [],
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
    found = [record.versions.get(name, "") for record in evidence]
    if not all(map(is_release, found)):
        return ""
    lowest, highest = (end(map(Version, found)).public for end in (min, max))
    return f"{name}=={lowest}" if lowest == highest else f"{name}>={lowest},<={highest}"


def _toml(value: object) -> str:
    text = json.dumps(value[0] if isinstance(value, list) and len(value) == 1 else value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
