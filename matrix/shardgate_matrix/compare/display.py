"""The findings of upgrade and bisect as text, with the answer last."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from packaging.version import Version

from shardgate_compat.protocol import Result
from shardgate_matrix.check.display import fault_blocks, fine_print, place, section, stacked, wrapped
from shardgate_matrix.check.report import worst
from shardgate_matrix.common.terminal import Line, Style
from shardgate_matrix.common.wording import counted, listed
from shardgate_matrix.compare.history import Bisection
from shardgate_matrix.compare.upgrade import Upgrade

__all__ = ["render_bisection", "render_upgrade"]

_SIDES: dict[str, tuple[str, Style]] = {
    "good": ("good", "pass"),
    "bad": ("BAD", "fault"),
    "unknown": ("stepped over", "unchecked"),
}


def render_upgrade(upgrade: Upgrade, width: int) -> list[Line]:
    compared = upgrade.compared
    new = [each for each in compared if each.change == "new"]
    fixed = [each.before for each in compared if each.change == "fixed" and each.before]
    same = [each.result for each in compared if each.change == "unchanged" and each.result.status == "fault"]
    unseen = [result for result in upgrade.today.results if result.status == "unchecked"]
    doubtful = [each.before for each in new if each.before and each.before.status == "unchecked"]
    counts = Counter(each.result.status for each in compared)
    tally = f"{len(new)} new, {len(fixed)} fixed, {len(same)} unchanged"
    if counts["unchecked"]:
        tally += f", {counts['unchecked']} could not be checked"
    if not upgrade.has_baseline:
        tally += ", and today's versions could not be checked"
    blocks: list[list[Line]] = [
        *fine_print(upgrade.candidate, width),
        section("Versions that change", [_moves(upgrade.moved)], width),
        section("Fixed", _summaries(fixed), width, "pass"),
        section("Unchanged faults", _summaries(same), width),
        section("Faults of today that may still be there", _summaries(upgrade.hidden), width, "unchecked"),
        section(
            "Not checked today, so any fault there counts as new",
            _summaries(doubtful if upgrade.has_baseline else unseen),
            width,
            "unchecked",
        ),
        [[("New", "fault")]] if new else [],
        *fault_blocks(upgrade.candidate, [each.result for each in new], width),
        [[(upgrade.status.upper(), upgrade.status), (f": {tally}.", "")]],
    ]
    return stacked(blocks)


def render_bisection(found: Bisection, width: int) -> list[Line]:
    blocks = [_releases(found, width)]
    blocks.append(section("Warnings", found.report.request.config.warnings, width, "unchecked"))
    blocks.append(section(f"Other faults in {found.bad}, not followed", _summaries(found.others), width))
    if found.obstacle:
        return stacked([*blocks, wrapped(f"UNCHECKED: {found.obstacle}", width, style="unchecked")])
    if found.is_scan:
        return stacked([*blocks, *_scan(found, width)])
    assert found.trail and found.last_good and found.first_bad
    fault = found.trail.result_in(found.report.results)
    blocks += fault_blocks(found.report, [fault or found.trail.fault], width)
    caveats = _caveats(found, found.last_good, found.first_bad)
    if found.good < found.bad:
        answer = f"The first bad release of {found.package} is {found.first_bad}, after {found.last_good}."
    else:
        answer = f"The fault is gone in {found.package} {found.last_good}, after {found.first_bad}."
    lines = [line for caveat in caveats for line in wrapped(caveat, width)]
    return stacked([*blocks, [*lines, *wrapped(answer, width, style="heading")]])


def _releases(found: Bisection, width: int) -> list[Line]:
    rows = [(str(step.release.version), *verdict) for step in found.steps if (verdict := found.verdict(step))]
    if not rows:
        return []
    title = f"{found.package}, {counted(len(found.steps), 'release')}"
    if found.trail:
        title += f", following {place(found.trail.fault, variant=not found.is_scan)}"
    lines = wrapped(title, width, style="heading")
    left = max(len(version) for version, _, _ in rows) + 4
    middle = max(len(_SIDES[side][0]) for _, side, _ in rows) + 2
    for version, side, reason in rows:
        word, style = _SIDES[side]
        first, *rest = wrapped(reason, max(20, width - left - middle)) or [[]]
        lines.append(
            [(f"  {version}".ljust(left), ""), (word, style), (" " * (middle - len(word)), ""), *first]
        )
        lines += ([(" " * (left + middle), ""), *line] for line in rest)
    return lines


def _scan(found: Bisection, width: int) -> list[list[Line]]:
    blocks = []
    for each in found.boundaries:
        before, after = (found.steps[position].release.version for position in (each.before, each.after))
        ended = "No longer seen" if each.new else "Fixed"
        items = [
            *(f"New in {summary}" for summary in _summaries(each.new)),
            *(f"{ended} in {summary}" for summary in _summaries(each.ended)),
            *_caveats(found, before, after),
        ]
        blocks.append(section(f"From {before} to {after}", items, width))
    places = [found.steps[each.after].release.version for each in found.boundaries]
    answer = f"{counted(len(places), 'change')}, in {listed(places)}" if places else "no change"
    if skipped := [
        step.release.version for step in found.steps if worst(found.results_of(step)) == "unchecked"
    ]:
        answer += f". No verdict on {listed(skipped)}"
    return [*blocks, wrapped(f"{found.status.upper()}: {answer}.", width, style=found.status)]


def _caveats(found: Bisection, one: Version, other: Version) -> list[str]:
    caveats = []
    if skipped := found.between(one, other):
        caveats.append(f"The change may have come in {listed(skipped, 'or')}, which gave no verdict.")
    if moved := found.moved(min(one, other), max(one, other)):
        caveats.append(f"These had to move too, and may be the cause: {_moves(moved)}.")
    if any(result.intermittent for step in found.steps for result in found.results_of(step)):
        caveats.append("A fault was intermittent, so a release that passed may have it too.")
    return caveats


def _moves(moved: dict[str, tuple[str, str]]) -> str:
    return ", ".join(f"{name} from {before} to {after}" for name, (before, after) in moved.items())


def _summaries(results: Iterable[Result]) -> list[str]:
    """One item for each cause in each subject, model and world size."""
    groups: dict[Sequence[object], list[Result]] = {}
    for result in results:
        key = result.subject, result.model, result.world, result.cause or result.reason
        groups.setdefault(key, []).append(result)
    summaries = []
    for first, *rest in groups.values():
        more = f" and {counted(len(rest), 'other run')}" if rest else ""
        summaries.append(f"{place(first)}{more}. {first.reason}")
    return summaries
