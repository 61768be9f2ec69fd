"""What each of a project's dependency files would install at a commit, and what it would now."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.wording import listed
from shardgate_matrix.cells import CellUnavailable
from shardgate_matrix.cells.locks import PROJECT_FILES, Lock, Locked, read_lock, read_project, resolve
from shardgate_matrix.cells.sources import CPU_INDEX, TORCH_FAMILY
from shardgate_matrix.compare.changes import Changes
from shardgate_matrix.compare.trees import Trees

#: A move between PyTorch's own indexes shows in the local label of torch's version.
_PYTORCHS_INDEXES = CPU_INDEX.removesuffix("cpu")


@dataclass(frozen=True)
class Sides:
    #: Before and after, for each choice among extras that exclude each other.
    pairs: tuple[tuple[Lock, Lock], ...] = ()
    #: A sentence for each change of which we cannot tell what it installs.
    gaps: tuple[str, ...] = ()
    #: The local folders and archives that changed, and that neither side installs.
    local: tuple[str, ...] = ()
    #: Why uv could not resolve a side. The pairs then hold only what the file itself says.
    unresolved: str = ""


def stated_in(file: Path, python: str, folder: Path = Path()) -> Lock:
    """What the file itself says, which for a ``setup.py`` is nothing."""
    if file.name in PROJECT_FILES:
        return read_project(file, python, folder).lock
    return read_lock(file, python, folder)


def read_sides(changes: Changes, progress: Callable[[str], None]) -> Iterator[Sides]:
    """A file is left out if nothing that it rests on has changed."""
    reader = _Reader(changes.trees, changes.python, changes.locks, progress)
    for lock in changes.locks:
        yield Sides(local=tuple(changes.local_code(lock)))
        if changes.may_move(lock):
            yield reader.sides(lock.path)


@dataclass(frozen=True)
class _Reader:
    trees: Trees
    python: str
    #: Of every file, as it is in the working tree.
    locks: Sequence[Lock]
    progress: Callable[[str], None]

    def sides(self, file: Path) -> Sides:
        after = stated_in(file, self.python, self.trees.after)
        if not (self.trees.before / file).exists():
            before = Lock(path=file, local=after.local, indexes=after.indexes, is_complete=True)
        else:
            try:
                before = stated_in(file, self.python, self.trees.before)
            except BadInput as error:
                said = " ".join(self.trees.without_scratch(str(error)).split())
                return Sides(gaps=(f"In commit {self.trees.commit[:12]}, {said}",))
        unresolved = ""
        try:
            pairs = self._installs(before, after)
        except (BadInput, CellUnavailable, OSError) as error:
            said = " ".join(self.trees.without_scratch(str(error)).split())
            unresolved = f"uv cannot tell what {file} would install: {said}"
            pairs = _paired(before, after)
        local = {place for pair in pairs for place in self._changed_local(*pair)}
        return Sides(tuple(pairs), tuple(_changed_indexes(before, after)), tuple(local), unresolved)

    def _installs(self, before: Lock, after: Lock) -> list[tuple[Lock, Lock]]:
        if before.is_complete and after.is_complete:
            return _paired(before, after)
        self.progress(f"Asking uv what {after.path} would install")
        preferred: list[Locked] = []
        if after.path.name in PROJECT_FILES:
            preferred = [entry for lock in self.locks if lock.is_complete for entry in lock.packages.values()]
        new = resolve(after, self.python, self.trees.after, preferred, self.progress)
        if (self.trees.before / before.path).exists():
            old = resolve(before, self.python, self.trees.before, preferred, self.progress)
        else:
            old = replace(before, local=new.local)
        return [_with_torch_at_hand(*pair, after) for pair in _paired(old, new)]

    def _changed_local(self, before: Lock, after: Lock) -> Iterator[str]:
        yield from set(before.local) ^ set(after.local)
        for path, name in self.trees.changed_archives().items():
            # One that is found through find-links is not what we would install.
            if path.exists() and name in after.packages and after.packages[name].want.kind != "local":
                yield path.name


def _changed_indexes(before: Lock, after: Lock) -> Iterator[str]:
    changed = sorted(set(before.indexes) ^ set(after.indexes))
    if others := [index for index in changed if not index.startswith(_PYTORCHS_INDEXES)]:
        yield f"{after.path} takes its packages from other places than before: {listed(others)}."


def _paired(before: Lock, after: Lock) -> list[tuple[Lock, Lock]]:
    """A choice that only one side has is held against the other's default."""
    titles = dict.fromkeys([*after.choices, *before.choices]) or [""]
    return [(before.choices.get(title, before), after.choices.get(title, after)) for title in titles]


def _with_torch_at_hand(before: Lock, after: Lock, stated: Lock) -> tuple[Lock, Lock]:
    """A torch that is neither pinned nor moved is no reason to download the newest."""
    old, new = dict(before.packages), dict(after.packages)
    family = old.keys() & new.keys() & set(TORCH_FAMILY)
    if all(old[name].version == new[name].version for name in family):
        for name in family:
            asked = stated.packages.get(name)
            if asked is None:
                del old[name], new[name]
            elif asked.want.kind == "range":
                old[name] = new[name] = asked
    return replace(before, packages=old), replace(after, packages=new)
