"""Writes the tables of checks, faults and shims into the docs, from the code: python docs/tables.py"""

import re
from pathlib import Path

from shardgate_compat.protocol.catalog import CHECKS, always, on_request
from shardgate_compat.shims import SHIMS
from shardgate_matrix.check.known import known_faults


def checks() -> list[str]:
    rows = ["| Check | What must hold | Subjects | Runs by default |", "| --- | --- | --- | --- |"]
    for name, entry in CHECKS.items():
        usual = {always: "yes", on_request: "no"}.get(entry.usual) or entry.usual.__doc__
        rows.append(f"| `{name}` | {entry.summary} | {', '.join(entry.subjects) or 'all'} | {usual} |")
    return rows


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


def pages() -> dict[Path, str]:
    """Each page as it should read."""
    texts = {}
    for name, table in (("checks.md", checks), ("faults.md", faults), ("oracle.md", shims)):
        path = Path(__file__).with_name(name)
        start = f"<!-- {table.__name__} -->"
        before, _, after = re.split(
            f"({start}.*?<!-- end -->)", path.read_text(encoding="utf-8"), flags=re.DOTALL
        )
        texts[path] = "\n".join([before + start, *table(), "<!-- end -->" + after])
    return texts


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
