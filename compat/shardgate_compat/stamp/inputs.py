"""Tells the user's code and data from all else that a run touches. Use it in the environment that ran."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from shardgate_compat.protocol import Reads
from shardgate_compat.stamp.git import Git

_SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr", "/System")
#: Folders that the versions of packages, and shardgate's own digest, speak for. The others are caches.
_NOT_INPUTS = {
    *("site-packages", "dist-packages", "shardgate_compat", "shardgate_engine"),
    *("__pycache__", ".git", ".hypothesis", ".pytest_cache", ".shardgate"),
}


def reads_from(records: Mapping[str, Iterable[str]], root: Path) -> Reads:
    """`records` are those of a log, and `root` is the project's folder."""
    top = f"{Git(root).top or root}/"
    # A project may itself lie in /tmp or /usr/src, and an environment may lie in the project.
    never = _folders([sys.prefix, sys.base_prefix, tempfile.gettempdir()])
    inside = tuple(folder for folder in never if not top.startswith(folder))
    programs = f"{os.environ.get('PATH', '')}:{os.environ.get('LD_LIBRARY_PATH', '')}".split(":")
    outside = never + _folders([*_SYSTEM, *programs])

    def is_input(path: str) -> bool:
        parts = os.path.relpath(path, top).split("/")
        if _NOT_INPUTS.intersection(parts) or path.endswith(".pyc"):
            return False
        if parts[0] != "..":
            return not f"{path}/".startswith(inside)
        # Hidden folders out there are caches and settings, which change all the time.
        is_hidden = any(part.startswith(".") and part != ".." for part in parts)
        return not (is_hidden or parts[-1] == ".." or f"{path}/".startswith(outside))

    def inputs(word: str) -> tuple[str, ...]:
        return tuple(sorted(filter(is_input, set(map(_normalised, records[word])))))

    return Reads(
        paths=inputs("read"),
        listed=inputs("listed"),
        import_folders=inputs("sys.path"),
        modules=tuple(sorted(records["module"])),
    )


def _folders(paths: Iterable[str]) -> tuple[str, ...]:
    absolute = (path for path in paths if path.startswith("/"))
    return tuple(f"{form}/" for path in absolute for form in (os.path.normpath(path), os.path.realpath(path)))


def _normalised(path: str) -> str:
    """Links stay, so that one which is pointed elsewhere is a change. But ``..`` leaves a link's target."""
    before, found, after = path.rpartition("/../")
    return os.path.normpath(f"{os.path.realpath(f'{before}/..')}/{after}" if found else path)
