"""What ``[tool.shardgate]`` declares, held to its keys."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.catalog import CHECKS, COMMAND_CHECKS, LIBRARIES
from shardgate_compat.protocol.wording import describe, shortened, suggestion
from shardgate_matrix.check.command import words_of
from shardgate_matrix.check.needs import frameworks_in
from shardgate_matrix.check.options import Options
from shardgate_matrix.check.request import Request, make_request
from shardgate_matrix.config.document import Document, Key, Remarks
from shardgate_matrix.config.schema import Kind, validate
from shardgate_matrix.project.choices import CHOICE, Choice
from shardgate_matrix.project.dependencies import project_requirements
from shardgate_matrix.project.keys import DAY, ITEMS, PYTHON, SCHEMA, TABLE

#: These lists may be empty. An empty one of the others would quietly mean its default.
_MAY_BE_EMPTY = ("select", "with", "set", "pytest", "inputs", "configs", "commands")
_OF_CONFIGS = ("configs", "via", "models", "set", "accumulate", "precision")
_OF_CHECKS = ("worlds", "only", "seed", "deadline", "strict", "unprotected")


@dataclass(frozen=True)
class NamedCell:
    """An item of ``cells`` or ``exclude``. What it does not say is empty."""

    choices: dict[str, Choice]
    python: str = ""
    as_of: str = ""


@dataclass(frozen=True)
class Project:
    """Its paths are relative to the folder of ``pyproject.toml``, which `open_project` makes current."""

    #: The whole file, with the values of ``[tool.shardgate]`` validated.
    document: Document
    dependencies: dict[str, tuple[Requirement, ...]]
    packages: dict[str, tuple[Choice, ...]]
    #: Empty for the one that shardgate runs on.
    pythons: tuple[str, ...]
    select: tuple[str, ...]
    cells: tuple[NamedCell, ...]
    exclude: tuple[NamedCell, ...]
    #: What every cell holds besides.
    requirements: tuple[str, ...]
    #: One for each config, and then one for each command. There may be none if `pytest` is run.
    requests: tuple[Request, ...]
    profiles: tuple[str, ...]
    #: The arguments for the project's own suite. None if it is not run.
    pytest: tuple[str, ...] | None
    pytest_deadline: float
    inputs: tuple[str, ...]
    evidence: Path


def read_project(document: Document) -> Project:
    """Raises one `BadInput` for all that is wrong with the table and with the configs that it names."""
    if not isinstance(document.get(*TABLE), dict):
        raise BadInput(f"{document.source} has no [tool.shardgate] table. `shardgate init` writes one.")
    reader = _Reader(document, Remarks(), project_requirements(document))
    validate(document, SCHEMA, reader.remarks, TABLE)
    table = document.get(*TABLE)
    lists = {name: reader.items(name, kind) for name, kind in ITEMS.items()}
    options = Options(
        via=lists["via"],
        models=lists["models"],
        worlds=tuple(map(str, lists["worlds"])),
        only=lists["only"],
        settings=lists["set"],
        **{
            name: table[name]
            for name in ("accumulate", "precision", "seed", "deadline", "strict", "unprotected")
            if name in table
        },
    )
    requests: tuple[Request, ...] = ()
    config_errors: list[str] = []
    if _asks_for_loops(table):
        only = _among(options.only, CHECKS) if lists["commands"] else options.only
        requests, config_errors = reader.requests(replace(options, only=only), lists["configs"])
    requests += tuple(
        reader.commands(
            lists["commands"], options, _among(options.only, COMMAND_CHECKS) if requests else options.only
        )
    )
    project = Project(
        document=document,
        dependencies=reader.dependencies,
        packages=reader.packages([name for request in requests for name in request.modules]),
        pythons=tuple(dict.fromkeys(lists["pythons"])),
        select=lists["select"] if "select" in table else ("lowest", "highest"),
        cells=tuple(reader.cells("cells")),
        exclude=tuple(reader.cells("exclude")),
        requirements=lists["with"],
        requests=requests,
        profiles=tuple(dict.fromkeys(lists["profiles"])) or ("cpu",),
        pytest=lists["pytest"] if "pytest" in table else None,
        pytest_deadline=table.get("pytest-deadline", 3600),
        inputs=lists["inputs"],
        evidence=Path(table.get("evidence", ".shardgate/evidence")),
    )
    reader.check_exclusions(project)
    try:
        reader.remarks.raise_errors()
    except BadInput as error:
        config_errors.insert(0, str(error))
    if config_errors:
        raise BadInput("\n".join(dict.fromkeys(config_errors)))
    return project


def _asks_for_loops(table: dict[str, Any]) -> bool:
    """Beside a project's own commands or tests, shardgate's loops run only if a key is meant for them."""
    if any(table.get(name) for name in _OF_CONFIGS):
        return True
    if table.get("commands"):
        return False
    return "pytest" not in table or any(name in table for name in _OF_CHECKS)


def _among(only: tuple[str, ...], checks: Collection[str]) -> tuple[str, ...]:
    """Configs and commands share ``only``, and each takes the names of its own checks."""
    return tuple(name for name in only if name in checks or name == "all")


@dataclass(frozen=True)
class _Reader:
    """Each method reports what is wrong and returns the rest. Keys are relative to the table."""

    document: Document
    remarks: Remarks
    dependencies: dict[str, tuple[Requirement, ...]]

    def error(self, key: Key, problem: str) -> None:
        self.remarks.error(self.document, (*TABLE, *key), problem)

    def read(self, key: Key, value: Any, kind: Kind) -> list[Any]:
        """A list of the value in its usual form, or an empty one."""
        try:
            return [kind.read(value)]
        except ValueError:
            self.error(key, f"is {describe(value)}. It must be {kind.wanted}.")
            return []

    def items(self, name: str, kind: Kind) -> tuple[Any, ...]:
        values = self.document.get(*TABLE, name)
        if values == [] and name not in _MAY_BE_EMPTY:
            self.error((name,), "is empty. Leave it out to get the default.")
        items = []
        for index, value in enumerate(values or ()):
            items += self.read((name, str(index)), value, kind)
        return tuple(items)

    def requests(self, options: Options, configs: tuple[str, ...]) -> tuple[tuple[Request, ...], list[str]]:
        """Also the errors in the configs themselves, which name their own files."""
        requests, errors = [], []
        for path in dict.fromkeys(map(Path, configs)) or [None]:
            try:
                requests.append(make_request(replace(options, config=path)))
            except BadInput as error:
                if path and str(error).startswith(f"{path}: cannot be read"):
                    self.error(("configs",), f"names {error}")
                else:
                    errors.append(str(error))
        return tuple(requests), errors

    def commands(self, texts: tuple[str, ...], options: Options, only: tuple[str, ...]) -> Iterator[Request]:
        shared = replace(Options(**{name: getattr(options, name) for name in _OF_CHECKS}), only=only)
        for text in dict.fromkeys(texts):
            try:
                words = words_of(text, shortened(text))
                if operators := {"&&", "||", "|", ";", ">", "<", "&"}.intersection(words):
                    raise BadInput(
                        f"no shell reads it, so {min(operators)} means nothing. Put it in a shell script."
                    )
                yield make_request(replace(shared, command=words))
            except BadInput as error:
                self.error(("commands",), f"has a command that cannot run: {error}")

    def choice(self, key: Key, name: str, value: Any) -> list[Choice]:
        if not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", name, re.ASCII) or name == "python":
            self.error(key, "is not the name of a package.")
        elif value == "project" and canonicalize_name(name) not in self.dependencies:
            self.error(key, f'is "project", but the project does not depend on {name}. Give a range.')
        else:
            return self.read(key, value, CHOICE)
        return []

    def packages(self, modules: list[str]) -> dict[str, tuple[Choice, ...]]:
        declared = self.document.get(*TABLE, "packages")
        if declared is None:
            names = (*LIBRARIES, *frameworks_in(modules))
            return {name: (Choice("project"),) for name in names if name in self.dependencies}
        packages: dict[str, tuple[Choice, ...]] = {}
        for written, value in declared.items():
            key, name = ("packages", written), canonicalize_name(written)
            if written in SCHEMA.keys and written != "pytest":
                self.error(key, "belongs in [tool.shardgate]. Move it above this table.")
            elif value == [] or name in packages:
                self.error(key, "is named twice." if value else "is empty. Give a version or a range.")
            elif isinstance(value, list):
                found = (self.choice((*key, str(i)), written, item) for i, item in enumerate(value))
                packages[name] = tuple(choice for some in found for choice in some)
            else:
                packages[name] = tuple(self.choice(key, written, value))
        return packages

    def cells(self, name: str) -> Iterator[NamedCell]:
        for index, entry in enumerate(self.document.get(*TABLE, name) or ()):
            key, cell = (name, str(index)), NamedCell({})
            if not isinstance(entry, dict) or not entry:
                self.error(key, 'must be a table with a key, such as {transformers = "4.57.6"}.')
                entry = {}
            for written, value in entry.items():
                inner = (*key, written)
                if written == "python":
                    cell = replace(cell, python="".join(self.read(inner, value, PYTHON)))
                elif canonicalize_name(written) == "as-of":
                    cell = replace(cell, as_of="".join(self.read(inner, value, DAY)))
                else:
                    for choice in self.choice(inner, written, value):
                        cell.choices[canonicalize_name(written)] = choice
            yield cell

    def check_exclusions(self, project: Project) -> None:
        for index, rule in enumerate(project.exclude):
            key = ("exclude", str(index))
            if rule.as_of:
                self.error((*key, "as-of"), "cannot be excluded. It is a key of `cells`.")
            for name, choice in rule.choices.items():
                if name not in project.packages:
                    self.error(
                        (*key, name), f"is not one of the packages.{suggestion(name, project.packages)}"
                    )
                elif choice.kind not in ("version", "range"):
                    self.error((*key, name), "must be a version or a range.")
