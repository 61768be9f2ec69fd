"""The verdict as GitHub's Markdown, short enough for a comment."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from shardgate_matrix.common.terminal import safe
from shardgate_matrix.common.wording import shortened
from shardgate_matrix.gate.formats.pivot import pivot
from shardgate_matrix.gate.verdict import Blocker, CellVerdict, Verdict, WaiverUse

__all__ = ["as_markdown"]

#: Four sections of this many characters and the head fit into a comment, which takes 65,536.
_SECTION = 15_000
_LONGEST = 1000
_MOST_DETAILS = 5
#: A backslash does not stop @mentions, #references or links, so any other word is set as code.
_PLAIN = re.compile(r"""[("']*(?!www\.|GH-\d)[^\W_]+([-.,'][^\W_]+)*%?[)"'.,:;?!]*""", re.IGNORECASE)


def as_markdown(verdict: Verdict) -> str:
    parts = (_row([each.part, _status(each.status), _text(each.summary)]) for each in verdict.parts)
    blocks = [
        f"## shardgate: {verdict.word}",
        f"{verdict.summary} Project: {_text(verdict.release)}. {verdict.provenance}.",
        "\n".join([*_heading(["Part", "Verdict", "What was found"]), *parts]),
        _section("What blocks it", map(_blocker, verdict.blockers), "\n\n"),
        _section("Versions", _grid(verdict)),
        _section("Waivers", map(_waiver, verdict.waivers)),
        _section("Notes", (f"- Note: {_text(note)}" for note in verdict.notes)),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _section(title: str, items: Iterable[str], between: str = "\n") -> str:
    kept, room, rest = [], _SECTION, iter(items)
    for item in rest:
        if (room := room - len(item) - len(between)) < 0:
            kept.append(f"\n{1 + sum(1 for _ in rest)} more are in the HTML report.")
            break
        kept.append(item)
    return f"### {title}\n\n{between.join(kept)}" if kept else ""


def _blocker(blocker: Blocker) -> str:
    more = len(blocker.details) - _MOST_DETAILS
    details = [*map(_code, blocker.details[:_MOST_DETAILS]), *([f"and {more} more"] if more > 0 else [])]
    blocks = [
        f"#### {blocker.part}: {_text(blocker.title)}",
        f"Found: {_text(blocker.reason)}",
        "\n".join(f"- {each}" for each in details),
        f"To do: {_text(blocker.remedy)}" if blocker.remedy else "",
        # An indented block has no fence that its text could close.
        f"Repeat it with:\n\n    {safe(blocker.fault.first.repeat)}" if blocker.fault else "",
    ]
    return "\n\n".join(filter(None, blocks))


def _grid(verdict: Verdict) -> Iterator[str]:
    grid = pivot(verdict.cells)
    if grid.fixed:
        yield f"All with {_text(', '.join(grid.fixed))}.\n"
    if grid.rows:
        columns = [f"{grid.across} {each}" for each in grid.columns] if grid.across else ["Verdict"]
        yield "\n".join(_heading([*map(_text, (*grid.down, *columns))]))
        yield from (_row([*map(_text, key), *map(_mark, cells)]) for key, cells in grid.rows)


def _mark(cell: CellVerdict | None) -> str:
    return f"{_status(cell.status)} {', '.join(map(str, cell.faults))}".strip() if cell else ""


def _status(status: str) -> str:
    return f"**{status}**" if status in ("fault", "unchecked") else status


def _waiver(use: WaiverUse) -> str:
    waiver = use.waiver
    why = f"{use.remark} Until {waiver.expires}: {waiver.reason}"
    return f"- **{use.state}**, {_code(waiver.place)}: {_text(waiver.title)} {_text(why)}"


def _heading(titles: list[str]) -> list[str]:
    return [_row(titles), _row(["---"] * len(titles))]


def _row(cells: list[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _text(text: str) -> str:
    """On one line, which it must not start: "1." would begin a list."""
    words = re.findall(r"`[^`]+`[.,:;]?(?!\S)|\S+", shortened(safe(text.replace("\n", " ")), _LONGEST))
    return " ".join(
        word if _PLAIN.fullmatch(word) or re.fullmatch(r"`[^`]+`[.,:;]?", word) else _code(word)
        for word in words
    )


def _code(text: str) -> str:
    text = shortened(safe(text), _LONGEST)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"
