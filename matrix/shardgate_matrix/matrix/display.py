"""A list of cells, and a grid of verdicts, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from shardgate_compat.protocol import Result
from shardgate_matrix.check.findings import place
from shardgate_matrix.check.identity import same_fault
from shardgate_matrix.common.layout import aligned, section, stacked, wrapped
from shardgate_matrix.common.terminal import Line, Style, safe
from shardgate_matrix.common.wording import counted, listed
from shardgate_matrix.matrix.cell_list import Listing
from shardgate_matrix.matrix.rows import Grid, Row
from shardgate_matrix.matrix.spec import CellSpec
from shardgate_matrix.project.choices import is_release

__all__ = ["render_grid", "render_listing"]

_MOST_NAMED = 3


def render_listing(listing: Listing, obstacles: Mapping[CellSpec, str], width: int) -> list[Line]:
    """`obstacles` says why cells cannot be resolved."""
    table: list[Line] = [
        [(spec.name, ""), ("unresolvable", "unchecked") if obstacles.get(spec) else (why, "quiet")]
        for spec, why in listing.cells.items()
    ]
    omitted: dict[tuple[str, str], list[str]] = {}
    for each in listing.omitted:
        omitted.setdefault((each.package, each.reason), []).append(each.version)
    left_out = (f"{name} {_span(found)}: {why}" for (name, why), found in omitted.items())
    unresolvable = [f"{spec.name}\n{why}" for spec, why in obstacles.items() if why]
    return stacked(
        [
            aligned(table),
            section("Left out", left_out, width),
            section("Cannot be resolved", unresolvable, width, "unchecked"),
            section("Missing", listing.gaps, width, "unchecked"),
            [[(counted(len(listing.cells), "cell"), "heading")]],
        ]
    )


def _span(versions: Sequence[str]) -> str:
    return listed(versions) if len(versions) < 6 else f"{len(versions)} from {versions[0]} to {versions[-1]}"


@dataclass(frozen=True)
class _Fault:
    """One fault, in however many cells."""

    task: str
    first: Result
    repeat: str
    rows: list[Row] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)
    bounds: list[str] = field(default_factory=list)


def render_grid(grid: Grid, width: int) -> list[Line]:
    faults = _faults(grid.rows)
    unchecked = (
        (row, text)
        for row in grid.rows
        for text in (
            *row.lacking,
            *(
                r.reason
                for e in row.evidence
                if not e.is_finished or e.status != "fault"
                for r in e.results
                if r.status == "unchecked"
            ),
        )
    )
    notes = ((row, note) for row in grid.rows for each in row.evidence for note in each.notes)
    profiles = dict.fromkeys(row.profile for row in grid.rows)
    return stacked(
        [
            section("Notes", [*grid.notes, *_by_text(notes, grid)], width),
            section("Not checked", [*grid.gaps, *_by_text(unchecked, grid)], width, "unchecked"),
            *(_paragraph(number, fault, width) for number, fault in enumerate(faults, 1)),
            *(_table([row for row in grid.rows if row.profile == name], faults, width) for name in profiles),
            [_verdict(grid)],
        ]
    )


def _by_text(pairs: Iterable[tuple[Row, str]], grid: Grid) -> list[str]:
    """Each text once, with the cells that it is true of."""
    rows: dict[str, dict[str, None]] = {}
    several = len({row.profile for row in grid.rows}) > 1
    for row, text in pairs:
        rows.setdefault(text, {})[f"{row.spec.name} on {row.profile}" if several else row.spec.name] = None
    return [
        f"{'Every cell' if len(names) == len(grid.rows) > 1 else _some(list(names))}:\n{text}"
        for text, names in rows.items()
    ]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return listed([*names[:_MOST_NAMED], *([f"{more} more"] if more > 0 else [])])


def _faults(rows: Sequence[Row]) -> list[_Fault]:
    faults: list[_Fault] = []
    for row, each in ((one, evidence) for one in rows for evidence in one.evidence):
        for result, repeat in zip(each.results, each.repeats, strict=True):
            if result.status != "fault":
                continue
            fault = next((known for known in faults if _is_one(known, each.unit.task, result)), None)
            if fault is None:
                faults.append(fault := _Fault(each.unit.task, result, repeat))
            if not fault.rows or fault.rows[-1] is not row:
                fault.rows.append(row)
            fault.checks.append(result.check)
            fault.bounds.extend(bound.explanation for bound in each.bounds if bound.crash == result.reason)
    return faults


def _is_one(fault: _Fault, task: str, result: Result) -> bool:
    first = fault.first
    if (fault.task, first.subject, first.model) != (task, result.subject, result.model):
        return False
    return same_fault(first, result) if result.subject else first.reason == result.reason


def _paragraph(number: int, fault: _Fault, width: int) -> list[Line]:
    first = fault.first
    where = f"{fault.task}, {place(first)}" if first.subject else fault.task
    body = [first.reason, *dict.fromkeys(fault.bounds)]
    if others := [check for check in fault.checks if check != first.check]:
        body.append(f"The same fault in {listed(others)}.")
    title = f"FAULT {number}, in {counted(len(fault.rows), 'cell')}: {where}"
    return [
        *wrapped(title, width, rest="  ", style="fault"),
        *(line for text in body for line in wrapped(text, width, "  ", "  ")),
        [("  Repeat: ", ""), (fault.repeat, "heading")],
    ]


def _table(rows: Sequence[Row], faults: Sequence[_Fault], width: int) -> list[Line]:
    """One package's versions are the columns if that fills the grid well. Else each cell has a line."""
    labels = [row.spec.labels for row in rows]
    axes = {name: list(dict.fromkeys(each.get(name, "-") for each in labels)) for e in labels for name in e}
    varied = [name for name, values in axes.items() if len(values) > 1]
    fixed = [f"{name} {values[0]}" for name, values in axes.items() if name not in varied]
    heading = wrapped(", ".join([*fixed, f"on {rows[0].profile}"]), width, style="heading")

    def mark(row: Row) -> tuple[str, Style]:
        numbers = [str(n) for n, fault in enumerate(faults, 1) if any(each is row for each in fault.rows)]
        return f"FAULT {','.join(numbers)}" if numbers else row.status, row.status

    def lines(across: str | None) -> list[Line]:
        down = [name for name in varied if name != across]
        columns = _in_order(axes[across]) if across else ["-"]
        marks: dict[tuple[str, ...], dict[str, tuple[str, Style]]] = {}
        for row, own in zip(rows, labels, strict=True):
            marks.setdefault(tuple(own.get(name, "-") for name in down), {})[own.get(across or "", "-")] = (
                mark(row)
            )
        if 2 * len(rows) < len(marks) * len(columns):
            return []
        titles = [f"{across} {columns[0]}", *columns[1:]] if across else ["verdict"]
        table: list[Line] = [[(safe(title), "heading") for title in (*down, *titles)]]
        for key in sorted(marks, key=lambda key: list(map(_rank, key))):
            verdicts = (marks[key].get(column, ("-", "quiet")) for column in columns)
            table.append([*((safe(value), "") for value in key), *verdicts])
        return aligned(table)

    for across in sorted(varied, key=lambda name: len(axes[name]))[::-1] if len(varied) > 1 else ():
        if (table := lines(across)) and sum(len(text) for text, _ in table[0]) <= width:
            return [*heading, *table]
    return [*heading, *lines(None)]


def _in_order(values: Iterable[str]) -> list[str]:
    return sorted(values, key=_rank)


def _rank(label: str) -> tuple[bool, Version, str]:
    """Versions in their order, and then all else."""
    return (False, Version(label), "") if is_release(label) else (True, Version("0"), label)


def _verdict(grid: Grid) -> Line:
    counts = Counter(row.status for row in grid.rows)
    parts = [
        *([f"{counts['fault']} with a fault"] if counts["fault"] else []),
        *([f"{counts['unchecked']} not checked"] if counts["unchecked"] else []),
        f"{counts['pass']} passed",
    ]
    tail = " Cells or evidence are missing: see above." if grid.gaps else ""
    return [
        (grid.status.upper(), grid.status),
        (f": of {counted(len(grid.rows), 'cell')}, {', '.join(parts)}.{tail}", ""),
    ]
