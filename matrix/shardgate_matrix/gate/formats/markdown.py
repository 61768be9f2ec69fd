"""The verdict as GitHub's Markdown, short enough for a comment."""

from __future__ import annotations

from collections.abc import Iterator

from shardgate_compat.protocol.wording import capped
from shardgate_matrix.check.exports import account_markdown
from shardgate_matrix.compare.display import SAME
from shardgate_matrix.formats import markdown as md
from shardgate_matrix.gate.verdict import Blocker, CellVerdict, GateVerdict, WaiverUse
from shardgate_matrix.matrix.pivot import pivot

_MOST_DETAILS = 5


def as_markdown(verdict: GateVerdict) -> str:
    parts = (
        md.table_row([part.part, md.status_word(part.status), md.prose(part.summary)])
        for part in verdict.parts
    )
    blocks = [
        f"## shardgate: {verdict.word}",
        f"{verdict.summary} Project: {md.prose(verdict.release)}. {verdict.provenance}.",
        "\n".join([md.table_head(["Part", "Verdict", "What was found"]), *parts]),
        md.section("What blocks it", map(_blocker, verdict.blockers), "\n\n"),
        md.section("Versions", _grid(verdict)),
        md.bullets(SAME, verdict.sameness.sentences),
        md.section("Waivers", map(_waiver, verdict.waivers)),
        md.section("Notes", (f"- Note: {md.prose(note)}" for note in verdict.notes)),
    ]
    return md.document(blocks)


def _blocker(blocker: Blocker) -> str:
    details = capped(list(map(md.code, blocker.details)), _MOST_DETAILS)
    blocks = [
        f"#### {blocker.part}: {md.prose(blocker.title)}",
        f"Found: {md.prose(blocker.reason)}",
        "\n".join(f"- {detail}" for detail in details),
        f"To do: {md.prose(blocker.remedy)}" if blocker.remedy else "",
        account_markdown(blocker.fault.results) if blocker.fault else "",
        md.command(blocker.fault.first.repeat) if blocker.fault else "",
    ]
    return "\n\n".join(filter(None, blocks))


def _grid(verdict: GateVerdict) -> Iterator[str]:
    grid = pivot(verdict.cells)
    if grid.fixed:
        yield f"All with {md.prose(', '.join(grid.fixed))}.\n"
    if grid.rows:
        columns = [f"{grid.across} {column}" for column in grid.columns] if grid.across else ["Verdict"]
        yield md.table_head([*map(md.prose, (*grid.down, *columns))])
    for key, cells in grid.rows:
        yield md.table_row([*map(md.prose, key), *(_mark(verdict, cell) if cell else "" for cell in cells)])


def _mark(verdict: GateVerdict, cell: CellVerdict) -> str:
    letter = verdict.sameness.letter(cell.spec.name, cell.profile)
    return " ".join(filter(None, [md.status_word(cell.status), ", ".join(map(str, cell.faults)), letter]))


def _waiver(use: WaiverUse) -> str:
    waiver = use.waiver
    why = f"{use.remark} Until {waiver.expires}: {waiver.reason}"
    return f"- **{use.state}**, {md.code(waiver.place)}: {md.prose(waiver.title)} {md.prose(why)}"
