"""A nox session for each cell."""

from __future__ import annotations

from pathlib import Path

import nox

from shardgate_matrix.matrix.runners import commands

__all__ = ["add_cell_sessions"]


def add_cell_sessions(*, name: str = "cells", project: str | Path = ".", default: bool = False) -> None:
    """Call this in a noxfile. ``nox -s cells`` then runs every cell, and ``nox -s 'cells(NAME)'`` one.

    `project` is the folder of ``pyproject.toml``. With `default`, a plain ``nox`` runs them too.
    """
    cells = [nox.param(command, id=cell) for cell, command in commands(Path(project)).items()]

    # shardgate builds the cell. nox never looks for its Python, and so cannot skip it for want of one.
    @nox.session(name=name, python=False, default=default)
    @nox.parametrize("command", cells)
    def run_cell(session: nox.Session, command: list[str]) -> None:
        """shardgate's checks in this environment."""
        if session.run(*command, *session.posargs, external=True) is None:
            session.error("The checks did not run.")
