"""The top of a command's report: what ran, a line for each check, and what was changed to fit."""

from __future__ import annotations

import re
from collections.abc import Sequence

from shardgate_compat.protocol import Adjustment, Result
from shardgate_compat.protocol.catalog import COMMAND_CHECKS
from shardgate_compat.protocol.secrets import masked
from shardgate_matrix.check.report import Report
from shardgate_matrix.check.table import WORDS, mark, rows_of
from shardgate_matrix.common.layout import table, wrapped
from shardgate_matrix.common.terminal import Line

_NEW_FROM_OLD = re.compile(r"(\S+), from (.+)")
_MOST_CHANGES = 16
#: What follows these in a detail is its reason, which --verbose shows.
_REASON = re.compile(r": |, (?:so|because|for|as|and) ")


def check_lines(report: Report, width: int, *, verbose: bool = False) -> list[list[Line]]:
    """A block for each number of ranks. Checks that are all unchecked for one reason get no lines."""
    blocks = []
    for results in rows_of(report.results).values():
        if ran := results[0].engagement:
            blocks.append(wrapped(f"Ran {ran}.", width, rest="  "))
        if {(result.status, result.reason) for result in results} == {("unchecked", results[0].reason)}:
            continue
        lines: list[Line] = []
        for check in dict.fromkeys(result.check for result in results):
            word = mark(results, check)
            lines.append([(check, ""), (WORDS[word], word), (_remark(results, check, verbose), "")])
        blocks.append(table(lines, width))
    return blocks


def _remark(results: Sequence[Result], check: str, verbose: bool) -> str:
    if mark(results, check) == "pass":
        return COMMAND_CHECKS.get(check, "") if verbose else ""
    own = [result for result in results if result.check == check]
    worst = next(result for result in own if mark([result], check) == mark(own, check))
    return re.split(r"(?<=\.) (?=[A-Z])|\n", masked(worst.reason))[0]


def changes_in_words(changes: Sequence[Adjustment]) -> list[str]:
    titles: dict[str, list[str]] = {"Scaled down": [], "Also changed": [], "Not exercised": []}
    for change in changes:
        if change.kind == "not exercised":
            titles["Not exercised"].append(change.key)
        elif change.kind == "capped" or "miniature" in change.detail:
            titles["Scaled down"].append(_in_words(change))
        else:
            titles["Also changed"].append(_in_words(change))
    return [f"{title}: {_shortened(items)}." for title, items in titles.items() if items]


def _shortened(items: Sequence[str]) -> str:
    """A library of models has dozens of sizes. The changes to the run itself come last."""
    items = list(dict.fromkeys(items))
    if len(items) > _MOST_CHANGES:
        kept = _MOST_CHANGES // 2 - 1
        items[kept:-kept] = [f"{len(items) - 2 * kept} more"]
    return ", ".join(items)


def _in_words(change: Adjustment) -> str:
    if values := _NEW_FROM_OLD.fullmatch(change.detail):
        return f"{change.key} from {values[2]} to {values[1]}"
    return f"{change.key} ({_REASON.split(change.detail)[0]})"
