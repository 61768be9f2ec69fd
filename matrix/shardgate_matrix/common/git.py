"""The files of a source tree, and what git says of it. A failure is never taken for an empty answer."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardgate_compat.stamp.git import Git, run_git
from shardgate_compat.stamp.git import GitFailed as GitFailed
from shardgate_compat.stamp.tree import ENVIRONMENT_MARKS

_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages")
_EXPORTED = (".py", ".pyi", ".toml", ".cfg", ".txt", ".in")
_LINK_MODE = 0o120000


@dataclass(frozen=True)
class Blob:
    """A file of a commit."""

    path: Path
    mode: int
    hash: str

    @property
    def is_link(self) -> bool:
        return self.mode == _LINK_MODE


def ask(folder: Path, *arguments: str, none: int = 0) -> list[str]:
    """The lines of its output. `none` is the exit status by which this command says that it found nothing."""
    return [line for line in os.fsdecode(run_git(folder, *arguments, none=none)).split("\n") if line]


def head_commit() -> str:
    """Of the working directory. Empty if git names none, and no report matches that."""
    try:
        return ask(Path(), "rev-parse", "--verify", "HEAD")[0]
    except GitFailed:
        return ""


def is_dirty() -> bool:
    """Whether tracked files may differ from that commit. They may if git cannot tell."""
    try:
        return bool(ask(Path(), "status", "--porcelain", "--untracked-files=no"))
    except GitFailed:
        return Git(Path.cwd()).top is not None


def blobs_at(folder: Path, commit: str) -> list[Blob]:
    """Those in `folder`, with paths from there. Links come last, so that nothing is written through one."""
    blobs = []
    for row in os.fsdecode(run_git(folder, "ls-tree", "-r", "-z", commit, "--", ".")).split("\0")[:-1]:
        facts, _, name = row.partition("\t")
        mode, kind, hashed = facts.split()
        if kind == "blob" and ".." not in name.split("/"):
            blobs.append(Blob(Path(name), int(mode, 8), hashed))
    return sorted(blobs, key=lambda blob: blob.is_link)


def with_contents(folder: Path, blobs: Sequence[Blob]) -> Iterator[tuple[Blob, bytes]]:
    """``git archive`` would obey export-ignore, and a checkout would run filters and hooks."""
    wanted = "".join(f"{blob.hash}\n" for blob in blobs)
    output = io.BytesIO(run_git(folder, "cat-file", "--batch", given=wanted.encode()))
    for blob in blobs:
        size = output.readline().split()[-1]
        if not size.isdigit():
            raise GitFailed(f"the clone lacks the earlier version of {blob.path}")
        yield blob, output.read(int(size))
        output.readline()


def source_files(folder: Path, *suffixes: str) -> Iterator[Path]:
    """Tracked or not, but none in a hidden folder, an environment or a cache. Links are followed, once."""
    seen: set[str] = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or (seen and ENVIRONMENT_MARKS.intersection([*files, *folders])):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _NOT_SOURCE)
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(suffixes))


def export(folder: Path, commit: str, target: Path) -> None:
    """Write the sources and packaging files that `folder` held at `commit`."""
    blobs = [blob for blob in blobs_at(folder, commit) if blob.is_link or blob.path.suffix in _EXPORTED]
    for blob, content in with_contents(folder, blobs):
        path = target / blob.path
        if not blob.is_link:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        elif not os.path.lexists(path) and _inside(path.parent, target):
            path.parent.mkdir(parents=True, exist_ok=True)
            if _inside(path.parent / os.fsdecode(content), target):
                path.symlink_to(os.fsdecode(content))


def _inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(folder.resolve())
