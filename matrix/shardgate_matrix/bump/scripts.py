"""The commands and plugins that installing a project provides."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from shardgate_matrix.bump.results import CannotCompare
from shardgate_matrix.bump.settings import BumpSettings
from shardgate_matrix.project.manifest import Manifest, strings, text_of

_COMMANDS = "console_scripts"
_LINE = re.compile(r"^\s*(?:\[([^\]]+)\]|([^\s#;=][^=\n]*?)\s*=)", re.MULTILINE)


def removed_entry_points(
    before: Manifest, now: Manifest, settings: BumpSettings
) -> Iterator[tuple[str, str]]:
    """The name of each, and what happened to it."""
    for group, name in sorted(_declared(before) - _declared(now)):
        if _is_computed(now) and not settings.ignores(name):
            if re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", now.setup_py.text):
                continue
            raise CannotCompare(f"the entry points are computed, and {name} may be gone from them")
        yield name, "command was removed" if group == _COMMANDS else f"entry point of {group} was removed"


def _is_computed(manifest: Manifest) -> bool:
    written = [key for key in ("entry_points", "scripts") if manifest.argument(key) is not None]
    if any(manifest.literal(key) is None for key in written):
        return True
    is_dynamic = any(map(manifest.is_dynamic, ("scripts", "gui-scripts", "entry-points")))
    return is_dynamic and not _declared(manifest)


def _declared(manifest: Manifest) -> set[tuple[str, str]]:
    """The group and the name of each."""
    project, config = manifest.pyproject, manifest.setup_cfg
    section = "options.entry_points"
    files = strings(
        manifest.literal("scripts"),
        manifest.tool("setuptools", "script-files"),
        manifest.option("options", "scripts").replace(",", " ").split(),
    )
    listings = strings(manifest.tool("setuptools", "dynamic", "entry-points", "file"))
    tables = [
        {_COMMANDS: project.get("project", "scripts"), "gui_scripts": project.get("project", "gui-scripts")},
        {_COMMANDS: manifest.tool("poetry", "scripts")},
        {_COMMANDS: dict.fromkeys(PurePosixPath(file).name for file in files)},
        project.get("project", "entry-points"),
        manifest.tool("poetry", "plugins"),
        manifest.literal("entry_points"),
        dict(config[section]) if config.has_section(section) else None,
        *(text_of(manifest.folder / name) for name in listings),
    ]
    found = (entry for table in tables for entry in _entries(table))
    return {(_COMMANDS if group == "gui_scripts" else group, name) for group, name in found}


def _entries(table: Any, group: str = "") -> Iterator[tuple[str, str]]:
    """Of a table of groups, or of the same as the text of an INI file."""
    if isinstance(table, dict):
        for key, value in table.items():
            yield from [(group, str(key))] if group else _entries(value, str(key))
        return
    for heading, name in _LINE.findall("\n".join(strings(table))):
        group = heading or group
        if name:
            yield group, name
