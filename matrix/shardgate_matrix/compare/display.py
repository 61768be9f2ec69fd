"""The findings of upgrade and bisect as text, with the answer last."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import get_args

from more_itertools import map_reduce
from packaging.version import Version

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.wording import counted, listed
from shardgate_matrix.check.display import finding_blocks, fine_print, render
from shardgate_matrix.check.findings import accepted_groups, account, causes, place
from shardgate_matrix.check.identity import Change, clusters, same_cause
from shardgate_matrix.check.report import Report, worst
from shardgate_matrix.common.layout import section, stacked, table, wrapped
from shardgate_matrix.common.terminal import Line, Style
from shardgate_matrix.compare.base import Review
from shardgate_matrix.compare.drift import drift_sentences
from shardgate_matrix.compare.history import Bisection
from shardgate_matrix.compare.upgrade import Culprit, Upgrade

SAME = "Does it compute the same thing?"
SIDES: dict[str, tuple[str, Style]] = {
    "good": ("good", "pass"),
    "bad": ("BAD", "fault"),
    "unknown": ("stepped over", "unchecked"),
}


def render_upgrade(upgrade: Upgrade, width: int, *, verbose: bool = False) -> list[Line]:
    shown = [*upgrade.warnings, *upgrade.faults("new")]
    return stacked(
        [
            *fine_print(upgrade.candidate, width, verbose=verbose),
            section("Versions that change", [moves(upgrade.moved)], width),
            *(section(title, items, width) for title, items in upgrade_lists(upgrade).items()),
            *finding_blocks(upgrade.candidate, shown, width, verbose=verbose),
            section(SAME, drift_sentences(upgrade.candidate.results), width),
            [_verdict(upgrade)],
        ]
    )


def render_diff(report: Report, width: int, *, verbose: bool = False) -> list[Line]:
    is_same = all(result.status == "pass" and not result.impact for result in report.results)
    answer = section(SAME, drift_sentences(report.results) if is_same else [], width)
    return stacked([render(report, width, verbose=verbose), answer])


def render_causes(review: Review, width: int) -> list[Line]:
    """What the search adds to `render_review`, and the answer again."""
    sentences = [text for upgrade in review.upgrades for text in culprit_sentences(upgrade)]
    if not sentences:
        return []
    return [[], *stacked([section("Cause", sentences, width), [_verdict(review.upgrades[0])]])]


def _verdict(upgrade: Upgrade) -> Line:
    return [(upgrade.status.upper(), upgrade.status), (f": {upgrade_summary(upgrade)}", "")]


def render_review(review: Review, width: int, *, verbose: bool = False) -> list[Line]:
    """The worst comparison comes last."""
    verdict = [(review.status.upper(), review.status), (f": {review_summary(review)}", "")]
    return stacked(
        [
            *(section(title, items, width) for title, items in review_lists(review).items()),
            *(render_upgrade(upgrade, width, verbose=verbose) for upgrade in reversed(review.upgrades)),
            [] if review.is_settled else [verdict],
        ]
    )


def review_summary(review: Review) -> str:
    """Where no comparison gives the verdict."""
    ref = re.sub(r"^([0-9a-f]{12})[0-9a-f]{28,}$", r"\1", review.ref)
    where = f"since {ref} in {listed(review.files, 'or')}"
    if review.gaps:
        return f"Not all that changed {where} could be tried."
    if review.local:
        return f"A local package changed {where}. Compare the two with `shardgate upgrade` and --with."
    if review.for_gpus:
        return f"What moved {where} runs only on GPUs. Check it there, with --device cuda."
    return f"Nothing {'that the checks use ' * bool(review.unrelated)}moved {where}."


def review_lists(review: Review) -> dict[str, list[str]]:
    lists = {
        "Moved, and not used by the checks": [moves(review.unrelated)],
        "Moved, and not seen by a CPU": [moves(review.for_gpus)],
        "Changed, and not checked since they are local": list(review.local),
        "Not checked": list(review.gaps),
    }
    return {title: items for title, items in lists.items() if any(items)}


def culprit_sentences(upgrade: Upgrade) -> list[str]:
    checks = map_reduce(upgrade.culprits, culprit_sentence, lambda culprit: culprit.fault.check)
    return [f"{listed(names)}: {text}" if len(checks) > 1 else text for text, names in checks.items()]


def culprit_sentence(culprit: Culprit) -> str:
    name = culprit.package
    if not name and culprit.is_cut_short:
        return "The search reached its limit before it found the package that brought the fault."
    if not name:
        return "No package that was moved alone brought the fault in. It may take several together."
    text = f"{name} {culprit.before} to {culprit.after} brought the fault."
    if good := culprit.last_good:
        text += f" The last good release is {name} {good}, and the first bad one {culprit.first_bad}."
    if culprit.between:
        good, bad = culprit.between
        text += (
            f" The search for the release reached its limit. {good} is good and {bad} is bad, and"
            f" `shardgate bisect {name} --good {good} --bad {bad}` with your command or config goes on."
        )
    return text


def upgrade_summary(upgrade: Upgrade) -> str:
    new, fixed, same = (len(causes(upgrade.faults(change), "fault")) for change in get_args(Change))
    parts = [f"{counted(new, 'new fault')}, {fixed} fixed, {same} unchanged"]
    if accepted := accepted_groups(upgrade.candidate.results):
        parts.append(f"{len(accepted)} accepted")
    if gaps := {result.reason for result in upgrade.candidate.gaps}:
        parts.append(f"{counted(len(gaps), 'thing')} could not be checked")
    if not upgrade.has_baseline:
        parts.append("and today's versions could not be checked")
    return f"{', '.join(parts)}."


def upgrade_lists(upgrade: Upgrade) -> dict[str, list[str]]:
    """All but the new faults, by title."""
    before = list(upgrade.today.results)
    if upgrade.has_baseline:
        before = [fault.before for fault in upgrade.compared if fault.change == "new" and fault.before]
    unseen = [result for result in before if result.status == "unchecked"]
    return {
        "Fixed": summaries(upgrade.faults("fixed")),
        "Unchanged faults": summaries(upgrade.faults("unchanged")),
        "Faults of today that may still be there": summaries(upgrade.hidden),
        "Not checked today, so any fault there counts as new": summaries(unseen),
    }


def render_bisection(found: Bisection, width: int, *, verbose: bool = False) -> list[Line]:
    style = "heading" if found.first_bad and not found.is_scan else found.status
    return stacked(
        [
            _releases(found, width),
            section("Warnings on the config", found.report.request.config.warnings, width, "warning"),
            *(section(title, items, width) for title, items in bisection_lists(found).items()),
            *finding_blocks(found.report, found.culprits, width, verbose=verbose),
            wrapped(bisection_answer(found), width, style=style),
        ]
    )


def bisection_answer(found: Bisection) -> str:
    if found.obstacle:
        return f"UNCHECKED: {found.obstacle}"
    if not found.is_scan:
        if found.good < found.bad:
            return f"The first bad release of {found.package} is {found.first_bad}, after {found.last_good}."
        return f"The fault is gone in {found.package} {found.last_good}, after {found.first_bad}."
    places = [found.steps[boundary.after].release.version for boundary in found.boundaries]
    answer = f"{counted(len(places), 'change')}, in {listed(places)}" if places else "no change"
    unjudged = [step for step in found.steps if worst(found.results_of(step)) == "unchecked"]
    if skipped := [step.release.version for step in unjudged]:
        answer += f". No verdict on {listed(skipped)}"
    return f"{found.status.upper()}: {answer}."


def bisection_lists(found: Bisection) -> dict[str, list[str]]:
    """What else was seen, by title."""
    lists = {f"Other faults in {found.bad}, not followed": summaries(found.others)}
    for boundary in found.boundaries:
        before, after = (
            found.steps[position].release.version for position in (boundary.before, boundary.after)
        )
        ended = "No longer seen" if boundary.new else "Fixed"
        lists[f"From {before} to {after}"] = [
            *(f"New in {summary}" for summary in summaries(boundary.new)),
            *(f"{ended} in {summary}" for summary in summaries(boundary.ended)),
            *_caveats(found, before, after),
        ]
    if found.last_good and found.first_bad and not found.is_scan:
        lists["Bear in mind"] = _caveats(found, found.last_good, found.first_bad)
    return lists


def _releases(found: Bisection, width: int) -> list[Line]:
    rows = [(str(step.release.version), *verdict) for step in found.steps if (verdict := found.verdict(step))]
    if not rows:
        return []
    title = f"{found.package}, {counted(len(found.steps), 'release')}"
    if found.trail:
        title += f", following {place(found.trail.fault, variant=not found.is_scan)}"
    cells: list[Line] = [
        [(f"  {version}", ""), SIDES[side], (" ".join(why.split()), "")] for version, side, why in rows
    ]
    return [*wrapped(title, width, style="heading"), *table(cells, width)]


def _caveats(found: Bisection, one: Version, other: Version) -> list[str]:
    caveats = []
    if skipped := found.between(one, other):
        caveats.append(f"The change may have come in {listed(skipped, 'or')}, which gave no verdict.")
    if moved := found.moved(min(one, other), max(one, other)):
        caveats.append(f"These had to move too, and may be the cause: {moves(moved)}.")
    if any(result.intermittent for step in found.steps for result in found.results_of(step)):
        caveats.append("A fault was intermittent, so a release that passed may have it too.")
    return caveats


def moves(moved: dict[str, tuple[str, str]]) -> str:
    return ", ".join(f"{name} from {before} to {after}" for name, (before, after) in moved.items())


def summaries(results: Iterable[Result]) -> list[str]:
    """One item for each cause."""
    items = []
    for first, *rest in clusters(results, same_cause):
        also = account([first, *rest]).get("Also in")
        items.append(f"{place(first)}. {first.reason}" + (f" Also in {also}" if also else ""))
    return items
