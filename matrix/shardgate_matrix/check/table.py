"""The table of results: a row for each subject, model and world size, and a column for each check."""

from __future__ import annotations

from collections.abc import Sequence

from more_itertools import map_reduce

from shardgate_compat.protocol import Result
from shardgate_matrix.check.report import worst
from shardgate_matrix.common.layout import aligned, length, stacked
from shardgate_matrix.common.terminal import Line

LABELS = ("subject", "model", "ranks")
WORDS = {
    "pass": "pass",
    "fault": "FAULT",
    "unchecked": "unchecked",
    "warning": "warning",
    "accepted": "accepted",
    "quiet": "-",
}


def rows_of(results: Sequence[Result]) -> dict[tuple[str, str, str], list[Result]]:
    ran = (result for result in results if result.subject)
    return map_reduce(ran, lambda result: (result.subject, result.model, str(result.world or "-")))


def mark(results: Sequence[Result], *checks: str) -> str:
    """The worst that these checks found, as a key of `WORDS`."""
    if not (found := [result for result in results if result.check in checks]):
        return "quiet"
    if worst(found) != "pass":
        return worst(found)
    if any(result.accepted for result in found):
        return "accepted"
    return "warning" if any(result.impact for result in found) else "pass"


def results_table(results: Sequence[Result], width: int) -> list[Line]:
    """If the table is too wide, checks that passed everywhere share a column, and the rest go in bands."""
    if not (rows := rows_of(results)):
        return []

    def table(columns: dict[str, list[str]]) -> list[Line]:
        lines: list[Line] = [[(title, "heading") for title in (*LABELS, *columns)]]
        for labels, own in rows.items():
            marks = (mark(own, *checks) for checks in columns.values())
            lines.append(
                [*((_tail(label, width * 3 // 8), "") for label in labels), *((WORDS[m], m) for m in marks)]
            )
        return aligned(lines)

    def fits(columns: dict[str, list[str]]) -> bool:
        return max(map(length, table(columns))) <= width

    columns = {result.check: [result.check] for result in results}
    clean = [check for check in columns if mark(results, check) == "pass"]
    if len(clean) > 1 and not fits(columns):
        columns = {check: [check] for check in columns if check not in clean}
        columns[f"{len(clean)} others" if columns else f"all {len(clean)} checks"] = clean
    bands: list[dict[str, list[str]]] = []
    for title, checks in columns.items():
        if not bands or not fits({**bands[-1], title: checks}):
            bands.append({})
        bands[-1][title] = checks
    return stacked(map(table, bands))


def _tail(text: str, limit: int) -> str:
    """The end of a path or hub id is what tells two apart."""
    return text if len(text) <= limit else "..." + text[3 - limit :]
