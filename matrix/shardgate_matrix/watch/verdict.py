"""From the tallies of a launch's runs to a report like that of ``shardgate check``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardgate_compat.protocol import Result
from shardgate_compat.protocol.catalog import COMMAND
from shardgate_compat.protocol.verdict import INTERNAL
from shardgate_compat.protocol.wording import counted, some
from shardgate_compat.watch.folder import CHECKS, STALLED, Run, Tally
from shardgate_matrix.check.acceptance import with_accepted
from shardgate_matrix.check.findings import enforced
from shardgate_matrix.check.plan import make_plan
from shardgate_matrix.check.report import NotApplicable, Report
from shardgate_matrix.check.request import Request

#: Other reasons not to know, such as rounding, give way to a pass in another span.
_LASTING = (INTERNAL, "release", "not-finite", STALLED)
_NO_HOOK = (
    "No backward pass and optimizer step of torch's was seen, so nothing was watched. The job's Pythons must "
    "get the PYTHONPATH that shardgate sets, and the step must not be inside a compiled function."
)
#: How many of the first spans, and of the last, the text names.
_NAMED = 6


def report_of(request: Request, tallies: Mapping[Run, Tally], error: str = "") -> Report:
    """`error` says why there may be spans that were not judged."""
    about = next(filter(None, (run.about for run in reversed(list(tallies)))), None)
    request = replace(request, device=about.device) if about else request
    checks = request.checks or CHECKS
    planned = make_plan(replace(request, checks=checks), ["torch"])
    job = planned.plan.jobs[0]
    results: list[Result] = []
    notes: list[str] = []
    skipped: dict[str, str] = {}
    gaps = [error] if error or tallies else [_NO_HOOK]
    for run, tally in tallies.items():
        results += (result for result in _standing(tally) if result.check in checks)
        skipped |= {skip.check: skip.reason for skip in tally.skipped}
        gaps += _gaps(run, tally) if not error else ()
        notes += _notes(tally, checks)
    idle = {check: skipped[check] for check in checks if check in skipped.keys() - {r.check for r in results}}
    world = about.world if about else 0
    for check in checks:
        reasons = [*filter(None, gaps), *([idle.pop(check)] if check in idle and request.checks else ())]
        results += (Result(check, COMMAND, "", world, "unchecked", reason, "watch") for reason in reasons)
    labelled = (
        enforced(
            replace(result, model=job.model, device=job.device, place=_shown(result.place)), request.options
        )
        for result in sorted(results, key=lambda result: CHECKS.index(result.check))
    )
    report = Report(
        request,
        planned,
        tuple(labelled),
        versions=about.versions if about else {},
        python=about.python if about else "",
        notes=tuple(notes),
        not_applicable=tuple(NotApplicable(check, 0, reason) for check, reason in idle.items()),
    )
    return with_accepted(report, report.versions)


def judged_data(tallies: Mapping[Run, Tally]) -> list[dict[str, Any]]:
    """What ``--json`` says of each run."""
    return [
        {"steps": tally.steps, "spans": [list(span) for span in tally.spans]} for tally in tallies.values()
    ]


def _standing(tally: Tally) -> Iterator[Result]:
    for result in tally.results:
        own = [other for other in tally.results if other.check == result.check]
        if result.status == "unchecked":
            if result.cause in _LASTING or all(other.status != "pass" for other in own):
                yield result
        elif result.impact or not any(other.impact for other in own):
            yield result


def _gaps(run: Run, tally: Tally) -> Iterator[str]:
    about, ranks = run.about, run.ranks
    if ended := run.ended:
        yield f"The watching ended on rank {some(map(str, ended))}. {next(iter(ended.values()))}"
    elif tally.declined:
        yield tally.declined
    elif not about or len(ranks) < about.world:
        yield (
            f"Only {counted(len(ranks), 'rank')} wrote here, which is not all. On several hosts, start each "
            "launcher under shardgate watch, with one --dir that they all share."
        )
    elif not tally.results:
        yield "No step has been recorded on all ranks."


def _notes(tally: Tally, checks: tuple[str, ...]) -> Iterator[str]:
    if tally.spans:
        spans = [f"{first}-{last}" if last > first else str(first) for first, last in tally.spans]
        named = spans if len(spans) <= 2 * _NAMED else [*spans[:_NAMED], "...", *spans[-_NAMED:]]
        yield f"Judged {counted(tally.steps, 'step')}: {', '.join(named)}."
    standing = list(_standing(tally))
    for result in tally.results:
        if result.status == "unchecked" and result.check in checks and result not in standing:
            times = counted(tally.gaps.get(result.check, 1), "time")
            yield f"{result.check} could not tell {times}. {result.reason}"


def _shown(place: str) -> str:
    return place.removeprefix(f"{Path.cwd()}/")
