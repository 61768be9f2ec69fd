"""Writes the tables of checks and faults into the docs, from the code: python docs/tables.py"""

import re
from pathlib import Path

from shardgate_compat.protocol.catalog import CHECKS, COMMAND_CHECKS, DRIFT, always, on_request
from shardgate_compat.watch.folder import CHECKS as WATCHED_CHECKS
from shardgate_matrix.check.known import KnownFault, known_faults


def checks() -> list[str]:
    rows = ["| Check | What must hold | Watch | Config |", "| --- | --- | --- | --- |"]
    for name, summary in COMMAND_CHECKS.items():
        watch = "yes" if name in WATCHED_CHECKS else ""
        rows.append(f"| `{name}` | {summary} | {watch} | {_for_a_config(name)} |")
    summary = "Two runs compute the same thing. Only [comparisons](drift.md) run it."
    return [*rows, f"| `{DRIFT}` | {summary} | | yes |"]


def config_checks() -> list[str]:
    rows = ["| Check | What must hold | Subjects |", "| --- | --- | --- |"]
    for name, entry in CHECKS.items():
        if name not in COMMAND_CHECKS:
            default = "" if entry.usual is on_request else f" Runs by default {entry.usual.__doc__}."
            rows.append(f"| `{name}` | {entry.summary}{default} | {', '.join(entry.subjects) or 'all'} |")
    return rows


def _for_a_config(name: str) -> str:
    if name not in CHECKS:
        return ""
    entry = CHECKS[name]
    when = {always: "yes", on_request: "on request"}.get(entry.usual) or entry.usual.__doc__
    return f"{when} ({', '.join(entry.subjects)})" if entry.subjects else f"{when}"


def open_faults() -> list[str]:
    rows = ["| Package | What is wrong | Check | Seen in | What to do |", "| --- | --- | --- | --- | --- |"]
    return rows + [_row(fault, fault.fix) for fault in _by_package() if not fault.fixed_in]


def fixed_faults() -> list[str]:
    rows = ["| Package | What was wrong | Check | Seen in | Fixed in |", "| --- | --- | --- | --- | --- |"]
    for fault in _by_package():
        if fault.fixed_in:
            rows.append(_row(fault, f"{fault.fixed_in}. {fault.fix}" if fault.fix else fault.fixed_in))
    return rows


def _by_package() -> list[KnownFault]:
    return sorted(known_faults(), key=lambda fault: fault.package)


def _row(fault: KnownFault, remedy: str) -> str:
    links = "".join(f" [Report]({link})." for link in fault.links)
    return f"| {fault.package} | {fault.what}{links} | `{fault.checks[0]}` | {fault.releases} | {remedy} |"


TABLES = {
    "reference/checks.md": (checks, config_checks),
    "faults.md": (open_faults, fixed_faults),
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
