"""The ranges that a project declares for its own dependencies, wherever it keeps them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.wording import shortened
from shardgate_matrix.cells.locks.lines import includes_in, requirements_in
from shardgate_matrix.config.document import Document
from shardgate_matrix.project.manifest import read_manifest, strings, text_of
from shardgate_matrix.project.poetry import poetry_lines

Requirements = dict[str, tuple[Requirement, ...]]

_MAX_FILES = 50
_QUOTED_RANGE = re.compile(r"""["']([A-Za-z][\w.-]*(?:\[[\w,-]*\])? ?[<>=~!]=[^"'\n]+)["']""")


@dataclass(frozen=True)
class DependencyGroup:
    """One list of requirements: the project's own, an extra, a group or a file."""

    name: str
    #: "runtime" is what the project cannot run without. "tools" are only for working on it.
    kind: Literal["runtime", "optional", "tools"]
    requirements: Requirements

    @property
    def is_for_tests(self) -> bool:
        return bool({"test", "tests", "testing"}.intersection(re.split(r"[\W_]", self.name.lower())))


def dependency_groups(pyproject: Document) -> list[DependencyGroup]:
    """The most binding first. The working directory is the project's. A broken file is passed over."""
    groups = []
    for name, kind, lines in _places(pyproject):
        found: Requirements = {}
        for line in requirements_in("\n".join(strings(lines))):
            with contextlib.suppress(InvalidRequirement):
                requirement = Requirement(line)
                package = canonicalize_name(requirement.name)
                found[package] = (*found.get(package, ()), requirement)
        if found:
            groups.append(DependencyGroup(name, kind, found))
    return groups


def project_requirements(pyproject: Document) -> Requirements:
    """By package, from the first place that names it."""
    found: Requirements = {}
    for group in dependency_groups(pyproject):
        if group.kind != "tools":
            found = {**group.requirements, **found}
    return found


def runtime_requirements(pyproject: Document) -> Requirements:
    """What installing the project brings along."""
    return next((group.requirements for group in dependency_groups(pyproject) if group.kind == "runtime"), {})


def declared_range(requirements: tuple[Requirement, ...], python: str) -> SpecifierSet:
    """What those of the requirements allow whose markers hold on Python X.Y."""
    values = {"python_version": python, "python_full_version": f"{python}.99", "extra": ""}
    holding = (line for line in requirements if line.marker is None or line.marker.evaluate(values))
    return SpecifierSet(",".join(str(line.specifier) for line in holding))


def _places(pyproject: Document) -> Iterator[tuple[str, Literal["runtime", "optional", "tools"], Any]]:
    poetry, manifest = pyproject.get("tool", "poetry", "dependencies"), None
    yield "", "runtime", pyproject.get("project", "dependencies")
    yield "", "runtime", poetry_lines(poetry)
    with contextlib.suppress(BadInput):
        manifest = read_manifest(Path())
        yield "", "runtime", manifest.option("options", "install_requires")
        yield "", "runtime", manifest.literal("install_requires")
    yield "", "runtime", _lines(Path("requirements.txt"))

    yield "", "optional", poetry_lines(poetry, optional=True)
    for key in (("project", "optional-dependencies"), ("dependency-groups",)):
        for name, lines in _entries(pyproject.get(*key)):
            yield name, "optional", lines
    for file in sorted([*Path().glob("requirements?*.txt"), *Path().glob("requirements/*.txt")]):
        yield file.stem, "optional", _lines(file)
    # Where setup.py computes its lists, the ranges are still written somewhere in it.
    for text in _QUOTED_RANGE.findall(manifest.setup_py.text if manifest else ""):
        yield "", "optional", text

    if manifest:
        for name, lines in _entries(manifest.literal("extras_require")):
            yield name, "tools", lines
        if manifest.setup_cfg.has_section(section := "options.extras_require"):
            for name, lines in manifest.setup_cfg.items(section):
                yield name, "tools", lines
    for file in sorted([*Path().glob("?*requirements.txt"), *Path().glob("test*/requirements*.txt")]):
        yield str(file), "tools", _lines(file)
    for tool in ("rye", "uv"):
        yield "dev", "tools", pyproject.get("tool", tool, "dev-dependencies")
    for name, lines in _entries(pyproject.get("tool", "pdm", "dev-dependencies")):
        yield name, "tools", lines
    for name, _ in _entries(pyproject.get("tool", "hatch", "envs")):
        yield name, "tools", pyproject.get("tool", "hatch", "envs", name, "dependencies")
    yield "dev", "tools", poetry_lines(pyproject.get("tool", "poetry", "dev-dependencies"))
    for name, _ in _entries(pyproject.get("tool", "poetry", "group")):
        yield name, "tools", poetry_lines(pyproject.get("tool", "poetry", "group", name, "dependencies"))


def _entries(table: Any) -> list[tuple[str, Any]]:
    return [(str(name), value) for name, value in table.items()] if isinstance(table, dict) else []


def _lines(file: Path) -> list[str]:
    lines: list[str] = []
    with contextlib.suppress(BadInput):
        lines.extend(requirement_lines([file]))
    return lines


def requirement_lines(files: list[Path]) -> Iterator[str]:
    """Of requirements files, and of those that they include."""
    for file in files:  # It grows.
        if not file.is_file() or len(files) > _MAX_FILES:
            raise BadInput(f"{shortened(file.name)} is missing, or includes itself")
        text = text_of(file)
        files += (file.parent / name for name in includes_in(text, constraints=False))
        yield from requirements_in(text)
