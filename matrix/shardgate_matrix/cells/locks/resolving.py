"""Asks uv what a fresh install of a requirements file or of a project would take."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from shardgate_matrix.cells.cache import default_cache
from shardgate_matrix.cells.cell import CellUnavailable
from shardgate_matrix.cells.installer import Installer, download_cache, pip_sources
from shardgate_matrix.cells.locks.entries import Lock, Locked, is_for_gpus, lock_of
from shardgate_matrix.cells.locks.lines import entries_in
from shardgate_matrix.cells.locks.projects import read_project
from shardgate_matrix.cells.wants import PROJECT_FILES
from shardgate_matrix.common.scratch import scratch_folder


def resolve(
    stated: Lock, python: str, folder: Path, preferred: Iterable[Locked], progress: Callable[[str], None]
) -> Lock:
    """Raises `CellUnavailable` with uv's explanation. `preferred` versions are kept where they fit.

    uv may run a build backend, which writes beside its sources. So `folder` must be a copy.
    """
    pins = [entry.want.line for entry in preferred if entry.want.kind == "exact"]

    def with_options(*options: str) -> Lock:
        answer = _compile(stated, python, folder, pins, options, progress)
        return _joined(stated, lock_of(stated.path, entries_in(answer, stated.path, python, folder)))

    if stated.path.name not in PROJECT_FILES:
        return with_options()
    project = read_project(stated.path, python, folder)
    choices = {"": with_options()}
    groups = [f"--group={stated.path.with_name('pyproject.toml')}:{name}" for name in project.groups]
    extras = [f"--extra={name}" for name in project.extras]
    if groups or extras or not project.is_static:
        try:
            choices["all extras and groups"] = with_options("--all-extras", *groups)
        except CellUnavailable:
            if not project.is_static:
                raise
            # They may exclude each other.
            choices |= {option: with_options(option) for option in (*extras, *groups)}
    return replace(choices[""], choices=choices)


def _is_taken_as_stated(entry: Locked) -> bool:
    """Packages for GPUs, and CUDA builds of others, often cannot be built or found on this machine."""
    return is_for_gpus(entry.want.name) or (entry.want.kind == "exact" and "+" in entry.version)


def _compile(
    stated: Lock,
    python: str,
    folder: Path,
    preferred: Sequence[str],
    options: Sequence[str],
    progress: Callable[[str], None],
) -> str:
    sources, cache = pip_sources(), default_cache()
    variables = sources.variables
    if stated.path.name not in PROJECT_FILES:
        # As pip does, for which these files are written.
        variables["UV_INDEX_STRATEGY"] = os.environ.get("UV_INDEX_STRATEGY", "unsafe-best-match")
    special = [entry.want for entry in stated.packages.values() if _is_taken_as_stated(entry)]
    lists = {
        "excludes": [want.name for want in special if is_for_gpus(want.name)],
        "overrides": [want.line for want in special if not is_for_gpus(want.name)],
        # uv keeps the versions that it finds in the file that it is to write.
        "output-file": preferred,
    }
    arguments = ["pip", "compile", "--quiet", "--no-header", *options, *sources.arguments]
    arguments += [f"--directory={folder}", f"--python={sys.executable}", f"--python-version={python}"]
    with cache.in_use(), scratch_folder() as scratch:
        for option, lines in lists.items():
            file = scratch / f"{option}.txt"
            file.write_text("\n".join(lines), encoding="utf-8")
            arguments.append(f"--{option}={file}")
        installer = Installer(scratch, download_cache(cache.root), progress)
        if explanation := installer.run([*arguments, "--", str(stated.path)], variables):
            raise CellUnavailable(explanation)
        return (scratch / "output-file.txt").read_text(encoding="utf-8")


def _joined(stated: Lock, answer: Lock) -> Lock:
    """uv's versions, at the lines that ask for them."""
    packages = {name: replace(entry, line=1) for name, entry in answer.packages.items()}
    for name, entry in stated.packages.items():
        if _is_taken_as_stated(entry):
            packages[name] = entry
        elif name in packages:
            packages[name] = replace(packages[name], file=entry.file, line=entry.line)
    return replace(stated, packages=packages, local=tuple(dict.fromkeys([*stated.local, *answer.local])))
