"""Writes the tables of checks, faults and shims into the docs, from the code: python docs/tables.py"""

import re
from pathlib import Path

from shardgate_compat.libraries import SHIMS
from shardgate_compat.protocol.catalog import CHECKS, COMMAND_CHECKS, always, on_request
from shardgate_matrix.check.known import known_faults


def checks() -> list[str]:
    rows = ["| Check | What must hold | Subjects | Runs by default |", "| --- | --- | --- | --- |"]
    for name, entry in CHECKS.items():
        usual = {always: "yes", on_request: "no"}.get(entry.usual) or entry.usual.__doc__
        rows.append(f"| `{name}` | {entry.summary} | {', '.join(entry.subjects) or 'all'} | {usual} |")
    return rows


def command_checks() -> list[str]:
    rows = (f"| `{name}` | {summary} |" for name, summary in COMMAND_CHECKS.items())
    return ["| Check | What must hold |", "| --- | --- |", *rows]


def shims() -> list[str]:
    return [
        "| Shim | What it does |",
        "| --- | --- |",
        *(f"| `{n}` | {s.summary} |" for n, s in SHIMS.items()),
    ]


def faults() -> list[str]:
    rows = ["| Package | What is wrong | Check | Seen in | What to do |", "| --- | --- | --- | --- | --- |"]
    for each in sorted(known_faults(), key=lambda each: (bool(each.fixed_in), each.package)):
        links = "".join(f" [#{link.rpartition('/')[2]}]({link})" for link in each.links)
        rows.append(
            f"| {each.package} | {each.what}{links} | `{each.checks[0]}` | {each.releases} | {each.advice} |"
        )
    return rows


TABLES = {
    "reference/checks.md": (command_checks, checks),
    "faults.md": (faults,),
    "internals/judging-configs.md": (shims,),
}


def pages() -> dict[Path, str]:
    """Each page as it should read."""
    texts = {}
    for name, tables in TABLES.items():
        path = Path(__file__).parent / name
        texts[path] = path.read_text(encoding="utf-8")
        for table in tables:
            start = f"<!-- {table.__name__} -->"
            before, _, after = re.split(f"({start}.*?<!-- end -->)", texts[path], flags=re.DOTALL)
            texts[path] = "\n".join([before + start, *table(), "<!-- end -->" + after])
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
