"""Today's versions against candidates: which faults are new, fixed and unchanged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardgate_compat.protocol import BadInput, Result, Status, to_data
from shardgate_matrix.cells.wants import parse_wants
from shardgate_matrix.check.acceptance import with_accepted
from shardgate_matrix.check.command import CONFIG_SUFFIXES
from shardgate_matrix.check.identity import (
    Change,
    Compared,
    by_run,
    compare,
    counterpart,
    fixed_faults,
    is_gone,
)
from shardgate_matrix.check.needs import FRAMEWORKS
from shardgate_matrix.check.report import Report, report_data
from shardgate_matrix.check.request import Request
from shardgate_matrix.check.run import needs_for
from shardgate_matrix.check.waivers import has_looked
from shardgate_matrix.common.scratch import scratch_folder
from shardgate_matrix.compare.attempts import Attempt, attempt, differences, with_requirements
from shardgate_matrix.compare.drift import explained, following, leading
from shardgate_matrix.compare.moves import Move


@dataclass(frozen=True)
class Culprit:
    """The line of a lock file that brought a fault in. The rest is empty if no one package did."""

    fault: Result
    package: str = ""
    before: str = ""
    after: str = ""
    file: str = ""
    line: int = 0
    #: Empty unless both versions are releases on the index.
    last_good: str = ""
    first_bad: str = ""
    #: Whether the search used up its budget. It then names the releases that it had come down to, if any.
    is_cut_short: bool = False
    between: tuple[str, ...] = ()


@dataclass(frozen=True)
class Upgrade:
    today: Report
    candidate: Report
    #: One for each of the candidate's results.
    compared: tuple[Compared, ...]
    #: Today's version and the candidate's, of each package that differs.
    moved: dict[str, tuple[str, str]]
    #: With ``--base``: the moves that may be to blame for a new fault, and those that are.
    suspects: tuple[Move, ...] = ()
    culprits: tuple[Culprit, ...] = ()

    @property
    def status(self) -> Status:
        if any(compared.change == "new" and compared.result.is_blocking for compared in self.compared):
            return "fault"
        is_whole = self.compared and not self.candidate.gaps
        return "pass" if is_whole and self.has_baseline else "unchecked"

    def faults(self, change: Change) -> list[Result]:
        """The candidate's, or today's where they are fixed."""
        if change == "fixed":
            return fixed_faults(self.today.results, self.candidate.results)
        results = (compared.result for compared in self.compared if compared.change == change)
        return [result for result in results if result.status == "fault" and not result.accepted]

    @property
    def warnings(self) -> list[Result]:
        return [result for result in self.candidate.results if result.status == "pass" and result.impact]

    @property
    def has_baseline(self) -> bool:
        if all(result.accepted for result in self.candidate.results):
            return has_looked(self.today.results)
        return any(result.status != "unchecked" for result in self.today.results)

    @property
    def hidden(self) -> list[Result]:
        """Today's faults whose run now has no verdict or another fault, and so are not known to be fixed."""
        later = [compared.result for compared in self.compared]
        fixed, hidden = self.faults("fixed"), []
        for compared in compare(later, self.today.results):
            fault, now = compared.result, compared.before
            if compared.change == "new" and fault not in fixed and not (now and is_gone(fault, now)):
                hidden.append(fault)
        return hidden


def run_upgrade(request: Request, candidates: Sequence[str], progress: Callable[[str], None]) -> Upgrade:
    """`request` describes today's environment. A candidate takes the place of its ``--with`` of that name."""
    for text in candidates:
        # Such a name is a valid requirement too, and would be looked up on the index.
        if text.endswith(CONFIG_SUFFIXES):
            raise BadInput(f"REQUIREMENT {text!r}: a config goes after --config.")
    try:
        named = {want.name for want in parse_wants(candidates)} - {""}
    except BadInput as error:
        raise BadInput(str(error).replace("--with", "REQUIREMENT")) from None
    kept = [text for text in request.options.requirements if parse_wants([text])[0].name not in named]
    proposed = with_requirements(request, [*kept, *candidates])
    with scratch_folder() as scratch:
        return judge_upgrade(*run_both(request, proposed, scratch / "trace", progress), sorted(named))


def run_both(
    request: Request, proposed: Request, trace: Path, progress: Callable[[str], None]
) -> tuple[Attempt, Attempt]:
    """`trace` is a folder for what today's run leaves to compare with."""
    request = leading(request, trace)
    proposed = following(proposed, request)
    today = attempt(request, needs_for(request), lambda doing: progress(f"Today: {doing}"))
    candidate = attempt(proposed, needs_for(proposed), lambda doing: progress(f"Candidate: {doing}"))
    if today.refusal and candidate.refusal:
        raise BadInput(candidate.refusal)
    return today, candidate


def judge_upgrade(today: Attempt, candidate: Attempt, named: Sequence[str]) -> Upgrade:
    report, moved = candidate.report, differences(today, candidate, named)
    notes = [
        f"No check that ran uses {name}."
        for name in named
        if name in FRAMEWORKS and report.versions and name not in report.versions
    ]
    if today.installed and candidate.installed and not moved:
        notes.append("The candidates have the same version numbers as today's.")
    fixed = fixed_faults(today.report.results, report.results)
    results = (*explained(report.results, fixed), *_dropped(today.report.results, report.results))
    report = with_accepted(
        replace(report, results=results, notes=(*report.notes, *notes)), candidate.installed
    )
    return Upgrade(today.report, report, tuple(compare(today.report.results, report.results)), moved)


def _dropped(earlier: Sequence[Result], later: Sequence[Result]) -> list[Result]:
    """A run that the candidates left out must not vanish, least of all one with a fault."""
    runs = by_run(later)
    reason = "It ran with today's versions, and not with the candidates."
    return [
        Result(
            *(old.check, old.subject, old.model, old.world, "unchecked", reason),
            variant=old.variant,
            variant_kind=old.variant_kind,
            precision=old.precision,
            device=old.device,
        )
        for run, old in by_run(earlier).items()
        if old.status != "unchecked" and counterpart(run, runs) is None
    ]


def upgrade_data(upgrade: Upgrade) -> dict[str, Any]:
    """What ``--json`` writes."""
    data, today = report_data(upgrade.candidate), upgrade.today
    for result, compared in zip(data["results"], upgrade.compared, strict=True):
        result.update(change=compared.change, before=to_data(compared.before))
    return data | {
        "status": upgrade.status,
        "today": {"status": today.status, "versions": today.versions, "python": today.python},
        "moved": to_data(upgrade.moved),
        "culprits": to_data(upgrade.culprits),
    }
