"""Cells: one set of package versions and a Python, as a real environment, and running a plan in one."""

from shardgate_matrix.cells.cell import Cell, CellUnavailable
from shardgate_matrix.cells.environments import local_versions
from shardgate_matrix.cells.ledger import Outcome
from shardgate_matrix.cells.prepare import prepare_cell
from shardgate_matrix.cells.running import run_plan

__all__ = ["Cell", "CellUnavailable", "Outcome", "local_versions", "prepare_cell", "run_plan"]
