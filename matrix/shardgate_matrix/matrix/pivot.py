"""The environments as a table with versions on both axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from packaging.version import Version

from shardgate_matrix.matrix.spec import CellSpec
from shardgate_matrix.project.choices import is_release


class _Placed(Protocol):
    @property
    def spec(self) -> CellSpec: ...
    @property
    def profile(self) -> str: ...


T = TypeVar("T", bound=_Placed)


@dataclass(frozen=True)
class Pivot(Generic[T]):
    #: What all cells share, such as "Python 3.11".
    fixed: tuple[str, ...]
    down: tuple[str, ...]
    #: Empty if there is just a column of verdicts.
    across: str
    columns: tuple[str, ...]
    #: The values of `down`, and for each column its cell, if that is declared.
    rows: tuple[tuple[tuple[str, ...], tuple[T | None, ...]], ...]


def pivot(cells: Sequence[T], most_columns: int = 12) -> Pivot[T]:
    """The columns are the longest axis that leaves the table at least half full."""
    labels = [{**cell.spec.labels, "profile": cell.profile} for cell in cells]
    names = dict.fromkeys(name for cell_labels in labels for name in cell_labels)
    axes = {name: sorted({cell_labels.get(name, "-") for cell_labels in labels}, key=_rank) for name in names}
    varied = [name for name in names if len(axes[name]) > 1]

    def table(across: str) -> Pivot[T]:
        down, columns = tuple(name for name in varied if name != across), tuple(axes.get(across, ["-"]))
        rows: dict[tuple[str, ...], dict[str, T]] = {}
        for cell, own in zip(cells, labels, strict=True):
            rows.setdefault(tuple(own.get(name, "-") for name in down), {})[own.get(across, "-")] = cell
        return Pivot(
            fixed=tuple(f"{name} {axes[name][0]}" for name in names if name not in varied),
            down=down,
            across=across,
            columns=columns,
            rows=tuple(
                (key, tuple(map(rows[key].get, columns)))
                for key in sorted(rows, key=lambda k: [*map(_rank, k)])
            ),
        )

    for found in map(table, sorted(varied, key=lambda name: (-len(axes[name]), -varied.index(name)))):
        if len(found.columns) <= most_columns and len(found.rows) * len(found.columns) <= 2 * len(cells):
            return found
    return table("")


def _rank(label: str) -> tuple[bool, Version, str]:
    return not is_release(label), Version(label if is_release(label) else "0"), label
