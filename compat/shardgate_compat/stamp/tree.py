"""The state of what a run touched, and what of it has changed since."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import stat
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from shardgate_compat.stamp import Kind, PathState, Stamp
from shardgate_compat.stamp.digests import LARGE_BYTES, LENGTH, PYPROJECT, digest_of, file_digest
from shardgate_compat.stamp.git import Git

_PROSE = (".md", ".rst")
ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
FOLDER = "folder"
#: More files of one kind than this under one folder would only swell the evidence.
_CROWD = 1000
#: So many names are searched for links in a fraction of a second.
_MOST_SEARCHED = 20_000


@dataclass(frozen=True)
class Tree:
    """A project's folder. It looks at each thing once, so it is true of the time at which it was asked."""

    root: Path
    _states: dict[tuple[object, ...], PathState] = field(default_factory=dict)

    @functools.cached_property
    def git(self) -> Git:
        return Git(self.root)

    @functools.cached_property
    def identity(self) -> str:
        """Hosted runners can share a name and a path, but git writes this file anew for each clone."""
        cloned = 0
        with contextlib.suppress(OSError):
            cloned = ((self.git.top or self.root) / ".git/description").stat().st_mtime_ns
        return digest_of([platform.node(), self.root, cloned])

    @functools.cached_property
    def project(self) -> dict[str, str]:
        """The content of each tracked file that is not prose, and of Python files yet to be added."""
        names = [name for name in self.git.tracked if not name.endswith(_PROSE)]
        contents = {name: self.state("file", name).content for name in sorted({*names, *self._sources()})}
        return {name: content for name, content in contents.items() if content}

    @functools.cached_property
    def summary(self) -> dict[str, str]:
        """`project`, with one entry such as ``data/**.png`` for each crowd of files."""
        groups = defaultdict(list)
        for name in self.project:
            groups[f"{name.partition('/')[0]}/**{_suffix(name)}"].append(name)
        summary = dict(self.project)
        for pattern, names in groups.items():
            if len(names) > _CROWD:
                summary[pattern] = digest_of([(name, summary.pop(name)) for name in names])
        return summary

    def _sources(self) -> Iterator[str]:
        is_source = functools.cache(self._is_source_folder)
        if self.git.top:
            for name in self.git.untracked("*.py"):
                if all(map(is_source, Path(name).parents[:-1])):
                    yield name
            return
        for parent, folders, files in os.walk(self.root):
            here = Path(parent).relative_to(self.root)
            folders[:] = (name for name in folders if is_source(here / name))
            yield from (str(here / name) for name in files if name.endswith(".py"))

    def _is_source_folder(self, folder: Path) -> bool:
        marks = (self.root / folder / mark for mark in ENVIRONMENT_MARKS)
        return not folder.name.startswith(".") and not any(map(os.path.exists, marks))

    def links(self) -> Iterator[str]:
        """The project's symbolic links, the nearest first. A dataset is not searched to its end."""
        folders, entries_left = deque([Path()]), _MOST_SEARCHED
        while folders and entries_left > 0:
            folder = folders.popleft()
            with contextlib.suppress(OSError), os.scandir(self.root / folder) as entries:
                for entry in islice(entries, _CROWD):
                    entries_left -= 1
                    if entry.is_symlink():
                        yield str(folder / entry.name)
                    elif entry.is_dir() and self._is_source_folder(folder / entry.name):
                        folders.append(folder / entry.name)

    def name_of(self, path: str) -> str:
        """What every checkout calls this absolute path."""
        is_inside = f"{path}/".startswith(f"{self.git.top or self.root}/")
        return os.path.relpath(path, self.root) if is_inside else path

    def state(self, kind: Kind, name: str, modules: frozenset[str] = frozenset()) -> PathState:
        key = kind, name, modules if kind == "modules" else None
        if key not in self._states:
            try:
                match kind:
                    case "file":
                        content, detail = self._file(name)
                    case "listing":
                        content, detail = self._listing(name)
                    case "modules":
                        content, detail = self._modules(name, modules), ""
                    case "pattern":
                        content, detail = self._pattern(name)
            except (OSError, ValueError):
                content = detail = ""
            self._states[key] = PathState(kind=kind, path=name, content=content, detail=detail)
        return self._states[key]

    def _file(self, name: str) -> tuple[str, str]:
        if (blob := self.git.tracked.get(name)) and not name.endswith(PYPROJECT):
            return blob[:LENGTH], ""
        status = (self.root / name).stat()
        if not stat.S_ISREG(status.st_mode):
            content = FOLDER if stat.S_ISDIR(status.st_mode) else "special"
            if not (self.root / name).is_symlink():
                return content, ""
            # Each machine may keep its data elsewhere, unless git says where.
            target = digest_of([(self.root / name).readlink()])
            return (target, "") if name in self.git.tracked else (content, target)
        is_sampled = status.st_size > LARGE_BYTES
        return file_digest(self.root / name, status), str(status.st_ctime_ns) if is_sampled else ""

    def _listing(self, name: str) -> tuple[str, str]:
        names = [entry for entry in self._names_in(name) if not entry.startswith((".", "__pycache__"))]
        if self._is_outside_git(name):
            return digest_of(names), ""
        shared = (entry for entry in names if not self.git.ignores(_joined(name, entry)))
        return digest_of(shared), digest_of(names)

    def _modules(self, name: str, wanted: frozenset[str]) -> str:
        found = []
        for entry in self._names_in(name):
            module, _, suffix = entry.partition(".")
            if module not in wanted:
                continue
            if suffix.endswith(("py", "so")) or any((self.root / name / entry).glob("*.py")):
                found.append(module)
        return " ".join(found)

    def _pattern(self, pattern: str) -> tuple[str, str]:
        sizes, times = [], []
        for name in self.matching(pattern):
            if name not in self.git.tracked:
                with contextlib.suppress(OSError):  # A link that leads nowhere.
                    if stat.S_ISREG((status := (self.root / name).stat()).st_mode):
                        sizes.append((name.rpartition("/")[2], status.st_size))
                        times.append(status.st_ctime_ns)
        return (digest_of(sizes), digest_of(times)) if sizes else ("", "")

    def matching(self, pattern: str) -> list[str]:
        folder = folder_of(pattern)
        names = (_joined(folder, entry) for entry in self._names_in(folder))
        return [name for name in names if pattern_of(name) == pattern]

    def _names_in(self, folder: str) -> list[str]:
        return sorted(os.listdir(self.root / folder))  # noqa: PTH208 - A dataset has millions.

    def _is_outside_git(self, name: str) -> bool:
        return name.startswith("/") or self.git.ignores(name)

    def is_local(self, state: PathState) -> bool:
        """Whether something is there that a fresh clone would lack."""
        if not state.content or state.path in self.git.tracked:
            return False
        if state.content == FOLDER:
            return state.path not in self.git.tracked_folders and not state.path.startswith("..")
        if state.kind == "pattern":
            return any(map(self._is_outside_git, self.matching(state.path)))
        return self._is_outside_git(state.path)

    def changes_since(self, stamp: Stamp, is_aside: Callable[[str], bool]) -> list[str]:
        """The paths that differ. `is_aside` names the project's files that count only if they were read."""
        changed = []
        for then, now in self._pairs(stamp):
            if stamp.checkout == self.identity:
                is_same = (then.content, then.detail) == (now.content, now.detail)
            else:
                is_same = then.content == now.content or self._has_one_machine(then, now)
            if not is_same:
                changed.append(_describe(then))
        if stamp.files.project is not None:
            differing = {name for name, _ in stamp.files.project.items() ^ self.summary.items()}
            changed += sorted(name for name in differing if not is_aside(name))
        return list(dict.fromkeys(changed))

    def uncompared(self, stamp: Stamp) -> list[str]:
        """What only this checkout has, or only the one that the run was in."""
        found = []
        for then, now in self._pairs(stamp):
            if then.kind == "listing":
                if then.content == now.content and then.detail != now.detail:
                    found.append(f"files in {then.path}")
            elif then.kind == "modules" or FOLDER in (then.content, now.content):
                continue
            elif self._has_one_machine(then, now):
                found.append(then.path)
        return found

    def _pairs(self, stamp: Stamp) -> Iterator[tuple[PathState, PathState]]:
        modules = frozenset(stamp.files.modules)
        return ((then, self.state(then.kind, then.path, modules)) for then in stamp.files.seen)

    def _has_one_machine(self, then: PathState, now: PathState) -> bool:
        """A runner's data need not be here, nor this machine's outputs on the runner."""
        return (then.is_local and not now.content) or (not then.content and self.is_local(now))


def _joined(folder: str, entry: str) -> str:
    return entry if folder == "." else f"{folder}/{entry}"


def folder_of(name: str) -> str:
    return name.rpartition("/")[0] or "."


def pattern_of(name: str) -> str:
    return _joined(folder_of(name), f"*{_suffix(name)}")


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1]  # noqa: PTH122 - A dataset has millions.


def _describe(state: PathState) -> str:
    folder = "the project's folder" if state.path == "." else state.path
    words = {"listing": f"the names in {folder}", "modules": f"the modules in {folder}"}
    return words.get(state.kind, state.path)
