"""From the command line to what is to be audited. A suite needs no pyproject.toml."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.wording import listed, shortened
from shardgate_matrix.audit.profiles import profile_named
from shardgate_matrix.audit.reports import RunReport, read_report, reports_in
from shardgate_matrix.audit.run import AuditScope
from shardgate_matrix.audit.settings import AuditSettings, CiJob, JobCell, read_settings
from shardgate_matrix.common.files import nearest_project, require_writable
from shardgate_matrix.project import Project, inside, open_project
from shardgate_matrix.project.keys import TABLE
from shardgate_matrix.project.toml import read_toml

_WEEK = 7 * 24 * 3600
_ROOT_MARKS = ("pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg", "setup.py", ".git")


@dataclass(frozen=True)
class AuditOptions:
    """The options as they were typed."""

    path: Path | None = None
    profiles: Sequence[str] = ()
    reports: Sequence[str] = ()
    previous: Sequence[str] = ()
    requirements: Sequence[str] = ()
    python: str | None = None
    baseline: Path | None = None
    write_baseline: bool = False
    run: bool = False
    advise: bool | None = None
    deadline: float | None = None
    lock: Path | None = None


@contextlib.contextmanager
def open_suite(options: AuditOptions) -> Iterator[AuditScope]:
    """For the length of the block, the working directory is the one that pytest is started in."""
    if options.deadline is not None and not 0 < options.deadline <= _WEEK:
        raise BadInput(
            f"--deadline: is {options.deadline:g}. It must be a number of seconds above 0, up to a week."
        )
    here, target = Path.cwd(), Path(os.path.realpath(options.path or "."))
    if not os.path.exists(target):  # noqa: PTH110 (pathlib raises for a name that is too long)
        raise BadInput(f"{shortened(str(options.path), 200)}: there is no such file or folder.")
    if target.is_file() and target.suffix in (".xml", ".audit"):
        raise BadInput(f"{options.path}: PATH names the tests. Give a report as --junit FILE.")
    root, is_declared = _root(target, here)
    with open_project(root) if is_declared else inside(root) as project:
        path = "" if options.path is None or target == root else target.relative_to(root).as_posix()
        settings = _settings(options, project, path, here)
        if options.run and not project:
            raise BadInput("--run needs a [tool.shardgate] table. Without one, use pytest --audit-record.")
        if options.write_baseline:
            if not settings.baseline:
                raise BadInput(
                    "--write-baseline needs --baseline FILE, or baseline in [tool.shardgate.audit]."
                )
            if settings.baseline.exists() and not options.baseline and (path or options.profiles):
                raise BadInput(f"{settings.baseline}: is of the whole suite. Leave out PATH and --profile.")
            require_writable(settings.baseline)
        yield AuditScope(
            settings,
            project,
            path,
            tuple(_reports(options.reports, settings.jobs, here)),
            tuple(_reports(options.previous, settings.jobs, here)),
            run=options.run,
            advise=options.advise,
            write_baseline=options.write_baseline,
            deadline=options.deadline or math.inf,
        )


def _root(target: Path, here: Path) -> tuple[Path, bool]:
    """The folder, and whether it has a ``[tool.shardgate]``."""
    folders = [target, *target.parents] if target.is_dir() else list(target.parents)
    if root := nearest_project(folders[0]):
        file = root / "pyproject.toml"
        if read_toml(file, os.path.relpath(file)).get(*TABLE) is not None:
            return root, True
    if here in folders:
        return here, False
    marked = (place for place in folders if any((place / name).exists() for name in _ROOT_MARKS))
    return next(marked, folders[0]), False


def _settings(options: AuditOptions, project: Project | None, path: str, here: Path) -> AuditSettings:
    settings = read_settings(project) if project else AuditSettings()
    words = [word.strip() for value in options.profiles for word in value.split(",") if word.strip()]
    if options.profiles and not words:
        raise BadInput("--profile: is empty.")
    jobs = (
        [job for word in words for job in _jobs_for(word, settings)]
        or settings.jobs
        or _jobs_for("cpu", settings)
    )
    # A job that --run starts must be the whole job.
    jobs = [
        job if job.arguments or not path or options.run else replace(job, arguments=(_argument(path),))
        for job in jobs
    ]
    if options.requirements or options.python or options.lock:
        python = str(here / options.python) if options.python and "/" in options.python else options.python
        cell = JobCell(tuple(options.requirements), python, lock=options.lock and _moved(options.lock, here))
        jobs = [replace(job, cell=cell) for job in jobs]
    baseline = _moved(options.baseline, here) if options.baseline else settings.baseline
    return replace(settings, jobs=tuple(dict.fromkeys(jobs)), baseline=baseline)


def _argument(path: str) -> str:
    return f"./{path}" if path.startswith(("-", "@")) else path


def _jobs_for(word: str, settings: AuditSettings) -> list[CiJob]:
    """The declared jobs of that name or profile, or else the whole suite on that profile."""
    named = [job for job in settings.jobs if job.name.lower() == word.lower()]
    if declared := named or [job for job in settings.jobs if job.profile.name.lower() == word.lower()]:
        return declared
    try:
        profile = profile_named(word, settings.gpus)
    except ValueError as error:
        known = f" The jobs are {listed(job.name for job in settings.jobs)}." if settings.jobs else ""
        raise BadInput(f"--profile: {shortened(word)} {error}{known}") from None
    return [CiJob(profile.name, profile)]


def _reports(values: Sequence[str], jobs: Sequence[CiJob], here: Path) -> Iterator[RunReport]:
    for value in dict.fromkeys(values):
        job, _, name = value.partition("=")
        if not name or os.path.exists(here / value):  # noqa: PTH110
            job, name = "", value
        if not name:
            raise BadInput("The name of a report is empty.")
        path = _moved(Path(name), here)
        files = reports_in(path) if os.path.isdir(path) else [path]  # noqa: PTH112
        if not files:
            raise BadInput(f"{name}: holds no .xml or .audit file.")
        yield from (read_report(file, jobs, job) for file in files)


def _moved(path: Path, here: Path) -> Path:
    """A path that was typed in `here`, as it is reached from the working directory."""
    return path if path.is_absolute() or here == Path.cwd() else Path(os.path.relpath(here / path))
