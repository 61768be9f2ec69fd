"""Digests of what a verdict rests on besides the files that its run was seen to read."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from shardgate_compat.stamp import Stamp
from shardgate_compat.stamp.git import Git
from shardgate_compat.stamp.installed import have_changed, installed_in
from shardgate_compat.stamp.tree import Tree
from shardgate_matrix.cells import Cell
from shardgate_matrix.cells.cache import digest
from shardgate_matrix.cells.environments import packages_of
from shardgate_matrix.cells.locks.lines import includes_in
from shardgate_matrix.cells.sources import local_path
from shardgate_matrix.cells.wants import files_digest
from shardgate_matrix.common.git import source_files
from shardgate_matrix.matrix.copies import outdated_copy
from shardgate_matrix.project import Project
from shardgate_matrix.project.dependencies import dependency_groups
from shardgate_matrix.project.keys import TABLE

PACKAGES = "the installed packages"

_OWN_PACKAGES = ("shardgate_engine", "shardgate_compat", "shardgate_matrix")
_EVIDENCE_SUFFIXES = (".json", ".audit", ".xml")
#: No job reads these, yet they say what it will run with.
_REQUIREMENT_FILES = (
    *("*requirements*.txt", "*requirements*.in", "requirements/*.txt", "constraints*.txt"),
    *("uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock", "pylock*.toml", "environment.y*ml"),
    *("requirements/*.in", "pixi.lock", "conda-lock.yml", "uv.toml"),
)
#: These also say where a package comes from, or overrule its range.
_REQUIREMENT_TABLES = (("uv",), ("poetry", "dependencies"), ("poetry", "source"), ("pdm", "resolution"))


def changes_since(stamp: Stamp, project: Project | None, tree: Tree, *, configs: bool = True) -> list[str]:
    """What a run rested on that is now different. Without `configs`, they count only if it read them."""
    changes = tree.changes_since(stamp, _aside(project, configs))
    if stamp.checkout == tree.identity and have_changed(stamp.installed):
        changes.append(PACKAGES)
    if project and (copy := outdated_copy(stamp, project, tree)):
        changes.append(copy)
    return changes


def _aside(project: Project | None, configs: bool) -> Callable[[str], bool]:
    """Evidence and the audit's baseline may be committed, and are no part of what they judge."""
    if not project:
        return lambda _: False
    files = [project.document.get(*TABLE, "audit", "baseline")]
    if not configs:
        files += (request.options.config for request in project.requests)
    aside, evidence = {Path(str(file)).absolute() for file in files if file}, project.evidence.absolute()

    def is_aside(name: str) -> bool:
        file = Path(name).absolute()
        return file in aside or (file.suffix in _EVIDENCE_SUFFIXES and evidence in file.parents)

    return is_aside


def runner_of(tree: Tree) -> str:
    """This installation of shardgate, in this checkout."""
    return digest([tree.identity, sys.prefix])[:8]


def own_digest() -> str:
    total = hashlib.sha256()
    for spec in map(importlib.util.find_spec, _OWN_PACKAGES):
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for file in sorted(source_files(folder, ".py")):
            total.update(bytes(file.relative_to(folder)) + b"\0" + file.read_bytes())
    return total.hexdigest()[:20]


def declared_inputs(project: Project) -> list[Path]:
    found = (path for pattern in project.inputs for path in Path().glob(pattern))
    return sorted({file for path in found for file in (path, *path.rglob("*")) if file.is_file()})


def unread_digest(project: Project, tree: Tree) -> str:
    """Of what every run rests on without reading it: the project's requirements, and its `inputs`."""
    names = [*_requirement_files(tree), *map(str, declared_inputs(project))]
    groups = []
    for group in dependency_groups(project.document):
        groups.append({name: list(map(str, ranges)) for name, ranges in group.requirements.items()})
    tables = [str(project.document.get("tool", *key)) for key in _REQUIREMENT_TABLES]
    return digest([groups, tables, {name: tree.state("file", name).content for name in names}])


def _requirement_files(tree: Tree) -> list[str]:
    """With those that they include, and those of the folders above, where a workspace has its lock."""
    top = tree.git.top or tree.root
    folders = [folder for folder in (tree.root, *tree.root.parents) if folder.is_relative_to(top)]
    files = [file for folder in folders for pattern in _REQUIREMENT_FILES for file in folder.glob(pattern)]
    for file in files:  # It grows.
        if file.suffix in (".txt", ".in") and file.is_file():
            names = includes_in(os.fsdecode(file.read_bytes()))
            files += {Path(os.path.normpath(file.parent / name)) for name in names}.difference(files)
    if tree.git.top:  # A lock file that git does not track is one machine's.
        git = tree.git if top == tree.root else Git(top)
        files = [file for file in files if os.path.relpath(file, top) in git.tracked]
    return sorted(os.path.relpath(file, tree.root) for file in files)


def source_digest(path: Path) -> str:
    """Of a checkout or an archive. Empty for the project's own, of which each run records what it uses."""
    if path.is_dir():
        return "" if path.samefile(".") else digest(Tree(path.resolve()).project)
    with contextlib.suppress(OSError):  # Installing it says what is wrong.
        return files_digest([path])
    return ""


def environment_digest(cell: Cell) -> str:
    """Of its versions, and of what a version does not say: a git commit, or an editable checkout's code."""
    origins = {}
    for name, package in packages_of(cell).items():
        # What runs of shardgate is the copy that is running, whichever one the cell holds.
        if name == "shardgate":
            continue
        try:
            origin = json.loads((package.metadata / "direct_url.json").read_bytes())
            path = local_path(origin["url"]) if origin.get("dir_info", {}).get("editable") else None
            origins[name] = source_digest(path) if path else origin.get("vcs_info", {}).get("commit_id")
        except (AttributeError, KeyError, OSError, ValueError):
            continue
    return digest([cell.versions, origins])


def installed_for(cell: Cell) -> dict[str, str]:
    """A cell that was built takes the versions that it does not name from another environment."""
    return installed_in({*cell.sites, *cell.baseline_sites})
