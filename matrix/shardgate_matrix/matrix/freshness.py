"""The one rule by which evidence counts: that of a check, of a matrix's test suite and of an audit's job."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from shardgate_compat.protocol.wording import counted, some
from shardgate_compat.stamp import Stamp
from shardgate_matrix.cells.interpreters import is_version
from shardgate_matrix.common.git import head_commit, is_dirty
from shardgate_matrix.config.schema import whole
from shardgate_matrix.matrix.machine import mismatch
from shardgate_matrix.project import Project
from shardgate_matrix.project.choices import is_release
from shardgate_matrix.project.keys import TABLE

#: No digest sees a branch that moves, or a new release of a library that nothing pins.
MAX_AGE_DAYS = 30
DAYS = whole(1, 3650)
#: Runners' clocks differ.
_CLOCK_SLACK = timedelta(days=1)


@dataclass(frozen=True)
class Declared:
    """What some evidence is filed under. What is empty may be anything."""

    profile: str = ""
    python: str = ""
    requirements: tuple[str, ...] = ()
    #: What the profile's GPU calls itself, where that is known.
    gpu: str = ""


@dataclass(frozen=True, kw_only=True)
class Rule:
    max_age_days: int = MAX_AGE_DAYS
    same_commit: bool = False
    now: datetime = field(default_factory=lambda: datetime.now(timezone.utc))
    #: Of this checkout.
    commit: str = field(default_factory=head_commit)
    dirty: bool = field(default_factory=is_dirty)

    def objection(self, stamp: Stamp, declared: Declared, changes: Sequence[str]) -> str:
        """Why it does not count, to follow "The evidence". `changes` names what has changed since."""
        if changes:
            return f"is stale, from before a change to {some(changes)}"
        age = self.now - datetime.fromisoformat(stamp.time)
        if age > timedelta(self.max_age_days):
            return f"is stale: max-age-days allows {counted(self.max_age_days, 'day')}"
        if age < -_CLOCK_SLACK:
            return "is dated in the future, so a clock is wrong"
        if self.same_commit and (stamp.dirty or stamp.commit != self.commit):
            return "is not from a clean checkout of this commit, as same-commit demands"
        return _misfit(stamp, declared)


def rule_of(project: Project | None) -> Rule:
    """For the commands besides the gate. It alone demands a commit, and says what is wrong with its table."""
    days = MAX_AGE_DAYS
    if project:
        with contextlib.suppress(TypeError, ValueError):
            days = DAYS.read(project.document.get(*TABLE, "gate", "max-age-days"))
    return Rule(max_age_days=days)


def _misfit(stamp: Stamp, declared: Declared) -> str:
    if declared.profile and mismatch(declared.profile, stamp.gpus, declared.gpu):
        return f"is from other hardware than {declared.profile}: it had {some(stamp.gpus) or 'no GPU'}"
    if is_version(declared.python) and not f"{stamp.python}.".startswith(f"{declared.python}."):
        return f"is of Python {stamp.python}"
    for line in declared.requirements:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:  # A path or a URL.
            continue
        if not requirement.specifier or requirement.marker:
            continue
        name = canonicalize_name(requirement.name)
        version = stamp.versions.get(name, "")
        if not (is_release(version) and requirement.specifier.contains(version, prereleases=True)):
            return f"is of {name} {version}" if version else f"is of an environment without {name}"
    return ""
