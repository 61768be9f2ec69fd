"""The answers of upgrade and bisect as Markdown for a pull request."""

from __future__ import annotations

from collections.abc import Iterator

from shardgate_matrix.check.exports import findings_markdown, fine_print_markdown, mark_markdown
from shardgate_matrix.check.findings import row
from shardgate_matrix.check.table import mark, rows_of
from shardgate_matrix.compare.base import Review
from shardgate_matrix.compare.display import (
    SAME,
    SIDES,
    bisection_answer,
    bisection_lists,
    culprit_sentences,
    review_lists,
    review_summary,
    upgrade_lists,
    upgrade_summary,
)
from shardgate_matrix.compare.drift import drift_sentences
from shardgate_matrix.compare.history import Bisection
from shardgate_matrix.compare.upgrade import Upgrade
from shardgate_matrix.formats import markdown as md


def upgrade_markdown(upgrade: Upgrade) -> str:
    return md.document(
        [
            f"## shardgate: {upgrade.status.upper()}",
            md.bullets(SAME, drift_sentences(upgrade.candidate.results)),
            f"Found: {upgrade_summary(upgrade)}",
            *map(md.prose, culprit_sentences(upgrade)),
            md.section("Before and after", _side_by_side(upgrade)),
            findings_markdown(upgrade.candidate, upgrade.faults("new"), "New faults"),
            findings_markdown(upgrade.candidate, upgrade.warnings, "Warnings"),
            *(md.bullets(title, items) for title, items in upgrade_lists(upgrade).items()),
            *fine_print_markdown(upgrade.candidate),
        ]
    )


def review_markdown(review: Review) -> str:
    idle = [f"## shardgate: {review.status.upper()}", md.prose(review_summary(review))]
    return md.document(
        [
            *([] if review.is_settled else idle),
            *(upgrade_markdown(upgrade).rstrip() for upgrade in review.upgrades),
            *(md.bullets(title, items) for title, items in review_lists(review).items()),
        ]
    )


def _side_by_side(upgrade: Upgrade) -> Iterator[str]:
    """The versions that move, and then the checks. Those that came out alike share a row."""
    yield md.table_head(["", "Before", "After"])
    for name, versions in upgrade.moved.items():
        yield md.table_row([*map(md.prose, (name, *versions))])
    today = rows_of(upgrade.today.results)
    for labels, own in rows_of(upgrade.candidate.results).items():
        new = {r.check for r in upgrade.faults("new") if r in own}
        alike: dict[tuple[str, str], list[str]] = {}
        for check in dict.fromkeys(result.check for result in own):
            before, after = (mark_markdown(mark(side, check)) for side in (today.get(labels, []), own))
            if check in new and before == after:
                after += " (new)"
            alike.setdefault((before, after), []).append(check)
        for marks, checks in alike.items():
            yield md.table_row([md.prose(f"{row(own[0])}: {', '.join(checks)}"), *marks])


def bisection_markdown(found: Bisection) -> str:
    rows = [
        md.table_row([md.prose(str(step.release.version)), SIDES[verdict[0]][0], md.prose(verdict[1])])
        for step in found.steps
        if (verdict := found.verdict(step))
    ]
    head = md.table_head([md.prose(found.package), "Verdict", "Why"])
    return md.document(
        [
            f"## shardgate: {found.status.upper()}",
            md.prose(bisection_answer(found)),
            md.section("Releases", [head, *rows] if rows else []),
            findings_markdown(found.report, found.culprits, "The fault"),
            *(md.bullets(title, items) for title, items in bisection_lists(found).items()),
            *fine_print_markdown(found.report),
        ]
    )
