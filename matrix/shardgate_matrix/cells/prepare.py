"""From what the user asked for to a cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardgate_matrix.cells.cell import Cell, CellUnavailable
from shardgate_matrix.cells.environments import local_environment


def prepare_cell(
    requirements: Sequence[str], *, python: str | None, needs: Sequence[str], progress: Callable[[str], None]
) -> Cell:
    """The local environment, as it is."""
    if requirements or python:
        raise CellUnavailable("Environments cannot be built yet.")
    local = local_environment()
    return Cell(local.python, local.versions, local=True)
