"""The matrix as work for other programs to hand out: tox, nox and GitHub Actions."""

from __future__ import annotations

import shlex
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells.interpreters import is_version
from shardgate_matrix.matrix.cell_list import Listing, list_cells
from shardgate_matrix.project import open_project

_MOST_GITHUB_JOBS = 256


def commands(folder: Path) -> dict[str, list[str]]:
    """A name and a command for each cell of the project in `folder`.

    If the cells cannot all be listed, one more is named "all" and runs the whole matrix, which then says
    why. So the failure shows when the cells are run, and other environments and sessions still work.
    """
    run = [sys.executable, "-m", "shardgate_matrix", "matrix", "run", "--project", str(folder.absolute())]
    try:
        with open_project(folder) as project:
            listing = list_cells(project)
    except BadInput:
        return {"all": run}
    found = {spec.name: [*run, "--cell", spec.name] for spec in listing.cells}
    return {**found, "all": run} if listing.gaps else found


def github_matrix(listing: Listing, profiles: tuple[str, ...], until: datetime) -> dict[str, Any]:
    """For ``strategy.matrix``: a job for each cell and profile."""
    jobs = [
        {
            "cell": spec.name,
            "python": spec.python if is_version(spec.python) else "",
            "profile": profile,
            "arguments": shlex.join(
                ["--cell", spec.name, "--profile", profile, "--until", f"{until:%Y-%m-%dT%H:%M:%SZ}"]
            ),
        }
        for profile in profiles
        for spec in listing.cells
    ]
    if len(jobs) > _MOST_GITHUB_JOBS:
        raise BadInput(
            f"--github: GitHub takes {_MOST_GITHUB_JOBS} jobs, and these are {len(jobs)}. Use --shard."
        )
    return {"include": jobs}
