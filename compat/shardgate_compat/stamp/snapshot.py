"""Turns the paths that a run touched into the `Files` of its stamp."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from shardgate_compat.protocol import Reads
from shardgate_compat.protocol.secrets import masked
from shardgate_compat.stamp import Files, Kind
from shardgate_compat.stamp.tree import FOLDER, Tree, folder_of, pattern_of

#: A run that touches more untracked files than the first figure has a dataset. Where a folder has the second
#: figure of them with one suffix, their names, sizes and times stand in for their content.
_MOST_DATA_FILES, _FEWEST_IN_PATTERN = 100, 4


class Snapshot:
    """Taken before a run, so that a file that is edited while it runs leaves its evidence stale."""

    def __init__(self, root: Path) -> None:
        self._start = time.time_ns()
        self.tree = Tree(root)
        self._project = self.tree.project

    def files(self, reads: Reads, *, whole: bool) -> Files:
        """With `whole`, the run rests on all of the project's files as well."""
        tree, modules = self.tree, frozenset(reads.modules)
        states = [tree.state("modules", tree.name_of(path), modules) for path in reads.import_folders]
        touched = [*self._grouped([*map(tree.name_of, reads.paths), *self._links_to(reads)])]
        listed = [tree.name_of(path) for path in reads.listed]
        touched += (("listing", name) for name in listed)
        # Where the run put a cache or an output beside its data, the names of the data still count.
        written = {name for name in listed if self._was_written("listing", name)}
        beside = (name for name in map(tree.name_of, reads.paths) if folder_of(name) in written)
        patterns = {pattern_of(name) for name in beside if Path(name).suffix}
        touched += (("pattern", pattern) for pattern in sorted(patterns))
        for kind, name in touched:
            if name in self._project or not self._was_written(kind, name):
                states.append(tree.state(kind, name))
            elif reads.is_complete and not name.startswith("/"):
                # The guard kept the job from writing here, so this is not its output.
                state = tree.state(kind, name)
                is_file = kind == "file" and state.content != FOLDER
                states.append(replace(state, content="changed while it ran") if is_file else state)
        # Libraries try an argument as a path, and the argument may be a token.
        states = [state for state in states if state.content or masked(state.path) == state.path]
        return Files(
            seen=tuple(replace(state, is_local=tree.is_local(state)) for state in states),
            modules=reads.modules,
            project=tree.summary if whole else None,
        )

    def files_read(self, reads: Reads) -> list[str]:
        """Those of the repository that exist."""
        names = map(self.tree.name_of, reads.paths)
        return [name for name in names if not name.startswith("/") and os.path.isfile(self.tree.root / name)]  # noqa: PTH113

    def _links_to(self, reads: Reads) -> Iterator[str]:
        """The guard follows a link itself, so that a log has only the place to which it led."""
        reached: set[str] = set()
        for path in (*reads.paths, *reads.listed):
            while path and path not in reached:
                reached.add(path)
                path = path.rpartition("/")[0]
        return (link for link in self.tree.links() if os.path.realpath(self.tree.root / link) in reached)

    def _grouped(self, paths: Iterable[str]) -> Iterator[tuple[Kind, str]]:
        names = sorted(set(paths))
        untracked = (
            name for name in names if name not in self._project and name not in self.tree.git.tracked
        )
        data = {name: pattern_of(name) for name in untracked if os.path.isfile(self.tree.root / name)}  # noqa: PTH113
        counts = Counter(data.values() if len(data) > _MOST_DATA_FILES else ())
        patterns = {pattern for pattern, count in counts.items() if count >= _FEWEST_IN_PATTERN}
        yield from (("pattern", pattern) for pattern in sorted(patterns))
        yield from (("file", name) for name in names if data.get(name) not in patterns)

    def _was_written(self, kind: Kind, name: str) -> bool:
        try:
            names = self.tree.matching(name) if kind == "pattern" else [name]
            return any((self.tree.root / name).stat().st_ctime_ns > self._start for name in names)
        except (OSError, ValueError):
            return False
