"""Cells: one set of package versions and a Python, as a real environment, and running a plan in one."""

from shardgate_matrix.cells.cell import Cell, CellUnavailable
from shardgate_matrix.cells.environments import local_versions
from shardgate_matrix.cells.ledger import PlanOutcome
from shardgate_matrix.cells.prepare import obstacle_to_cell, prepare_cell
from shardgate_matrix.cells.worker import run_plan, run_python

__all__ = [
    "Cell",
    "CellUnavailable",
    "PlanOutcome",
    "local_versions",
    "obstacle_to_cell",
    "prepare_cell",
    "run_plan",
    "run_python",
]
