"""Which findings are intended. ``--accept`` and a project's waivers both become a `Waiver`.

`waivers_for` is the one judge of what they cover, for ``check``, ``upgrade`` and the gate.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from shardgate_compat.protocol import Crash, Result
from shardgate_compat.protocol.catalog import COMMAND
from shardgate_compat.protocol.secrets import masked_command
from shardgate_compat.protocol.verdict import DROPPED, Verdict
from shardgate_matrix.check.identity import OTHER, cause_of, gist, job_of, stopped

#: Other releases build other miniatures, which moves a measured figure a little.
DRIFT = 0.1
#: Why a check has no verdict if the command or the worker failed. Accepting a gap must not hide that.
_FAILED = ("command", "worker")


@dataclass(frozen=True)
class Origin:
    """What a waiver must know of the run that gave some results."""

    #: A config's path, or a command.
    task: str
    profile: str
    #: Of all that was installed.
    versions: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Waiver:
    """A field that is left empty does not narrow it."""

    #: Its file and line, or the option as it was typed.
    place: str
    checks: tuple[str, ...]
    #: As `cause_of` gives it. Empty for whatever the checks find, once they have run to the end.
    cause: str = ""
    #: These narrow the cause. The second is a class, or a class, a colon and its message.
    scale: float | None = None
    exception: str = ""
    max_error: float | None = None
    subject: str = ""
    model: str = ""
    configs: tuple[str, ...] = ()
    profiles: tuple[str, ...] = ()
    #: Requirements, all of which the environment must meet.
    versions: tuple[str, ...] = ()
    reason: str = ""
    #: The last day on which it holds, in UTC.
    expires: date = date.max

    @property
    def title(self) -> str:
        what = [self.cause, self.scale and f"{self.scale:g}", self.exception]
        return f"{self.subject}, {self.model}: {' '.join(word for word in what if word)}"

    def is_about(self, result: Result, origin: Origin) -> bool:
        """Whether this is a run that it speaks of, whatever came of that run and under any versions."""
        return (
            result.check in self.checks
            and self.subject in ("", result.subject)
            and (not self.model or _is_of(result, self.model))
            and (not self.configs or origin.task in self.configs)
            and (not self.profiles or origin.profile in self.profiles)
        )

    def names(self, result: Result) -> bool:
        """Whether it names what came of a run that it is about."""
        if result.status == "unchecked":
            return self.cause == cause_of(result) and result.cause not in _FAILED
        if not result.impact:
            return False
        if not self.cause:
            return not stopped(result)
        if self.cause == OTHER and result.cause == "scale":
            return not has_factor(result)
        return (
            self.cause == cause_of(result)
            and (self.scale is None or _is_scaled(result, self.scale))
            and (not self.exception or _raised(result, self.exception))
        )

    def admits(self, versions: Mapping[str, str]) -> bool:
        try:
            return all(
                wanted.specifier.contains(Version(versions.get(wanted.name, "")), prereleases=True)
                for wanted in map(Requirement, self.versions)
            )
        except InvalidVersion:
            return False

    def objection(self, result: Result, origin: Origin, today: date) -> str:
        """Why it does not cover the result of a run that it is about. Empty if it does."""
        if not self.names(result):
            return "names another fault"
        if not self.admits(origin.versions):
            return f"is only for {' with '.join(self.versions)}"
        if self.max_error is not None and (result.error is None or result.error > self.max_error):
            return f"is only for an error of up to {self.max_error:g}"
        if today > self.expires:
            return f"expired on {self.expires}"
        return ""


def waivers_for(
    results: Sequence[Result], waivers: Sequence[Waiver], origin: Origin, today: date
) -> list[Waiver | None]:
    """For each of one run's results, the first waiver that covers it."""

    def first_for(result: Result) -> Waiver | None:
        for waiver in waivers:
            if waiver.is_about(result, origin) and not waiver.objection(result, origin, today):
                return waiver
        return None

    if not has_looked(results):
        return [None] * len(results)
    # The runs that a crash kept from starting stand or fall with that crash.
    of_crashes = {job_of(result): first_for(result) for result in results if stopped(result)}
    return [
        of_crashes.get(job_of(result)) if result.cause == DROPPED else first_for(result) for result in results
    ]


def has_looked(results: Sequence[Result]) -> bool:
    """Whether a check got to see a job run. If none did, accepting that would pass a job never seen."""
    return any(
        result.status != "unchecked" or (result.engagement and result.cause not in _FAILED)
        for result in results
    )


def has_factor(result: Result) -> bool:
    return result.scale is not None and 0 < result.scale < math.inf


def _is_of(result: Result, model: str) -> bool:
    """A command may be quoted and spaced in many ways, and written with or without its secrets."""
    if result.subject != COMMAND:
        return model == result.model
    try:
        return masked_command(shlex.split(model)) == result.model
    except ValueError:
        return False


def _is_scaled(result: Result, scale: float) -> bool:
    """A factor near 1 is held to its distance from 1, or 1% too large would cover 9%."""
    found = result.scale or 0.0
    return all(math.isclose(found - shift, scale - shift, rel_tol=DRIFT) for shift in (0, 1))


def _raised(result: Result, exception: str) -> bool:
    if not (result.crash and result.crash.exception):
        return gist(Verdict("fault", result.reason)) == gist(Verdict("fault", exception))
    name, colon, message = exception.partition(":")
    if result.crash.exception != name:
        return False
    return not colon or gist(result) == gist(Verdict("fault", crash=Crash(name, message.strip())))
