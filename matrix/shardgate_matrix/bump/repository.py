"""Asks git. A failure is never taken for an empty answer, which would read as "never released"."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from shardgate_matrix.common.wording import shortened

__all__ = ["GitFailed", "ask", "export"]

_EXPORTED = (".py", ".pyi", ".toml", ".cfg", ".txt", ".in")
_LINK = b"120000"


class GitFailed(Exception):
    """The message says why, for the user."""


def ask(folder: Path, *arguments: str) -> list[str]:
    """The lines of its output."""
    return [line for line in os.fsdecode(_run(folder, arguments)).split("\n") if line]


def export(folder: Path, commit: str, target: Path) -> None:
    """Write the sources and packaging files that `folder` held at `commit`.

    ``git archive`` would obey export-ignore, and a checkout would run the repository's filters and hooks.
    """
    entries = []
    for row in _run(folder, ("ls-tree", "-r", "-z", commit, "--", ".")).split(b"\0")[:-1]:
        facts, _, name = row.partition(b"\t")
        (mode, kind, blob), path = facts.split(), Path(os.fsdecode(name))
        if kind == b"blob" and ".." not in path.parts and (mode == _LINK or path.suffix in _EXPORTED):
            entries.append((mode == _LINK, target / path, blob))
    # Links come last, so that nothing is written through one.
    entries.sort(key=lambda entry: entry[0])
    output, at = _run(folder, ("cat-file", "--batch"), b"".join(blob + b"\n" for *_, blob in entries)), 0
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


def _run(folder: Path, arguments: tuple[str, ...], given: bytes = b"") -> bytes:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments], input=given, capture_output=True
        )
    except OSError as error:
        raise GitFailed(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0].removeprefix("fatal: ")
        raise GitFailed(shortened(said, 200) or f"git {arguments[0]} exited with {done.returncode}")
    return done.stdout
