"""A project and its ``[tool.shardgate]`` table."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from shardgate_compat.protocol import BadInput
from shardgate_matrix.check.options import Options
from shardgate_matrix.check.request import Request, make_request
from shardgate_matrix.common.files import nearest_project
from shardgate_matrix.project.declaration import NamedCell, Project, read_project
from shardgate_matrix.project.keys import TABLE
from shardgate_matrix.project.toml import read_toml

__all__ = ["NamedCell", "Project", "declared_requests", "inside", "open_project"]


@contextlib.contextmanager
def open_project(place: Path | None = None) -> Iterator[Project]:
    """Read a ``pyproject.toml``, and make its folder the working directory for the length of the block.

    `place` is the file or its folder. Without it, the nearest one from the working directory up is read.
    """
    place = place or nearest_project(Path.cwd())
    if place is None:
        raise BadInput("There is no pyproject.toml here or above. `shardgate init` writes one.")
    file = place / "pyproject.toml" if place.is_dir() else place
    document = read_toml(file, os.path.relpath(file))
    with inside(file.parent):
        yield read_project(document)


def declared_requests(options: Options) -> list[Request]:
    """What `options` name to check, or else what the working directory declares, with them laid over it."""
    file = Path("pyproject.toml")
    is_named = options.command or options.config or options.via or options.models
    if is_named or not file.is_file() or (document := read_toml(file, file.name)).get(*TABLE) is None:
        return [make_request(options)]
    project = read_project(document)
    given = {name: value for name, value in vars(options).items() if value != getattr(Options(), name)}
    given["requirements"] = (*project.requirements, *options.requirements)
    declared = [request.options for request in project.requests] or [Options()]
    return [make_request(replace(own, **given)) for own in declared]


@contextlib.contextmanager
def inside(folder: Path) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
