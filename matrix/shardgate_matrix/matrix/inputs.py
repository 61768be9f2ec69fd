"""Digests of everything that a verdict rests on, to tell when it must be found again."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from shardgate_compat.protocol.imports import footprint
from shardgate_matrix.cells import Cell
from shardgate_matrix.cells.cache import digest
from shardgate_matrix.cells.environments import packages_of
from shardgate_matrix.cells.sources import local_path
from shardgate_matrix.common.git import source_files, tracked_files
from shardgate_matrix.project import Project

__all__ = [
    "command_digest",
    "environment_digest",
    "files_digest",
    "model_digest",
    "own_digest",
    "project_digest",
    "source_digest",
]

_OWN_PACKAGES = ("shardgate_engine", "shardgate_compat", "shardgate_matrix")
_PROSE = (".md", ".rst")


def files_digest(folder: Path, files: Iterable[Path]) -> str:
    """Of their content and their places under `folder`, so that it is the same in every checkout."""
    total = hashlib.sha256()
    for file in sorted(set(files)):
        content = hashlib.sha256()
        try:
            if not file.is_file():
                continue
            with file.open("rb") as stream:
                while block := stream.read(1 << 20):
                    content.update(block)
        except OSError:
            content.update(b"unreadable")
        total.update(bytes(file.relative_to(folder)) + b"\0" + content.digest())
    return total.hexdigest()[:20]


def own_digest() -> str:
    specs = map(importlib.util.find_spec, _OWN_PACKAGES)
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    return digest([files_digest(folder, source_files(folder, ".py")) for folder in folders])


def _code_in(folder: Path) -> set[Path]:
    """Code can import any module and open any file, so this errs on the side of too many."""
    return {*source_files(folder, ".py"), *(f for f in tracked_files(folder) if f.suffix not in _PROSE)}


def _declared_inputs(project: Project) -> set[Path]:
    found = (path for pattern in project.inputs for path in Path().glob(pattern))
    return {file for path in found for file in (path, *path.rglob("*"))}


def command_digest(command: Sequence[str], project: Project) -> str:
    """Of the files that it names and the code that they import, or of all code if reading cannot tell."""
    found = footprint(command, ".")
    files = {*(Path(os.path.relpath(file)) for file in found.files), *_declared_inputs(project)}
    return digest([files_digest(Path(), files), "" if found.complete else project_digest(project)])


def project_digest(project: Project, ignored: Iterable[Path | None] = ()) -> str:
    """Of the project's own code. A change to ``[tool.shardgate]`` is no change to that."""
    files = _code_in(Path()) - {Path("pyproject.toml"), *ignored}
    files |= _declared_inputs(project)
    evidence = project.evidence.absolute()
    files = {file for file in files if file.suffix != ".json" or evidence not in file.absolute().parents}
    settings = dict(project.document.data)
    settings["tool"] = {name: table for name, table in settings["tool"].items() if name != "shardgate"}
    return digest([files_digest(Path(), files), settings])


def source_digest(path: Path, project: Project) -> str:
    """Of a checkout or an archive."""
    if not path.is_dir():
        return files_digest(path.parent, [path])
    return project_digest(project) if path.samefile(".") else files_digest(path, _code_in(path))


def model_digest(model: str, project: Project) -> str:
    """Empty for a model that comes from shardgate, transformers or the hub."""
    if ":" not in model:
        return files_digest(Path(model), Path(model).glob("config.json")) if Path(model).is_dir() else ""
    # Each config has a digest of its own, and a change to one is no reason to run the others again.
    code = project_digest(project, [request.options.config for request in project.requests])
    file = Path(model.rpartition(":")[0])
    beside = files_digest(file.parent, source_files(file.parent, ".py")) if file.suffix == ".py" else ""
    return digest([code, beside])


def environment_digest(cell: Cell, project: Project) -> str:
    """Of its versions, and of what a version does not say: a git commit, or an editable checkout's code."""
    origins = {}
    for name, package in packages_of(cell).items():
        try:
            origin = json.loads((package.metadata / "direct_url.json").read_bytes())
            path = local_path(origin["url"]) if origin.get("dir_info", {}).get("editable") else None
            origins[name] = (
                source_digest(path, project) if path else origin.get("vcs_info", {}).get("commit_id")
            )
        except (AttributeError, KeyError, OSError, ValueError):
            continue
    # What runs of shardgate is the copy that is running, whichever one the cell holds.
    origins.pop("shardgate", None)
    return digest([cell.versions, origins])
