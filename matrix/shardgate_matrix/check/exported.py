"""Hands a command the ``PYTHONPATH`` that the user exported, which a worker in another environment lacks."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from shardgate_compat.protocol import Job, Plan
from shardgate_compat.protocol.catalog import COMMAND, LIBRARIES
from shardgate_compat.protocol.prefixes import read_prefixes
from shardgate_compat.protocol.wording import some
from shardgate_matrix.cells import Cell

_OUR_PACKAGES = {"shardgate-compat", "shardgate-engine", "shardgate-matrix"}


def with_exported_path(plan: Plan, cell: Cell) -> tuple[Plan, list[str]]:
    """Also returns a note for each folder that is left out, because it would hide a version under test."""
    exported = os.environ.get("PYTHONPATH")
    if cell.local or not exported or not any(map(_inherits, plan.jobs)):
        return plan, []
    # The report speaks for the libraries, and for every version in an environment that was built.
    under_test = cell.versions.keys() if cell.is_built else cell.versions.keys() & set(LIBRARIES)
    folders, notes = [], []
    for entry in exported.split(os.pathsep):
        folder = entry or "."
        packages = _packages_in(Path(folder))
        if hidden := sorted(packages & under_test):
            notes.append(
                f"{folder} is left out of PYTHONPATH, because it would hide this environment's "
                f"{some(hidden)}. To use it anyway, set PYTHONPATH in the command."
            )
        elif not packages & _OUR_PACKAGES:
            folders.append(folder)
    if not folders:
        return plan, notes
    prefix = f"PYTHONPATH={os.pathsep.join(folders)}"
    jobs = (replace(job, command=(prefix, *job.command)) if _inherits(job) else job for job in plan.jobs)
    return replace(plan, jobs=tuple(jobs)), notes


def _inherits(job: Job) -> bool:
    typed = read_prefixes(job.command)
    return job.subject == COMMAND and "PYTHONPATH" not in (*typed.variables, *typed.unset)


def _packages_in(folder: Path) -> set[str]:
    """By the names of its modules, and of the distributions that were installed into it."""
    names = [file.stem for file in folder.glob("*.py")]
    names += (file.parent.name for file in folder.glob("*/__init__.py"))
    names += (metadata.name.partition("-")[0] for metadata in folder.glob("*.dist-info"))
    return set(map(canonicalize_name, names))
