"""Copies of the repository at a commit and as it is now, in which uv may read and build."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.wording import shortened
from shardgate_compat.stamp.git import run_git
from shardgate_matrix.cells.locks import archive_of
from shardgate_matrix.common.git import Blob, GitFailed, ask, blobs_at, with_contents

#: Besides lock files and archives, what a resolver or a build backend reads: VERSION and README.md too.
_PACKAGING_SUFFIXES = ("", ".cfg", ".in", ".md", ".py", ".rst", ".toml", ".txt")
#: A larger file of those kinds is data.
_LARGEST_BYTES = 1 << 20


def commit_of(ref: str) -> str:
    try:
        found = ask(
            Path(), "rev-parse", "--quiet", "--verify", "--end-of-options", f"{ref}^{{commit}}", none=1
        )
    except GitFailed as error:
        raise BadInput(f"--base: {error}") from None
    if not found:
        raise BadInput(
            f"--base: git knows no commit {shortened(ref)!r}. A shallow clone must fetch it first."
        )
    return found[0]


@dataclass
class Trees:
    commit: str
    scratch: Path
    #: The lock files and all that they include. They are copied whatever their names, even if ignored.
    inputs: list[Path]

    @cached_property
    def changed(self) -> set[Path]:
        """The absolute paths of the files and submodules that were edited, added or deleted."""
        untracked = self._paths("ls-files", "-z", "--others", "--exclude-standard")
        ignored = {file.resolve() for file in self.inputs} - self._tracked
        return {path for path in self.edited | untracked | ignored if "site-packages" not in path.parts}

    @cached_property
    def edited(self) -> set[Path]:
        """Those of them that git tracks, or did at the commit."""
        return self._paths("diff", "--name-only", "--no-renames", "--no-relative", "-z", self.commit, "--")

    @cached_property
    def earlier(self) -> dict[Path, Blob]:
        """The files of the commit, by their absolute paths."""
        return {self.top / blob.path: blob for blob in blobs_at(self.top, self.commit)}

    def earlier_content(self, file: Path) -> bytes:
        """Empty if the commit has no such file."""
        blob = self.earlier.get(_absolute(file))
        return next(with_contents(self.top, [blob]))[1] if blob else b""

    def write_earlier(self, paths: Collection[Path], copy: Path) -> None:
        """Write those that the commit has as they were. `copy` stands for the top of the repository."""
        blobs = [blob for path, blob in self.earlier.items() if path in paths]
        for blob, content in with_contents(self.top, blobs):
            target = _made_room(copy / blob.path)
            if blob.is_link:
                target.symlink_to(os.fsdecode(content))
            else:
                target.write_bytes(content)
                target.chmod(blob.mode & 0o777)

    def has_changed(self, files: Iterable[Path]) -> bool:
        return any({_absolute(file), file.resolve()} & self.changed for file in files)

    def changed_archives(self) -> dict[Path, str]:
        """The package of each."""
        return {path: archive[0] for path in sorted(self.changed) if (archive := archive_of(path))}

    @cached_property
    def before(self) -> Path:
        """The working directory's place in the copy of the commit."""
        copy = self._copy("before", self._tracked - self.changed)
        self.write_earlier(set(filter(self._is_wanted, self.changed)), copy)
        return self._working_directory(copy)

    @cached_property
    def after(self) -> Path:
        return self._working_directory(self._copy("after", self._tracked | self.changed))

    def without_scratch(self, text: str) -> str:
        """A message about either copy, in the user's own paths."""
        for folder in (self.before, self.after):
            text = text.replace(f"{folder}/", "").replace(str(folder), ".")
        return text

    @cached_property
    def top(self) -> Path:
        return Path(ask(Path(), "rev-parse", "--show-toplevel")[0])

    @cached_property
    def _tracked(self) -> set[Path]:
        return self._paths("ls-files", "-z", "--recurse-submodules")

    @cached_property
    def _inputs(self) -> set[Path]:
        return {*map(_absolute, self.inputs), *map(Path.resolve, self.inputs)}

    def _paths(self, *arguments: str) -> set[Path]:
        return {self.top / name for name in os.fsdecode(run_git(self.top, *arguments)).split("\0")[:-1]}

    def _is_wanted(self, path: Path) -> bool:
        if path in self._inputs or archive_of(path):
            return True
        is_data = path.is_file() and path.stat().st_size > _LARGEST_BYTES
        return path.suffix in _PACKAGING_SUFFIXES and not is_data

    def _copy(self, name: str, paths: set[Path]) -> Path:
        copy = self.scratch / name
        # A build backend may take the project's version from its tags.
        ask(self.scratch, "clone", "--quiet", "--shared", "--no-checkout", "--", str(self.top), name)
        for path in sorted(paths):
            if not path.is_relative_to(self.top):
                raise BadInput(f"--base: {path} is outside the repository, so it has no earlier version.")
            if path.is_symlink() or (path.is_file() and self._is_wanted(path)):
                target = _made_room(copy / path.relative_to(self.top))
                shutil.copyfile(path, target, follow_symlinks=False)
        return copy

    def _working_directory(self, copy: Path) -> Path:
        folder = copy / Path.cwd().relative_to(self.top)
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def _absolute(path: Path) -> Path:
    return Path(os.path.normpath(path.absolute()))


def _made_room(file: Path) -> Path:
    """Makes its folder, which a link must not lead out of the copy."""
    if file.parent.resolve() != file.parent:
        raise BadInput(
            f"--base: {file.parent.name} is both a link and a folder to git. Commit that change first."
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    return file
