"""The table ``[tool.shardgate.audit]``."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardgate_compat.audit.record import Gpu, Profile
from shardgate_matrix.audit.outcome import KINDS
from shardgate_matrix.audit.profiles import profile_named
from shardgate_matrix.common.wording import describe, listed
from shardgate_matrix.config.document import Document, Key, Remarks
from shardgate_matrix.config.schema import (
    ANY_SECTION,
    FLAG,
    TEXT,
    Kind,
    Section,
    either,
    list_of,
    number,
    one_of,
    to_json,
    validated,
)
from shardgate_matrix.project import Project
from shardgate_matrix.project.choices import CHOICE, requirement
from shardgate_matrix.project.keys import DAY, PYTHON

_TABLE = ("tool", "shardgate", "audit")


@dataclass(frozen=True)
class JobCell:
    """A job's environment. With nothing set, it is the local one."""

    requirements: tuple[str, ...] = ()
    python: str | None = None
    #: As `shardgate matrix list` names it.
    name: str = ""
    lock: Path | None = None

    def __str__(self) -> str:
        return self.name or " ".join(map(str, filter(None, [self.python, self.lock, *self.requirements])))


@dataclass(frozen=True)
class CiJob:
    name: str
    profile: Profile
    cell: JobCell = JobCell()
    arguments: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Acceptance:
    #: Where it is written.
    place: str
    reason: str
    expires: str
    tests: tuple[str, ...] = ()
    kind: str = ""
    #: Text in the finding's reason.
    says: str = ""


@dataclass(frozen=True)
class AuditSettings:
    jobs: tuple[CiJob, ...] = ()
    gpus: dict[str, Gpu] = field(default_factory=dict)
    accepted: tuple[Acceptance, ...] = ()
    baseline: Path | None = None
    deadline: float = 3600


def _pattern(wanted: str, pattern: str) -> Kind:
    def read(value: Any) -> str:
        if not re.fullmatch(pattern, TEXT.read(value)) or "\0" in value:
            raise ValueError
        return str(value)

    return Kind(wanted, read)


def _table(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError
    return value


_WORDS = _pattern("some text", r"(?s).*\S.*")
_NAME = _pattern("a name of letters, digits, - and _", r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_ARGUMENT = _pattern("a string", r"(?s).*")
_TABLES = list_of(Kind("a table", _table))
_SCHEMA = Section({"jobs": _TABLES, "accept": _TABLES, "gpus": ANY_SECTION, "baseline": _WORDS})
_JOB = Section(
    {
        "name": _NAME,
        "profile": TEXT,
        "cell": either(_WORDS, Kind('a table such as {transformers = "4.57.6"}', _table)),
        "pytest": either(
            list_of(_ARGUMENT), Kind("a command line", lambda text: shlex.split(_ARGUMENT.read(text)))
        ),
        "env": ANY_SECTION,
    }
)
_ACCEPT = Section(
    {
        "tests": either(list_of(_WORDS), Kind("one such pattern", lambda text: [_WORDS.read(text)])),
        "kind": one_of(*KINDS, "unknown"),
        "says": _WORDS,
        "reason": _WORDS,
        "expires": DAY,
    }
)
_GPU = Section(
    {
        "name": _WORDS,
        "capability": _pattern('a string such as "8.6"', r"[0-9]{1,2}\.[0-9]"),
        "memory": number(0.1, 100_000),
        "bf16": FLAG,
        "backend": one_of("cuda", "rocm"),
        "architecture": _WORDS,
    }
)


def json_schema() -> dict[str, Any]:
    return to_json(
        _SCHEMA,
        jobs={"type": "array", "items": to_json(_JOB, "profile")},
        accept={"type": "array", "items": to_json(_ACCEPT, "reason", "expires")},
        gpus={"type": "object", "additionalProperties": to_json(_GPU, "capability", "memory")},
    )


def read_settings(project: Project) -> AuditSettings:
    """Without ``jobs``, there is one for each of the project's profiles. Raises one `BadInput` for all."""
    reader = _Reader(project.document, Remarks())
    table = reader.section((), project.document.get(*_TABLE) or {}, _SCHEMA)
    gpus = dict(reader.gpus(table.get("gpus", {})))
    if "jobs" in table:
        jobs = tuple(reader.jobs(table["jobs"], gpus))
    else:
        found = (reader.profile(("..", "profiles"), name, gpus) for name in project.profiles)
        jobs = tuple(CiJob(each.name, each, arguments=project.pytest or ()) for each in found if each)
    accepted = tuple(reader.accepted(table.get("accept", ())))
    reader.remarks.raise_errors()
    baseline = Path(table["baseline"]) if "baseline" in table else None
    return AuditSettings(jobs, gpus, accepted, baseline, project.pytest_deadline)


@dataclass(frozen=True)
class _Reader:
    """Each method reports what is wrong and returns the rest. Keys are relative to the table."""

    document: Document
    remarks: Remarks

    def error(self, key: Key, problem: str) -> None:
        self.remarks.error(
            self.document, (*_TABLE[:-1], *key[1:]) if key[0] == ".." else (*_TABLE, *key), problem
        )

    def section(self, key: Key, given: dict[str, Any], schema: Section, *required: str) -> dict[str, Any]:
        """A copy, in its usual form. Empty if it lacks what is required."""
        values = validated(self.document, schema, self.remarks, (*_TABLE, *key), given)
        if missing := [name for name in required if name not in given]:
            self.error(key, f"lacks {listed(missing)}.")
        return values if all(name in values for name in required) else {}

    def read(self, key: Key, value: Any, kind: Kind) -> Any:
        try:
            return kind.read(value)
        except ValueError:
            self.error(key, f"is {describe(value)}. It must be {kind.wanted}.")
            return None

    def profile(self, key: Key, name: str, gpus: dict[str, Gpu]) -> Profile | None:
        try:
            return profile_named(name, gpus)
        except ValueError as error:
            self.error(key, f"is {describe(name)}, which {error}")
            return None

    def gpus(self, table: dict[str, Any]) -> Iterator[tuple[str, Gpu]]:
        for model, given in table.items():
            if not re.fullmatch(r"[A-Za-z0-9-]+", model) or not isinstance(given, dict):
                self.error(("gpus", model), "must be a table, named with letters, digits and -.")
            elif gpu := self.section(("gpus", model), given, _GPU, "capability", "memory"):
                capability = tuple(map(int, gpu["capability"].split(".")))
                defaults = {"name": model, "bf16": capability[0] >= 8, "backend": "cuda"}
                yield model, Gpu(**{**defaults, **gpu, "capability": capability})

    def jobs(self, entries: list[dict[str, Any]], gpus: dict[str, Gpu]) -> Iterator[CiJob]:
        names = set()
        if not entries:
            self.error(("jobs",), "is empty. Leave it out to get a job for each profile.")
        for index, given in enumerate(entries):
            key = ("jobs", str(index))
            job = self.section(key, given, _JOB, "profile")
            if not job or not (profile := self.profile((*key, "profile"), job["profile"], gpus)):
                continue
            if (name := job.get("name", profile.name)).lower() in names:
                self.error(key, f"is the second job called {name}. Give it a name of its own.")
            names.add(name.lower())
            variables = tuple(self.variables((*key, "env"), job.get("env", {})))
            cell = self.cell((*key, "cell"), job.get("cell", {}))
            yield CiJob(name, profile, cell, tuple(job.get("pytest", ())), variables)

    def variables(self, key: Key, table: dict[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in table.items():
            if not name.isidentifier():
                self.error((*key, name), "is not the name of an environment variable.")
            elif (
                text := self.read((*key, name), str(value) if type(value) is int else value, _ARGUMENT)
            ) is not None:
                yield name, text

    def cell(self, key: Key, given: str | dict[str, Any]) -> JobCell:
        if isinstance(given, str):
            return JobCell(name=given)
        requirements, python = [], None
        for name, value in given.items():
            if name == "python":
                python = self.read((*key, name), value, PYTHON)
            elif choice := self.read((*key, name), value, CHOICE):
                if choice.kind in ("project", "pre"):
                    self.error((*key, name), "must be a version, a range, a URL or a path.")
                else:
                    requirements.append(
                        name + choice.text if choice.kind == "range" else requirement(name, choice.text)
                    )
        return JobCell(tuple(requirements), python)

    def accepted(self, entries: list[dict[str, Any]]) -> Iterator[Acceptance]:
        for index, given in enumerate(entries):
            key = ("accept", str(index))
            if not given.get("tests") and "says" not in given:
                self.error(key, "must say what it accepts, with tests or says.")
            elif entry := self.section(key, given, _ACCEPT, "reason", "expires"):
                place = str(self.document.place((*_TABLE, *key)))
                yield Acceptance(place, **{**entry, "tests": tuple(entry.get("tests", ()))})
