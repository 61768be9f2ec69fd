"""Notices a run that imported the project from a copy in its environment, as ``pip install .`` leaves."""

from __future__ import annotations

import csv
from collections.abc import Collection, Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from shardgate_compat.protocol.wording import some
from shardgate_compat.stamp import Stamp
from shardgate_compat.stamp.tree import Tree
from shardgate_matrix.project import Project


def copied_files(
    project: Project, sites: Iterable[str], modules: Collection[str], tree: Tree
) -> dict[str, Path]:
    """For each of the project's files in those of its packages that `modules` name, the installed copy."""
    name = project.document.get("project", "name") or project.document.get("tool", "poetry", "name")
    name = canonicalize_name(str(name or tree.root.name))
    copies = {}
    for record in (record for site in sites for record in Path(site).glob("*.dist-info/RECORD")):
        if canonicalize_name(record.parent.name.partition("-")[0]) != name:
            continue
        for file, *_ in filter(None, csv.reader(record.read_text("utf-8", "replace").splitlines())):
            if file.endswith(".py") and file.removesuffix(".py").partition("/")[0] in modules:
                for own in {file, f"src/{file}"} & tree.project.keys():
                    copies[own] = record.parent.parent / file
    return copies


def outdated_copy(stamp: Stamp, project: Project, tree: Tree) -> str:
    """The project's files that the run had an older copy of, in words. Only its own machine can tell."""
    if stamp.checkout != tree.identity:
        return ""
    copies = copied_files(project, stamp.installed, stamp.files.modules, tree)
    if any(state.path in copies for state in stamp.files.seen):  # The checkout came first on the path.
        return ""
    differing = [name for name, copy in copies.items() if not _is_same(copy, tree.root / name)]
    if not differing:
        return ""
    return f"{some(differing)} (the run imported an installed copy: install the project again, or with -e)"


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.read_bytes() == other.read_bytes()
    except OSError:
        return False
