"""A report as Markdown for a pull request, as a page, and as JUnit XML."""

from __future__ import annotations

from collections.abc import Sequence

from more_itertools import map_reduce

from shardgate_compat.protocol import Result
from shardgate_matrix.check.display import accepted_items, details, heading, summary, unchecked_items
from shardgate_matrix.check.findings import accept_option, account, causes, links_of, place, row
from shardgate_matrix.check.identity import cause_of
from shardgate_matrix.check.report import Report
from shardgate_matrix.check.request import repeat_command
from shardgate_matrix.check.table import LABELS, mark, rows_of
from shardgate_matrix.formats import markdown as md
from shardgate_matrix.formats.junit import JunitCase, junit_xml
from shardgate_matrix.formats.page import render_page


def report_markdown(report: Report) -> str:
    titles, rows = _table(report)
    cells = (md.table_row([*map(md.prose, labels), *map(mark_markdown, marks)]) for labels, marks in rows)
    return md.document(
        [
            f"## shardgate: {report.status.upper()}",
            f"Found: {summary(report)}",
            md.section("Checks", [md.table_head([*map(md.prose, titles)]), *cells] if rows else []),
            findings_markdown(report, report.results),
            *fine_print_markdown(report),
        ]
    )


def mark_markdown(found: str) -> str:
    return "" if found == "quiet" else md.status_word(found)


def findings_markdown(report: Report, results: Sequence[Result], title: str = "Findings") -> str:
    blocks = (
        md.document(
            [
                f"#### {'Fault' if repeat else 'Warning'} in {md.prose(place(group[0]))}",
                f"Found: {md.prose(group[0].reason)}",
                account_markdown(group),
                f"If intended: {md.code(accept_option(group))}",
                md.command(repeat),
            ]
        )
        for group, repeat in _findings(report, results)
    )
    return md.section(title, blocks).rstrip()


def account_markdown(group: Sequence[Result]) -> str:
    parts = [f"- **{label}:** {md.prose(text)}" for label, text in account(group).items()]
    return "\n".join([*parts, *(f"- **Reported:** {md.link(link)}" for link in links_of(group))])


def fine_print_markdown(report: Report) -> list[str]:
    """What needs attention stands open, and the rest is folded."""
    rest = {"Set-up": list(filter(None, heading(report))), **details(report)}
    return [
        *(md.bullets(title, items) for title, items in _attention(report).items()),
        md.folded("Details", (md.bullets(title, items) for title, items in rest.items())),
    ]


def report_html(report: Report) -> str:
    titles, rows = _table(report)
    return render_page(
        __package__,
        status=report.status,
        summary=summary(report),
        heading=heading(report),
        findings=_findings(report, report.results),
        scheduled=list({result.schedule: result for result in report.results if result.schedule}.values()),
        titles=titles,
        rows=rows,
        lists=_attention(report) | details(report),
        place=place,
        account=account,
        links_of=links_of,
    )


def report_junit(report: Report) -> str:
    """The verdict, whose name never changes, and then each check of each subject, model and world size.

    A check with several causes has a case for each.
    """
    cases = [JunitCase("verdict", report.status, (summary(report),))]
    for name, results in map_reduce(report.results, _name).items():
        failed = (result for result in results if result.status != "pass" or result.accepted)
        by_cause = map_reduce(failed, cause_of)
        if not by_cause:
            cases.append(JunitCase(name, "pass", ()))
        for cause, own in by_cause.items():
            cases.append(_case(report, f"{name}:{cause}" if len(by_cause) > 1 else name, own))
    return junit_xml({"check": cases})


def _case(report: Report, name: str, results: Sequence[Result]) -> JunitCase:
    first = next((result for result in results if result.is_blocking), results[0])
    if first.accepted:
        return JunitCase(name, "accepted", (f"Accepted by {first.accepted}", first.reason, first.stacks))
    lines = list(dict.fromkeys(result.reason for result in results if result.is_blocking))
    if first.status == "fault":
        lines += (f"{label}: {text}" for label, text in account([first], offer=True).items())
        lines += [*first.links, f"Repeat: {repeat_command(report.request.options, [first])}"]
    return JunitCase(name, first.status, (*lines, first.stacks))


def _name(result: Result) -> str:
    return f"{row(result)}: {result.check}" if result.subject else f"{result.check}: {result.variant}"


def _findings(report: Report, results: Sequence[Result]) -> list[tuple[list[Result], str]]:
    """The faults, each with the command that repeats it, and then the warnings."""
    faults = [(group, repeat_command(report.request.options, group)) for group in causes(results, "fault")]
    return faults + [(group, "") for group in causes(results, "pass")]


def _attention(report: Report) -> dict[str, list[str]]:
    return {
        "Not checked": unchecked_items(report),
        "Accepted": accepted_items(report),
        "Warnings on the config": [*report.request.config.warnings],
    }


def _table(report: Report) -> tuple[list[str], list[tuple[Sequence[str], list[str]]]]:
    checks = list(dict.fromkeys(result.check for result in report.results if result.subject))
    rows = rows_of(report.results).items()
    return [*LABELS, *checks], [(labels, [mark(own, check) for check in checks]) for labels, own in rows]
