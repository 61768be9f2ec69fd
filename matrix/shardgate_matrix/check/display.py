"""A report as text for a tired engineer: the table, the fine print, and last what needs attention."""

from __future__ import annotations

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.catalog import CHECKS
from shardgate_matrix.check.plan import CONFIG_CHECK
from shardgate_matrix.check.report import Report
from shardgate_matrix.check.request import repeat_command
from shardgate_matrix.check.table import results_table
from shardgate_matrix.common.terminal import Line, Style, safe
from shardgate_matrix.common.wording import counted, listed

__all__ = ["fault_blocks", "fine_print", "place", "render", "section", "stacked", "wrapped"]

_STACK_LINES = 24
_CPU_BLIND_SPOTS = "A CPU run cannot see CUDA kernels, stream races or NCCL. --device cuda runs on GPUs."


def render(report: Report, width: int) -> list[Line]:
    faults = fault_blocks(report, report.results, width)
    return stacked([*fine_print(report, width), *faults, [_verdict(report)]])


def stacked(blocks: Iterable[list[Line]]) -> list[Line]:
    """The blocks that are not empty, with a blank line between each two."""
    return [line for block in blocks if block for line in ([], *block)][1:]


def fine_print(report: Report, width: int) -> list[list[Line]]:
    """Everything before the faults."""
    ran = [result for result in report.results if result.check != CONFIG_CHECK]
    return [
        _header(report, width),
        results_table(ran, width),
        section("What ran", _engagement(report, ran), width),
        section("Left out", _left_out(report), width),
        section("Differences from the config", _differences(report), width),
        section("Notes", _notes(report, ran), width),
        section("Warnings", report.request.config.warnings, width, "unchecked"),
        section("Not checked", _unchecked(report, ran), width, "unchecked"),
    ]


def fault_blocks(report: Report, results: Sequence[Result], width: int) -> list[list[Line]]:
    """A paragraph for each cause of a fault among `results`, which are of `report`."""
    return [_fault(report, group, width) for group in _by_cause(results)]


def place(result: Result, *, variant: bool = True) -> str:
    return f"{_row(result)}: {_check(result) if variant else result.check}"


def wrapped(text: str, width: int, first: str = "", rest: str = "", style: Style = "") -> list[Line]:
    """Line breaks in `text` are kept, such as those of a resolver's explanation."""
    lines: list[Line] = []
    for paragraph in text.split("\n"):
        wrapper = textwrap.TextWrapper(
            width, rest if lines else first, rest, break_long_words=False, break_on_hyphens=False
        )
        lines += ([(line, style)] for line in wrapper.wrap(safe(paragraph)))
    return lines


def section(title: str, items: Iterable[str], width: int, style: Style = "heading") -> list[Line]:
    body = [line for item in items for line in wrapped(item, width, "  ", "    ")]
    return [[(title, style)], *body] if body else []


def _header(report: Report, width: int) -> list[Line]:
    lines: list[Line] = []
    if jobs := report.planned.plan.jobs:
        setup, config = jobs[0].setup, report.request.config
        stage = setup.deepspeed.get("zero_optimization", {}).get("stage", 0)
        backend = {"ddp": "data parallel", "fsdp": "FSDP", "deepspeed": f"ZeRO stage {stage}"}[setup.backend]
        facts = [
            *([backend] if config.names_backend else []),
            setup.precision,
            f"accumulation {listed((job.setup.accumulate for job in jobs), 'or')}",
            f"micro-batch {listed((job.setup.micro_batch for job in jobs), 'or')}",
            f"on {report.request.device}",
        ]
        title = report.request.options.config or "No config file"
        lines += wrapped(f"{title}: {', '.join(facts)}", width, style="heading")
    versions = {**report.versions, "Python": report.python} if report.python else report.versions
    return lines + wrapped(", ".join(f"{name} {version}" for name, version in versions.items()), width)


def _grouped(results: Iterable[Result], texts: Callable[[Result], Iterable[str]]) -> dict[str, list[Result]]:
    """Each text once, with the results that it is true of."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        for text in filter(None, texts(result)):
            groups.setdefault(text, []).append(result)
    return groups


def _rows(some: Sequence[Result], ran: Sequence[Result]) -> str:
    """Names the table's rows that `some` are in: by subject alone, where that is the whole truth."""
    names = []
    for subject, own in _grouped(some, lambda result: [result.subject]).items():
        if set(map(_row, own)) == {_row(result) for result in ran if result.subject == subject}:
            names.append(subject)
        else:
            names += (f"{subject} ({result.model}, {counted(result.world, 'rank')})" for result in own)
    return listed(names)


def _row(result: Result) -> str:
    return f"{result.subject}, {result.model}, {counted(result.world, 'rank')}"


def _check(result: Result) -> str:
    return f"{result.check} ({result.variant})" if result.variant else result.check


def _engagement(report: Report, ran: Sequence[Result]) -> list[str]:
    # Each variant has a proof of its own. The first is that of the config as written.
    firsts = [own[0] for own in _grouped((r for r in ran if r.engagement), lambda r: [_row(r)]).values()]
    items = [f"{_rows(own, ran)}: {text}" for text, own in _grouped(firsts, lambda r: [r.engagement]).items()]
    if shims := [shim for result in ran for shim in result.shims]:
        items.append(f"Shims: {'; '.join(dict.fromkeys(shims))}")
    if items and report.request.device == "cpu":
        items.append(_CPU_BLIND_SPOTS)
    return items


def _left_out(report: Report) -> list[str]:
    subjects: dict[str, list[str]] = {}
    for each in report.planned.left_out:
        subjects.setdefault(each.reason, []).append(each.subject)
    items = [f"{listed(names)}: {reason}" for reason, names in subjects.items()]
    jobs = report.planned.plan.jobs
    rest = [
        n for n, entry in CHECKS.items() if any(entry.covers(j.subject) and n not in j.checks for j in jobs)
    ]
    if rest and not report.request.checks:
        items.append(f"{counted(len(rest), 'more check')}: --only all runs them too.")
    return items


def _differences(report: Report) -> list[str]:
    # What keeps the run from passing stands under "Not checked".
    gaps = {result.reason for result in report.results if result.check == CONFIG_CHECK}
    keys: dict[tuple[str, str], list[str]] = {}
    for change in report.adjustments:
        if f"{change.key}: {change.detail}" not in gaps:
            keys.setdefault((change.kind, change.detail), []).append(change.key)
    return [f"{listed(names)} ({kind}): {detail}" for (kind, detail), names in keys.items()]


def _notes(report: Report, ran: Sequence[Result]) -> list[str]:
    notes = _grouped((result for result in ran if result.status != "fault"), lambda result: result.notes)
    return [*report.notes, *(f"{_rows(own, ran)}: {note}" for note, own in notes.items())]


def _unchecked(report: Report, ran: Sequence[Result]) -> list[str]:
    items = [result.reason for result in report.results if result.check == CONFIG_CHECK]
    missed = (result for result in ran if result.status == "unchecked")
    for reason, own in _grouped(missed, lambda result: [result.reason or "No reason was given."]).items():
        rows = set(map(_row, own))
        is_whole = len(own) == sum(_row(result) in rows for result in ran)
        tail = " (--json has the stacks.)" if any(result.stacks for result in own) else ""
        items.append(
            f"{_rows(own, ran)}, {'every check' if is_whole else listed(map(_check, own))}: {reason}{tail}"
        )
    return items


def _by_cause(ran: Sequence[Result]) -> list[list[Result]]:
    groups: list[list[Result]] = []
    for result in ran:
        if result.status == "fault":
            group = next((group for group in groups if _share_cause(group[0], result)), None)
            if group is None:
                groups.append([result])
            else:
                group.append(result)
    return groups


def _share_cause(one: Result, other: Result) -> bool:
    if one.reason == other.reason:
        return True
    # Two crashes have the same kind of cause, and may have nothing else in common.
    if not one.cause or one.stacks or other.stacks:
        return False
    return (one.subject, one.model, one.cause) == (other.subject, other.model, other.cause)


def _figures(result: Result) -> str:
    figures = {"error": result.error, "tolerance": result.tolerance}
    parts = [f"{name} {value:.3g}" for name, value in figures.items() if value is not None]
    return ", ".join(parts if result.scale is None else [*parts, f"scale {result.scale:#.4g}"])


def _fault(report: Report, group: Sequence[Result], width: int) -> list[Line]:
    first, *others = group
    body = [first.reason]
    if figures := _figures(first):
        body.append(f"Size: {figures}")
    if tensors := first.tensors[:3]:
        body.append("Worst tensors: " + ", ".join(f"{each.name} ({each.error or 0:.3g})" for each in tensors))
    body.append(next((result.effect for result in group if result.effect), ""))
    body += dict.fromkeys(note for result in group for note in result.notes)
    for row, own in _grouped(others, lambda result: [_row(result)]).items():
        checks = [
            f"{check} ({counted(len(runs), 'run')})" if len(runs) > 1 else _check(runs[0])
            for check, runs in _grouped(own, lambda result: [result.check]).items()
        ]
        body.append(f"The same fault in {'' if row == _row(first) else row + ': '}{listed(checks)}")
    lines = wrapped(f"FAULT in {place(first)}", width, rest="  ", style="fault")
    lines += (line for text in body for line in wrapped(text, width, "  ", "  "))
    lines += _stack(first.stacks)
    # Never wrapped, so that it can be pasted.
    return [*lines, [("  Repeat: ", ""), (repeat_command(report.request.options, group), "heading")]]


def _stack(stacks: str) -> list[Line]:
    lines = stacks.strip("\n").expandtabs(4).splitlines()
    if len(lines) > _STACK_LINES:
        # The rank that failed comes first. The others mostly lost their connection to it.
        ends = (n for n, line in enumerate(lines) if n and re.match(r"(Last output of )?rank \d", line))
        shown = lines[: next(ends, None)][-_STACK_LINES:]
        lines = [f"... --json has {len(lines) - len(shown)} more lines, from every rank", *shown]
    return [[(f"    {line}", "quiet")] for line in lines]


def _verdict(report: Report) -> Line:
    counts = Counter(result.status for result in report.results)
    parts = [
        *([f"{counts['fault']} failed"] if counts["fault"] else []),
        *([f"{counts['unchecked']} could not be checked"] if counts["unchecked"] else []),
        f"{counts['pass']} passed",
    ]
    if warnings := report.request.config.warnings:
        parts.append(f"with {counted(len(warnings), 'warning')}")
    return [(report.status.upper(), report.status), (f": {', '.join(parts)}.", "")]
