"""Which files a task's verdict rests on, given what its run was seen to read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from shardgate_compat.protocol import Reads
from shardgate_compat.stamp import Files
from shardgate_compat.stamp.snapshot import Snapshot
from shardgate_matrix.matrix.copies import copied_files
from shardgate_matrix.matrix.inputs import declared_inputs
from shardgate_matrix.matrix.tasks import MatrixTask
from shardgate_matrix.project import Project


def footing_of(
    task: MatrixTask, project: Project, snapshot: Snapshot, reads: Reads | None, sites: Iterable[str]
) -> tuple[Files, bool]:
    """The files, and whether any of the project's code or configs took part. `reads` is None if unknown."""
    options = task.request and task.request.options
    seen = reads or Reads()
    used = [name for name in snapshot.files_read(seen) if not _is_packaging(name)]
    if reads is None:
        whole = True
        ran_project = not options or bool(options.command) or any(":" in model for model in options.models)
    else:
        # Our own loops read through Python alone. The user's code can use native code and other programs.
        ran_users_code = not options or bool(options.command) or any(name.endswith(".py") for name in used)
        whole, ran_project = ran_users_code and not reads.is_complete, bool(used)
    if copied_files(project, sites, seen.modules, snapshot.tree):
        # No log has what is read in an environment.
        whole = ran_project = True
    declared = (str(file.absolute()) for file in declared_inputs(project))
    files = snapshot.files(replace(seen, paths=(*seen.paths, *declared)), whole=whole)
    return files, ran_project or bool(options and options.config)


def _is_packaging(name: str) -> bool:
    """Tools read these to find their own settings, or the versions that are installed."""
    return name in ("pyproject.toml", "setup.cfg", "tox.ini", "pytest.ini") or ".egg-info/" in name
