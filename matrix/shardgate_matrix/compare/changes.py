"""Which of a project's dependency files may install something else than at a commit. No index is asked."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells.locks import PROJECT_FILES, Lock, Locked, read_project
from shardgate_matrix.check.needs import FRAMEWORKS
from shardgate_matrix.compare.trees import Trees

_LOCK_FILES = ("uv.lock", "pylock*.toml", "poetry.lock", "requirements*.txt", "requirements/*.txt")
_OTHER_TOOLS = re.compile(r"Pipfile(\.lock)?|(pdm|pixi)\.lock|pixi\.toml|(conda-lock|environment.*)\.ya?ml")
_LIST_OF_REQUIREMENTS = re.compile("req|constraint|dep")


def dependency_files(python: str) -> list[Path]:
    """Those of the working directory, and the members of its uv workspace."""
    files = [file for pattern in _LOCK_FILES for file in sorted(Path().glob(pattern))]
    for file in map(Path, PROJECT_FILES):
        if file.is_file() and _declares_packages(file, python):
            files.append(file)
            break
    if Path("pyproject.toml").is_file():
        members = read_project(Path("pyproject.toml"), python, Path()).members
        files += [file for file in members if file not in files]
    if files:
        return files
    names = ", ".join(_LOCK_FILES)
    raise BadInput(f"--base: {Path.cwd()} has no {names} or project. Name the lock file with --lock.")


def _declares_packages(file: Path, python: str) -> bool:
    """Many a pyproject.toml and setup.cfg only configures tools."""
    if file.name == "setup.cfg":
        return b"install_requires" in file.read_bytes()
    if file.name == "setup.py":
        return True
    tables = read_project(file, python, Path()).tables.keys()
    return bool(tables & {"project", "poetry"} or ("groups" in tables and not Path("setup.py").exists()))


@dataclass(frozen=True)
class Changes:
    trees: Trees
    python: str
    #: What each dependency file says in the working tree.
    locks: Sequence[Lock]

    def may_move(self, lock: Lock) -> bool:
        """Whether this file changed, or anything that it rests on."""
        has_changed = bool(self.trees.changed_archives()) or self.trees.has_changed([Path("uv.toml")])
        if lock.path.name in PROJECT_FILES:
            return (has_changed or self._project_changed(lock.path)) and not self._is_locked(lock)
        if lock.local and not lock.is_complete and self._changed_packaging():
            return True
        return has_changed or self.trees.has_changed([lock.path, *lock.included])

    def local_code(self, lock: Lock) -> Iterator[str]:
        """A submodule that moved, or a framework's own source. Other local code is the user's."""
        for place in (*lock.local, *map(str, lock.included)):
            path = Path(place).resolve()
            is_framework = canonicalize_name(Path(place).name) in FRAMEWORKS
            for changed in self.trees.changed:
                is_submodule = path.is_relative_to(changed) and changed.is_dir()
                if is_submodule or (is_framework and changed.is_relative_to(path)):
                    yield place

    def unread(self) -> Iterator[str]:
        """A sentence for each change to a dependency file that has no two sides to compare."""
        here = Path.cwd()
        for path in sorted(path.relative_to(here) for path in self.trees.changed if here in path.parents):
            if _OTHER_TOOLS.fullmatch(str(path)):
                yield f"{path} changed, and shardgate cannot read it. Name an exported file with --lock."
            elif not path.exists() and self._held_a_framework(path):
                yield f"{path} is gone, so the versions that it held are not compared with any others."

    def _held_a_framework(self, path: Path) -> bool:
        if not any(fnmatch(str(path), pattern) for pattern in _LOCK_FILES):
            return False
        content = self.trees.earlier_content(path)
        return any(name.encode() in content for name in FRAMEWORKS)

    def _changed_packaging(self) -> set[Path]:
        """Files that a build backend may read its dependencies from, less the lists that we compare."""
        compared = {file.resolve() for lock in self.locks for file in (lock.path, *lock.included)}
        project = b"".join(file.read_bytes() for file in map(Path, PROJECT_FILES) if file.is_file())
        lists = set()
        for path in self.trees.changed:
            is_named = (
                _LIST_OF_REQUIREMENTS.search(path.parent.name + path.name)
                or os.fsencode(path.name) in project
            )
            if path.suffix in (".txt", ".in") and is_named:
                lists.add(path)
        return {path for path in self.trees.changed if path.name in PROJECT_FILES} | (lists - compared)

    def _project_changed(self, file: Path) -> bool:
        changed = self._changed_packaging()
        project = read_project(file, self.python, Path())
        has_local_parts = project.lock.local or "sources" in project.tables.get("uv", {})
        if not changed or not project.is_static or (has_local_parts and changed - {file.resolve()}):
            return bool(changed)
        try:
            return read_project(file, self.python, self.trees.before).tables != project.tables
        except BadInput:
            return True

    def _is_locked(self, project: Lock) -> bool:
        """Whether the project's own lock file changed with it and meets it, so that it tells the whole."""
        asked = [*project.packages.values(), *(entry for entry in project.elsewhere if entry.applies)]
        for lock in self.locks:
            is_the_projects = lock.is_complete and lock.path.suffix in (".lock", ".toml")
            if is_the_projects and self.trees.has_changed([lock.path]):
                return all(_is_met(entry, lock) for entry in asked)
        return False


def _is_met(asked: Locked, lock: Lock) -> bool:
    for choice in lock.choices.values() or [lock]:
        locked = choice.packages.get(asked.want.name)
        if locked and (locked.want.kind != "exact" or asked.want.allows(locked.version)):
            return True
    # A member of the workspace is asked for by its name, and locked by its folder.
    return not asked.want.specifier and asked.want.name in {
        canonicalize_name(Path(p).name) for p in lock.local
    }
