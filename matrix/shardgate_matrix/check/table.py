"""The table of results: a row for each subject, model and world size, and a column for each check."""

from __future__ import annotations

from collections.abc import Sequence

from shardgate_compat.protocol import Result
from shardgate_matrix.check.report import worst
from shardgate_matrix.common.terminal import Line, Style, safe

__all__ = ["aligned", "results_table"]

#: A heading, and below it a cell for each row.
_Column = list[tuple[str, Style]]

_GAP = 2
_WORDS = {"pass": "pass", "fault": "FAULT", "unchecked": "unchecked"}


def results_table(results: Sequence[Result], width: int) -> list[Line]:
    """If the table is too wide, checks that passed everywhere share a column, and the rest go in bands."""
    rows: dict[tuple[str, str, int], list[Result]] = {}
    for result in results:
        rows.setdefault((result.subject, result.model, result.world), []).append(result)
    if not rows:
        return []

    def column(heading: str, checks: Sequence[str]) -> _Column:
        cells: _Column = [(heading, "heading")]
        for row in rows.values():
            found = [result for result in row if result.check in checks]
            cells.append((_WORDS[worst(found)], worst(found)) if found else ("-", "quiet"))
        return cells

    labels: list[_Column] = [
        [(heading, "heading"), *((_tail(safe(str(row[index])), width * 3 // 8), "") for row in rows)]
        for index, heading in enumerate(("subject", "model", "ranks"))
    ]
    checks = list(dict.fromkeys(result.check for result in results))
    columns = [column(check, [check]) for check in checks]
    clean = [check for check in checks if worst(r for r in results if r.check == check) == "pass"]
    if _width(labels + columns) > width and len(clean) > 1:
        columns = [column(check, [check]) for check in checks if check not in clean]
        columns.append(column(f"{len(clean)} others" if columns else f"all {len(clean)} checks", clean))
    bands: list[list[_Column]] = []
    for each in columns:
        if not bands or _width([*bands[-1], each]) > width:
            bands.append(list(labels))
        bands[-1].append(each)
    return [line for band in bands for line in ([], *_lines(band))][1:]


def aligned(rows: Sequence[Line]) -> list[Line]:
    """Rows with the same number of pieces, padded into columns."""
    return _lines([list(column) for column in zip(*rows, strict=True)])


def _tail(text: str, limit: int) -> str:
    """The end of a path or hub id is what tells two apart."""
    return text if len(text) <= limit else "..." + text[3 - limit :]


def _width(columns: list[_Column]) -> int:
    return sum(max(len(text) for text, _ in column) + _GAP for column in columns) - _GAP


def _lines(columns: list[_Column]) -> list[Line]:
    widths = [_width([column]) + _GAP for column in columns]
    lines: list[Line] = []
    for row in zip(*columns, strict=True):
        lines.append([])
        for (text, style), width in zip(row, widths, strict=True):
            lines[-1] += [(text, style), (" " * (width - len(text)), "")]
    return lines
