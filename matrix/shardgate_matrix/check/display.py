"""A report as text: the verdict, the checks, the fine print, and last what needs attention."""

from __future__ import annotations

import re
from collections.abc import Sequence

from more_itertools import map_reduce

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.catalog import CHECKS, COMMAND
from shardgate_compat.protocol.verdict import percent
from shardgate_compat.protocol.wording import counted, listed, some
from shardgate_matrix.check.findings import (
    accept_option,
    accepted_groups,
    account,
    causes,
    links_of,
    place,
    row,
    tally,
)
from shardgate_matrix.check.identity import cause_of
from shardgate_matrix.check.overview import changes_in_words, check_lines
from shardgate_matrix.check.report import Report
from shardgate_matrix.check.request import CONFIG_CHECK, repeat_command
from shardgate_matrix.check.table import results_table
from shardgate_matrix.check.waivers import has_looked
from shardgate_matrix.common.layout import section, stacked, wrapped
from shardgate_matrix.common.terminal import Line

_STACK_LINES = 10
#: A frame in an installed package, if another frame follows it.
_LIBRARY_FRAME = re.compile(r'^  File ".*-packages/.*\n(?:    .*\n)*(?=  File )', re.MULTILINE)
_CPU_BLIND_SPOTS = "A CPU run cannot see CUDA kernels, stream races or NCCL. --device cuda runs on GPUs."


def render(report: Report, width: int, *, verbose: bool = False) -> list[Line]:
    verdict = [(report.status.upper(), report.status), (f": {summary(report)}", "")]
    findings = finding_blocks(report, report.results, width, verbose=verbose)
    # It is repeated at the end, which is all that a terminal or a CI log may still show.
    return stacked([[verdict], *fine_print(report, width, verbose=verbose), *findings, [verdict]])


def summary(report: Report) -> str:
    remarks = report.request.config.warnings
    return tally(report.results) + (
        f", with {counted(len(remarks), 'warning')} on the config." if remarks else "."
    )


def heading(report: Report) -> list[str]:
    """What was checked, and with which versions."""
    lines = []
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
        lines.append(f"{report.request.options.config or 'No config file'}: {', '.join(facts)}")
        if jobs[0].subject == COMMAND:
            lines = [f"{jobs[0].model}, on {report.request.device}"]
    versions = {**report.versions, "Python": report.python} if report.python else report.versions
    return [*lines, ", ".join(f"{name} {version}" for name, version in versions.items())]


def details(report: Report) -> dict[str, list[str]]:
    """All that needs no attention, by title."""
    ran = _ran(report)
    shims = list(dict.fromkeys(shim for result in ran for shim in result.shims))
    parts = {
        "What ran": _engagement(report, ran),
        "Shims": shims,
        "Left out": _left_out(report),
        "Does not apply": list(
            dict.fromkeys(f"{check.check}: {check.reason}" for check in report.not_applicable)
        ),
        f"Differences from the {COMMAND if report.request.options.command else 'config'}": _differences(
            report
        ),
        "Notes": _notes(report, ran),
    }
    return {title: items for title, items in parts.items() if items}


def fine_print(report: Report, width: int, *, verbose: bool = False) -> list[list[Line]]:
    """Everything before the findings."""
    first, *rest = heading(report)
    # If nothing ran, the details say why.
    verbose = verbose or not report.planned.plan.jobs
    shown = details(report) if verbose else {"Notes": _notes(report, _ran(report))}
    missed = (result for result in report.gaps if result.stacks)
    # A script's own output is often all that says why it stopped.
    output = next((result.stacks for result in missed if verbose or result.subject == COMMAND), "")
    if report.request.options.command:
        checks = check_lines(report, width, verbose=verbose)
    else:
        checks = [results_table(_ran(report), width)]
    folded = [] if verbose else _folded(report)
    if not verbose:
        output = _LIBRARY_FRAME.sub("", output)
    return [
        [*wrapped(first, width, style="heading"), *wrapped("\n".join(rest), width)],
        *checks,
        [line for text in folded for line in wrapped(text, width, rest="  ", style="quiet")],
        *(section(title, items, width) for title, items in shown.items()),
        section("Warnings on the config", report.request.config.warnings, width, "warning"),
        section("Accepted", accepted_items(report), width, "accepted"),
        section("Not checked", unchecked_items(report), width, "unchecked") + _stack(output, verbose),
    ]


def finding_blocks(
    report: Report, results: Sequence[Result], width: int, *, verbose: bool = False
) -> list[list[Line]]:
    """A paragraph for each cause among `results`, which are of `report`. The faults come last."""
    blocks = []
    for status, word in (("pass", "warning"), ("fault", "fault")):
        for group in causes(results, status):
            repeat = repeat_command(report.request.options, group) if status == "fault" else ""
            title = wrapped(f"{word.upper()} in {place(group[0])}", width, rest="  ", style=word)
            blocks.append(title + finding_body(group, repeat, width, verbose=verbose, offer=True))
    return blocks


def finding_body(
    group: Sequence[Result], repeat: str, width: int, *, verbose: bool = False, offer: bool = False
) -> list[Line]:
    first, parts = group[0], account(group, offer=offer)
    texts = [first.reason, *(f"{label}: {text}" for label, text in parts.items())]
    texts += dict.fromkeys(note for result in group if result.status == "fault" for note in result.notes)
    if verbose:
        texts += (f"{tensor.name}: {percent(tensor.error or 0)} off" for tensor in first.tensors[:3])
        texts += (f"Seen in {place(result)}" for result in group[1:])
    lines = [line for text in texts for line in wrapped(text, width, "  ", "    ")]
    # Never wrapped, so that they can be pasted.
    lines += ([(f"  Reported: {link}", "")] for link in links_of(group))
    lines += _stack(first.stacks, verbose)
    if repeat:
        lines.append([("  Repeat: ", ""), (repeat, "heading")])
    return lines


def _ran(report: Report) -> list[Result]:
    return [result for result in report.results if result.check != CONFIG_CHECK]


def _folded(report: Report) -> list[str]:
    """A line for each part of the details."""
    ran, changes = _ran(report), report.adjustments
    proofs = {result.subject: result.engagement for result in reversed(ran) if result.engagement}
    lines = []
    if report.request.options.command:
        lines += changes_in_words(changes)
    else:
        lines += (f"Ran {subject} with {proofs[subject]}." for subject in reversed(proofs))
        if changes:
            lines.append(f"Scaled down or changed: {some(change.key for change in changes)}.")
    if left_out := _more_checks(report) + [omitted.subject for omitted in report.planned.left_out]:
        lines.append(f"Left out: {listed(left_out)}.")
    if report.not_applicable:
        lines.append(f"Does not apply: {listed(skipped.check for skipped in report.not_applicable)}.")
    if proofs and report.request.device == "cpu" and not report.request.options.is_watched:
        lines.append(_CPU_BLIND_SPOTS)
    return [*lines, "--verbose shows more."] if lines else []


def _more_checks(report: Report) -> list[str]:
    jobs = [job for job in report.planned.plan.jobs if not job.command]
    rest: set[str] = set()
    for job in jobs:
        rest.update(
            name for name, entry in CHECKS.items() if entry.covers(job.subject) and name not in job.checks
        )
    return [f"{counted(len(rest), 'more check')} (--only all)"] if rest and not report.request.checks else []


def _rows(some: Sequence[Result], ran: Sequence[Result]) -> str:
    """Names the table's rows that `some` are in: by subject alone, where that is the whole truth."""
    names = []
    for subject, own in map_reduce(some, lambda result: result.subject).items():
        if set(map(row, own)) == {row(result) for result in ran if result.subject == subject}:
            names.append(subject)
        else:
            names += (f"{subject} ({result.model}, {counted(result.world, 'rank')})" for result in own)
    return listed(names)


def _check(result: Result) -> str:
    return f"{result.check} ({result.variant})" if result.variant else result.check


def _engagement(report: Report, ran: Sequence[Result]) -> list[str]:
    # Each variant has a proof of its own. The first is that of the config as written.
    firsts = [own[0] for own in map_reduce((result for result in ran if result.engagement), row).values()]
    proofs = map_reduce(firsts, lambda result: result.engagement)
    items = [f"{_rows(own, ran)}: {text}" for text, own in proofs.items()]
    if items and report.request.device == "cpu" and not report.request.options.is_watched:
        items.append(_CPU_BLIND_SPOTS)
    return items


def _left_out(report: Report) -> list[str]:
    subjects: dict[str, list[str]] = {}
    for omitted in report.planned.left_out:
        subjects.setdefault(omitted.reason, []).append(omitted.subject)
    return [*(f"{listed(names)}: {reason}" for reason, names in subjects.items()), *_more_checks(report)]


def _differences(report: Report) -> list[str]:
    # What keeps the run from passing stands under "Not checked".
    gaps = {result.reason for result in report.results if result.check == CONFIG_CHECK}
    changes = (change for change in report.adjustments if f"{change.key}: {change.detail}" not in gaps)
    keys = map_reduce(changes, lambda change: (change.kind, change.detail), lambda change: change.key)
    return [f"{listed(names)} ({kind}): {detail}" for (kind, detail), names in keys.items()]


def _notes(report: Report, ran: Sequence[Result]) -> list[str]:
    notes: dict[str, list[Result]] = {}
    for result in ran:
        if result.status != "fault":
            for note in filter(None, result.notes):
                notes.setdefault(note, []).append(result)
    # A second sentence says how the check could be made to apply.
    hints = dict.fromkeys(
        f"{check.check}: {check.reason}" for check in report.not_applicable if ". " in check.reason
    )
    items = list(report.notes)
    for note, own in notes.items():
        where = _rows(own, ran)
        if where == COMMAND:  # The heading has named it already.
            where = some(map(_check, own))
        items.append(f"{where}: {note}")
    return [*items, *hints]


def unchecked_items(report: Report) -> list[str]:
    ran = _ran(report)
    gaps = report.gaps
    items = [result.reason for result in gaps if result.check == CONFIG_CHECK]
    missed = (result for result in gaps if result.check != CONFIG_CHECK)
    for reason, own in map_reduce(missed, lambda result: result.reason or "No reason was given.").items():
        rows = set(map(row, own))
        is_whole = len(own) == sum(row(result) in rows for result in ran)
        # The heading has named the command already.
        where = [rows_named] if (rows_named := _rows(own, ran)) != COMMAND else []
        where.append("every check" if is_whole else some(map(_check, own), 6))
        if own[0].place:
            where.append(f"at {own[0].place}")
        items.append(f"{', '.join(where)}: {reason}")
    # Beside a fault, what is unchecked mostly follows from that fault.
    if report.status == "unchecked" and has_looked(report.results):
        items.append(f"If you can do without: {accept_option(gaps)}")
    return items


def accepted_items(report: Report) -> list[str]:
    items = []
    for group in accepted_groups(report.results):
        first = group[0]
        where = place(first) if first.subject else first.check
        also = [result.check for result in group if result.check != first.check]
        rest = f" Also in {some(also, 8)}." if also else ""
        items.append(f"{where} ({cause_of(first)}). {first.reason}{rest} Accepted by {first.accepted}")
    return items


def _stack(stacks: str, verbose: bool) -> list[Line]:
    lines = stacks.strip("\n").expandtabs(4).splitlines()
    if len(lines) > _STACK_LINES and not verbose:
        # The rank that failed comes first. The others mostly lost their connection to it.
        ends = (n for n, line in enumerate(lines) if n and re.match(r"(Last output of )?rank \d", line))
        shown = lines[: next(ends, None)][-_STACK_LINES:]
        lines = [f"... --verbose shows {len(lines) - len(shown)} more lines", *shown]
    return [[(f"    {line}", "quiet")] for line in lines]
