"""The versions that a project's files ask for.

A *lock* is what one file says for this platform and Python. `read_lock` needs no network, and leaves a range
as a range. `resolve` asks uv what a fresh install of a requirements file or a project would take.
"""

from __future__ import annotations

from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells.locks.entries import Lock, Locked, archive_of, is_for_gpus
from shardgate_matrix.cells.locks.lines import read_requirements
from shardgate_matrix.cells.locks.projects import read_project
from shardgate_matrix.cells.locks.resolving import resolve
from shardgate_matrix.cells.locks.tables import read_tables, read_toml
from shardgate_matrix.cells.locks.uv_lock import read_uv_lock
from shardgate_matrix.cells.wants import PROJECT_FILES

__all__ = [
    "PROJECT_FILES",
    "Lock",
    "Locked",
    "archive_of",
    "is_for_gpus",
    "read_lock",
    "read_project",
    "resolve",
]


def read_lock(path: Path, python: str, folder: Path = Path()) -> Lock:
    """`python` is the version that markers are held against. `folder` stands for the working directory."""
    if path.name in PROJECT_FILES:
        project = read_project(path, python, folder)
        if not project.is_static:
            raise BadInput(f"{path}: has no list of dependencies under [project]. Name a lock file.")
        return project.lock
    if path.suffix not in (".lock", ".toml") or path.name.startswith("requirements"):
        return read_requirements(path, python, folder)
    text, data = read_toml(folder / path)
    if "version" in data and "requires-python" in data:
        return read_uv_lock(path, text, data, python, folder)
    return read_tables(path, text, data, python, folder)
