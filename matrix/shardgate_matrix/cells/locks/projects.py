"""Reads what a project declares in its ``pyproject.toml``. Only uv can tell what a ``setup.py`` does."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shardgate_matrix.cells.locks.entries import Lock, lock_of
from shardgate_matrix.cells.locks.lines import entry_of
from shardgate_matrix.cells.locks.tables import read_toml, reading
from shardgate_matrix.cells.sources import redact

_LISTS = ("dependencies", "optional-dependencies")
_INDEX_KEYS = ("index-url", "extra-index-url", "find-links")


@dataclass(frozen=True, kw_only=True)
class Project:
    #: What it asks for, with all of its extras and groups.
    lock: Lock
    #: Whether those lists are all there is, so that no build backend need be asked.
    is_static: bool = False
    #: The tables that bear on what is installed. Empty for a pyproject.toml that only configures tools.
    tables: dict[str, Any] = field(default_factory=dict)
    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    #: The pyproject.toml of each member of its uv workspace.
    members: tuple[Path, ...] = ()


def read_project(path: Path, python: str, folder: Path) -> Project:
    if path.suffix != ".toml":
        return Project(lock=Lock(path=path))
    text, data = read_toml(folder / path)
    with reading(path):
        project, tool = data.get("project", {}), data.get("tool", {})
        uv, poetry = tool.get("uv", {}), tool.get("poetry", {})
        extras, groups = project.get("optional-dependencies", {}), data.get("dependency-groups", {})
        entries = []
        for requirements in (project.get("dependencies", []), *extras.values(), *groups.values()):
            for written in requirements:
                if isinstance(written, str):  # A group may also include another.
                    number = text.count("\n", 0, max(text.find(written), 0)) + 1
                    entries.append(entry_of(written, path, number, python, folder))
        is_dynamic = set(_LISTS) & set(project.get("dynamic", ())) or "dependencies" in poetry
        tables = {
            "project": {key: project.get(key) for key in _LISTS} if project else None,
            "groups": groups,
            "uv": uv,
            "poetry": {key: value for key, value in poetry.items() if key != "version"},
        }
        return Project(
            lock=replace(lock_of(path, entries), indexes=_indexes(uv, poetry)),
            is_static=bool(project or groups) and not is_dynamic,
            tables={name: table for name, table in tables.items() if table},
            extras=tuple(extras),
            groups=tuple(groups),
            members=_members(uv.get("workspace", {}), path.parent, folder),
        )


def _members(workspace: dict[str, Any], root: Path, folder: Path) -> tuple[Path, ...]:
    def matching(key: str) -> set[Path]:
        patterns = (str(root / pattern / "pyproject.toml") for pattern in workspace.get(key, ()))
        return {file.relative_to(folder) for pattern in patterns for file in folder.glob(pattern)}

    return tuple(sorted(matching("members") - matching("exclude")))


def _indexes(uv: dict[str, Any], poetry: dict[str, Any]) -> tuple[str, ...]:
    named = {
        index.get("name"): index.get("url") for index in (*uv.get("index", ()), *poetry.get("source", ()))
    }
    places = [*named.values(), *(uv[key] for key in _INDEX_KEYS if key in uv)]
    for package, sources in uv.get("sources", {}).items():
        for source in sources if isinstance(sources, list) else [sources]:
            if "index" in source:
                places.append(f"{named.get(source['index'])} for {package}")
    return tuple(redact(str(place)) for place in places if place)
