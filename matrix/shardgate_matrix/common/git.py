"""The files of a source tree, and what git says of it. A failure is never taken for an empty answer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from shardgate_compat.stamp.git import Git, run_git
from shardgate_compat.stamp.git import GitFailed as GitFailed
from shardgate_compat.stamp.tree import ENVIRONMENT_MARKS

_NOT_SOURCE = ("__pycache__", "node_modules", "site-packages")
_EXPORTED = (".py", ".pyi", ".toml", ".cfg", ".txt", ".in")
_LINK = b"120000"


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


def content_at(commit: str, file: Path) -> bytes | None:
    """None if the commit has no such file."""
    rows = run_git(Path(), "--literal-pathspecs", "ls-tree", "-z", commit, "--", str(file)).split()
    return run_git(Path(), "cat-file", "blob", rows[2].decode()) if rows else None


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
    """Write the sources and packaging files that `folder` held at `commit`.

    ``git archive`` would obey export-ignore, and a checkout would run the repository's filters and hooks.
    """
    entries = []
    for row in run_git(folder, "ls-tree", "-r", "-z", commit, "--", ".").split(b"\0")[:-1]:
        facts, _, name = row.partition(b"\t")
        (mode, kind, blob), path = facts.split(), Path(os.fsdecode(name))
        if kind == b"blob" and ".." not in path.parts and (mode == _LINK or path.suffix in _EXPORTED):
            entries.append((mode == _LINK, target / path, blob))
    # Links come last, so that nothing is written through one.
    entries.sort(key=lambda entry: entry[0])
    wanted = b"".join(blob + b"\n" for *_, blob in entries)
    output, at = run_git(folder, "cat-file", "--batch", given=wanted), 0
    for is_link, path, _ in entries:
        start = output.index(b"\n", at) + 1
        size = output[at:start].split()[-1]
        if not size.isdigit():
            raise GitFailed(f"the clone lacks {path.relative_to(target)} of commit {commit[:12]}")
        content, at = output[start : start + int(size)], start + int(size) + 1
        if not is_link:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        elif not os.path.lexists(path) and _inside(path.parent, target):
            path.parent.mkdir(parents=True, exist_ok=True)
            if _inside(path.parent / os.fsdecode(content), target):
                path.symlink_to(os.fsdecode(content))


def _inside(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(folder.resolve())
