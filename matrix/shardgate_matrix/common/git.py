"""The files of a source tree, and what git says of it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

__all__ = ["git", "head_commit", "is_dirty", "source_files", "tracked_files"]

_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}


def git(folder: Path, *arguments: str) -> str:
    """Its output. Empty if there is no git, or no repository."""
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments], stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError:
        return ""
    return "" if done.returncode else os.fsdecode(done.stdout).rstrip("\n")


def head_commit() -> str:
    """Of the working directory. Empty outside git."""
    return git(Path(), "rev-parse", "--verify", "HEAD")


def is_dirty() -> bool:
    """Whether tracked files differ from that commit."""
    return bool(git(Path(), "--no-optional-locks", "status", "-suno"))


def tracked_files(folder: Path) -> list[Path]:
    return [folder / name for name in git(folder, "ls-files", "-z").split("\0") if name]


def source_files(folder: Path, *suffixes: str) -> Iterator[Path]:
    """Tracked or not, but none in a hidden folder, an environment or a cache. Links are followed, once."""
    seen: set[str] = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or (seen and _ENVIRONMENT_MARKS.intersection([*files, *folders])):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _NOT_SOURCE)
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(suffixes))
