"""A list of cells, and a grid of verdicts, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.wording import counted, listed, some
from shardgate_matrix.check.display import finding_body
from shardgate_matrix.check.findings import causes, place
from shardgate_matrix.check.identity import clusters, same_cause
from shardgate_matrix.common.layout import aligned, length, section, stacked, wrapped
from shardgate_matrix.common.terminal import Line, Style
from shardgate_matrix.compare.display import SAME
from shardgate_matrix.matrix.cell_list import Listing
from shardgate_matrix.matrix.evidence import Evidence
from shardgate_matrix.matrix.pivot import Pivot, pivot
from shardgate_matrix.matrix.rows import Grid, Row
from shardgate_matrix.matrix.spec import CellSpec


def render_listing(listing: Listing, obstacles: Mapping[CellSpec, str], width: int) -> list[Line]:
    """`obstacles` says why cells cannot be resolved."""
    table: list[Line] = [
        [(spec.name, ""), ("unresolvable", "unchecked") if obstacles.get(spec) else (why, "quiet")]
        for spec, why in listing.cells.items()
    ]
    omitted: dict[tuple[str, str], list[str]] = {}
    for omission in listing.omitted:
        omitted.setdefault((omission.package, omission.reason), []).append(omission.version)
    left_out = (f"{name} {_span(found)}: {why}" for (name, why), found in omitted.items())
    unresolvable = [f"{spec.name}\n{why}" for spec, why in obstacles.items() if why]
    return stacked(
        [
            aligned(table),
            section("Left out", left_out, width),
            section("Cannot be resolved", unresolvable, width, "unchecked"),
            section("Missing", listing.gaps, width, "unchecked"),
            [[(counted(len(listing.cells), "environment"), "heading")]],
        ]
    )


def _span(versions: Sequence[str]) -> str:
    return listed(versions) if len(versions) < 6 else f"{len(versions)} from {versions[0]} to {versions[-1]}"


class _Entry(NamedTuple):
    row: Row
    evidence: Evidence
    result: Result
    repeat: str


def render_grid(grid: Grid, width: int) -> list[Line]:
    seen = [
        _Entry(row, record, *pair)
        for row in grid.rows
        for record in row.evidence
        for pair in zip(record.results, record.repeats, strict=True)
    ]
    faulty = (entry for entry in seen if entry.result.status == "fault")
    faults = clusters(faulty, lambda one, other: same_cause(one.result, other.result))
    warnings = (
        f"{place(first)}. {first.reason} {first.fix or ''}"
        for first, *_ in causes((entry.result for entry in seen), "pass")
    )
    unchecked = ((row, reason) for row in grid.rows for reason in _why_unchecked(row))
    notes = ((row, note) for row in grid.rows for record in row.evidence for note in record.notes)
    profiles = dict.fromkeys(row.profile for row in grid.rows)
    return stacked(
        [
            section("Notes", [*grid.notes, *_by_text(notes, grid)], width),
            section("Warnings", warnings, width, "warning"),
            section("Not checked", [*grid.gaps, *_by_text(unchecked, grid)], width, "unchecked"),
            *(_paragraph(number, fault, width) for number, fault in enumerate(faults, 1)),
            section(SAME, grid.sameness.sentences, width),
            *(_table(grid, name, faults, width) for name in profiles),
            [_verdict(grid, len(faults))],
        ]
    )


def _why_unchecked(row: Row) -> list[str]:
    reasons = list(row.lacking)
    for record in row.evidence:
        if not record.is_finished or record.status != "fault":
            reasons += (result.reason for result in record.results if result.status == "unchecked")
    return reasons


def _by_text(pairs: Iterable[tuple[Row, str]], grid: Grid) -> list[str]:
    """Each text once, with the cells that it is true of."""
    rows: dict[str, dict[str, None]] = {}
    several = len({row.profile for row in grid.rows}) > 1
    for row, text in pairs:
        rows.setdefault(text, {})[f"{row.spec.name} on {row.profile}" if several else row.spec.name] = None
    return [
        f"{'Every environment' if len(names) == len(grid.rows) > 1 else some(names)}:\n{text}"
        for text, names in rows.items()
    ]


def _paragraph(number: int, fault: Sequence[_Entry], width: int) -> list[Line]:
    _, evidence, first, repeat = fault[0]
    where = evidence.unit.place_of(first)
    count = len({(entry.row.spec, entry.row.profile) for entry in fault})
    bounds = (
        bound.explanation
        for entry in fault
        for bound in entry.evidence.bounds
        if bound.crash == entry.result.reason
    )
    results = [
        replace(first, fix=" ".join(dict.fromkeys(bounds)) or first.fix),
        *(entry.result for entry in fault[1:]),
    ]
    title = f"FAULT {number}, in {counted(count, 'environment')}: {where}"
    return wrapped(title, width, rest="  ", style="fault") + finding_body(results, repeat, width)


def _table(whole: Grid, profile: str, faults: Sequence[Sequence[_Entry]], width: int) -> list[Line]:
    """One package's versions are the columns if that fills the grid well and fits the width."""
    rows = [row for row in whole.rows if row.profile == profile]

    def mark(row: Row | None) -> tuple[str, Style]:
        if row is None:
            return "-", "quiet"
        numbers = [str(n) for n, fault in enumerate(faults, 1) if any(entry.row is row for entry in fault)]
        verdict = f"FAULT {','.join(numbers)}" if numbers else row.status
        return f"{verdict} {whole.sameness.letter(row.spec.name, profile)}".strip(), row.status

    def lines(grid: Pivot[Row]) -> list[Line]:
        titles = [f"{grid.across} {grid.columns[0]}", *grid.columns[1:]] if grid.across else ["verdict"]
        body: list[Line] = [[*((value, "") for value in key), *map(mark, own)] for key, own in grid.rows]
        return aligned([[(title, "heading") for title in (*grid.down, *titles)], *body])

    grid = pivot(rows)
    if not grid.down or max(map(length, lines(grid))) > width:
        grid = pivot(rows, most_columns=0)
    return wrapped(", ".join(grid.fixed), width, style="heading") + lines(grid)


def _verdict(grid: Grid, faults: int) -> Line:
    counts = Counter(row.status for row in grid.rows)
    parts = [
        *([f"{counts['fault']} with a fault"] if counts["fault"] else []),
        *([f"{counts['unchecked']} not checked"] if counts["unchecked"] else []),
        f"{counts['pass']} passed",
    ]
    found = f"{counted(faults, 'fault')}; " if faults else ""
    tail = " Environments or evidence are missing: see above." if grid.gaps else ""
    return [
        (grid.status.upper(), grid.status),
        (f": {found}of {counted(len(grid.rows), 'environment')}, {', '.join(parts)}.{tail}", ""),
    ]
