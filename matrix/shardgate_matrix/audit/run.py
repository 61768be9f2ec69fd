"""An audit, step by step. Paths are relative to the working directory."""

from __future__ import annotations

import datetime
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from shardgate_compat.audit.record import ERROR, FAILED, XFAIL, Entry, Record
from shardgate_compat.protocol import BadInput
from shardgate_matrix.audit.advice import advise, candidates, is_curable
from shardgate_matrix.audit.collection import Collector
from shardgate_matrix.audit.exemptions import Baseline, baseline_of, excuse, read_baseline, write_baseline
from shardgate_matrix.audit.findings import UNKNOWN, against_release, source_findings, table_findings
from shardgate_matrix.audit.names import Names
from shardgate_matrix.audit.outcome import Advice, Audit, Column, Failure, Finding
from shardgate_matrix.audit.profiles import profile_named, size_of
from shardgate_matrix.audit.reports import UNNAMED, Checkout, Report, evidence_reports
from shardgate_matrix.audit.settings import CiJob, Settings, read_settings
from shardgate_matrix.audit.table import Source, Table, best_of, tabulate
from shardgate_matrix.common.wording import counted, listed, suggestion
from shardgate_matrix.project import Project

__all__ = ["Scope", "audit_project", "audit_suite"]

#: The least time that the search for advice gets, in seconds. Beyond that, it gets what the audit took.
_ADVICE_SECONDS = 20.0
_ANY_GPUS = "2xA100"


@dataclass(frozen=True)
class Scope:
    """What is asked of one audit."""

    settings: Settings
    project: Project | None = None
    #: Only the tests in this file or folder are judged. Empty for all.
    path: str = ""
    reports: tuple[Report, ...] = ()
    #: Of the last release.
    previous: tuple[Report, ...] = ()
    #: Whether to run the jobs that have no report, and whether every job must have one.
    run: bool = False
    prove: bool = False
    same_commit: bool = False
    #: None gives the search for advice a limited time.
    advise: bool | None = None
    write_baseline: bool = False
    #: For the whole audit, in seconds.
    deadline: float = math.inf


@dataclass(frozen=True)
class _Remarks:
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


def audit_project(
    project: Project, *, run: bool, progress: Callable[[str], None], same_commit: bool = False
) -> Audit:
    """The gate's audit, in which a job with no report and a test that is only predicted to run are gaps."""
    scope = Scope(read_settings(project), project, run=run, prove=True, same_commit=same_commit, advise=False)
    return audit_suite(scope, progress)


def audit_suite(scope: Scope, progress: Callable[[str], None]) -> Audit:
    settings, remarks, checkout = scope.settings, _Remarks(), Checkout(scope.project, scope.same_commit)
    baseline = (
        read_baseline(settings.baseline) if settings.baseline and not scope.write_baseline else Baseline()
    )
    limit = settings.deadline if math.isinf(scope.deadline) else scope.deadline
    collector = Collector(scope.project, limit, progress, time.monotonic() + scope.deadline)
    reports = _reports(scope, collector, checkout, remarks)
    if scope.prove and not reports:
        columns = tuple(Column(job.name, job.profile.name, str(job.cell)) for job in settings.jobs)
        return Audit(columns, gaps=tuple(remarks.gaps), notes=tuple(remarks.notes), commit=checkout.commit)
    start = time.monotonic()
    predictions, whole = _predictions(scope, collector, remarks)
    seconds = time.monotonic() - start
    records = [*predictions.values(), *([whole] if whole else [])]
    names = Names(entry.test for record in records for entry in record.entries)
    sources = list(_sources(settings.jobs, predictions, reports, names, remarks))
    table = _within(scope.path, tabulate(sources, _by_test(whole) or {}))
    sizes = {job.name: size_of(job.profile) for job in settings.jobs}
    order = sorted(
        range(len(sources)),
        key=lambda i: (sizes.get(sources[i].column.name, ()), sources[i].observed is not None),
        reverse=True,
    )
    findings = [*table_findings(table, order), *source_findings(records, table)]
    findings = [each for each in findings if _is_in(scope.path, each.test)]
    if scope.write_baseline:
        baseline = _new_baseline(settings, findings, table, remarks)
    findings = _judged(scope, findings, table, baseline, names, remarks)
    remarks.gaps.extend(_gaps(scope, findings, table))
    findings, advice = [each for each in findings if each.kind != UNKNOWN], Advice()
    if records and (scope.advise or (scope.advise is None and any(map(is_curable, findings)))):
        findings, advice = _advised(scope, collector, findings, records, seconds, remarks)
    return Audit(
        columns=tuple(source.column for source in sources),
        rows=tuple(table.rows),
        findings=tuple(findings),
        gaps=tuple(remarks.gaps),
        disagreements=tuple(table.disagreements),
        failures=tuple(remarks.failures),
        advice=advice,
        notes=tuple(dict.fromkeys([*remarks.notes, *(note for record in records for note in record.notes)])),
        commit=checkout.commit,
    )


def _reports(scope: Scope, collector: Collector, checkout: Checkout, remarks: _Remarks) -> list[Report]:
    jobs, project = scope.settings.jobs, scope.project

    def gather() -> tuple[list[Report], list[str], list[str]]:
        found, gaps, notes = evidence_reports(project.evidence, jobs, checkout) if project else ([], [], [])
        given = {report.path.resolve() for report in scope.reports}
        return [*scope.reports, *(each for each in found if each.path.resolve() not in given)], gaps, notes

    def lacking(reports: Sequence[Report]) -> list[CiJob]:
        return [job for job in jobs if all(report.job != job.name for report in reports)]

    reports, gaps, notes = gather()
    obstacles = {job.name: collector.run(job) for job in lacking(reports)} if scope.run else {}
    if obstacles:
        reports, gaps, notes = gather()
    remarks.gaps.extend(gaps)
    remarks.notes.extend(notes)
    for job in lacking(reports) if scope.prove or scope.run else ():
        remedy = obstacles.pop(job.name, "") or "`shardgate audit --run` on its runner leaves one."
        (remarks.gaps if scope.prove else remarks.notes).append(
            f"The job {job.name} has no report of this code. {remedy}"
        )
    remarks.notes.extend(f"The job {name}: {reason}" for name, reason in obstacles.items() if reason)
    for report in scope.reports:
        if (
            isinstance(report.content, Record)
            and report.content.commit
            and (why := checkout.staleness(report))
        ):
            remarks.notes.append(f"{report.path} may be of other code: {why}.")
    names = [job.name for job in jobs]
    remarks.notes.extend(
        f"There is no job {name}, so its report overrules no prediction.{suggestion(name, names)}"
        for name in sorted({report.job for report in reports} - {*names, UNNAMED})
    )
    if any(report.job == UNNAMED for report in reports):
        remarks.notes.append(
            "A report that names no job overrules no prediction. Give it as --junit JOB=FILE."
        )
    return reports


def _predictions(
    scope: Scope, collector: Collector, remarks: _Remarks
) -> tuple[dict[str, Record], Record | None]:
    """Each job's, and that of the whole suite unless the jobs collect it all anyway."""
    jobs, everything = scope.settings.jobs, _everything(scope)
    covering = next((job for job in jobs if job.arguments in ((), everything.arguments)), None)
    if covering:
        everything = replace(everything, arguments=covering.arguments)
    is_blind = not any(job.profile.count for job in jobs)
    if is_blind:  # Some tests do not even exist without a GPU.
        everything = replace(everything, profile=profile_named(_ANY_GPUS, {}))
    found = collector.predict_jobs(jobs if covering and not is_blind else [*jobs, everything])
    if covering and isinstance(why := found.get(everything.name), str):
        del found[everything.name]
        remarks.notes.append(f"Tests that exist only with a GPU were not looked for: {why}")
    failures: dict[str, list[str]] = {}
    for name, record in found.items():
        if isinstance(record, str):
            failures.setdefault(record, []).append(name)
    remarks.gaps.extend(
        f"There is no prediction for {listed(names)}: {why}" for why, names in failures.items()
    )
    records = {name: record for name, record in found.items() if isinstance(record, Record)}
    whole = records.pop(everything.name, None)
    return records, whole


def _everything(scope: Scope) -> CiJob:
    largest = max(scope.settings.jobs, key=lambda job: size_of(job.profile))
    return replace(largest, name="the whole suite", arguments=(scope.path,) if scope.path else ())


def _by_test(record: Record | None) -> dict[str, Entry] | None:
    return best_of((entry.test, entry) for entry in record.entries) if record else None


def _sources(
    jobs: Sequence[CiJob],
    predictions: dict[str, Record],
    reports: Sequence[Report],
    names: Names,
    remarks: _Remarks,
) -> Iterator[Source]:
    def entries(report: Report) -> list[tuple[str, Entry]]:
        named = list(report.entries(names))
        failed = tuple(dict.fromkeys(test for test, entry in named if entry.cause in (FAILED, ERROR)))
        if failed or report.exit_status:
            remarks.failures.append(Failure(report.job, str(report.path), failed, report.exit_status or 1))
        return named

    columns = {job.name: Column(job.name, job.profile.name, str(job.cell)) for job in jobs}
    for report in reports:
        columns.setdefault(report.job, Column(report.job, ""))
    for name, column in columns.items():
        own = [report for report in reports if report.job == name]
        observed = best_of(entry for report in own for entry in entries(report)) if own else None
        column = replace(column, reports=tuple(str(report.path) for report in own))
        yield Source(column, _by_test(predictions.get(name)), observed)


def _is_in(path: str, test: str) -> bool:
    return (
        not path or test == path or test.startswith((f"{path}/", f"{path}::")) or path.startswith(f"{test}/")
    )


def _within(path: str, table: Table) -> Table:
    rows = [row for row in table.rows if _is_in(path, row.test)]
    return Table(rows, table.idle, [each for each in table.disagreements if _is_in(path, each.test)])


def _new_baseline(
    settings: Settings, findings: Sequence[Finding], table: Table, remarks: _Remarks
) -> Baseline:
    assert settings.baseline
    if remarks.gaps or not table.rows:
        why = remarks.gaps[0] if remarks.gaps else "No test was found."
        raise BadInput(f"{settings.baseline}: was left as it is, because the audit is not complete. {why}")
    # What is accepted stays out, so that it fails again when its time is up.
    judged, _ = excuse(findings, settings.accepted, Baseline(), "")
    baseline = baseline_of(
        (each for each in judged if each.standing == "new"), (r.test for r in table.rows if r.runs)
    )
    write_baseline(settings.baseline, baseline)
    remarks.notes.append(f"Wrote the baseline {settings.baseline}.")
    return baseline


def _judged(
    scope: Scope,
    findings: Sequence[Finding],
    table: Table,
    baseline: Baseline,
    names: Names,
    remarks: _Remarks,
) -> list[Finding]:
    before = best_of(entry for report in scope.previous for entry in report.entries(names))
    ran = {
        *baseline.ran,
        *(test for test, entry in before.items() if entry.state == "runs" and entry.cause != XFAIL),
    }
    marked, gone = against_release(findings, sorted(test for test in ran if _is_in(scope.path, test)), table)
    if gone and not remarks.gaps:
        remarks.notes.append(
            f"Gone since the last release: {counted(len(gone), 'test')} that ran, such as {gone[0]}."
        )
    today = datetime.datetime.now(datetime.timezone.utc).date().isoformat()
    judged, unused = excuse(marked, scope.settings.accepted, baseline, today)
    if not scope.path and not remarks.gaps:
        remarks.notes.extend(f"{rule.place}: accepts nothing. Remove it." for rule in unused)
    return judged


def _gaps(scope: Scope, findings: Sequence[Finding], table: Table) -> Iterator[str]:
    undecided: dict[tuple[str, int, str, str], list[str]] = {}
    for each in findings:
        if each.kind == UNKNOWN and each.standing == "new":
            undecided.setdefault((each.file, each.line, each.reason, each.remark), []).append(each.test)
    for (file, line, reason, remark), tests in undecided.items():
        more = f" and {len(tests) - 1} more" if tests[1:] else ""
        yield f"{file}:{line}: {tests[0]}{more} may run nowhere: {reason.rstrip('.')}. {remark}".rstrip()
    if not table.rows:
        yield "No test was found."
    elif scope.prove and (unproven := [row.test for row in table.rows if row.is_only_predicted]):
        count = counted(len(unproven), "test")
        yield f"No report shows a run of {count} predicted to run, such as {unproven[0]}."


def _advised(
    scope: Scope,
    collector: Collector,
    findings: Sequence[Finding],
    records: Sequence[Record],
    seconds: float,
    remarks: _Remarks,
) -> tuple[list[Finding], Advice]:
    profiles = candidates([job.profile for job in scope.settings.jobs], scope.settings.gpus)
    neutral = set(records[0].modules).intersection(*(record.modules for record in records))
    collector.progress("Looking for profiles that run more")
    found = collector.predict(
        _everything(scope),
        profiles,
        deselected=True,
        preload=[name for name in records[0].modules if name in neutral],
        seconds=None if scope.advise else max(_ADVICE_SECONDS, seconds),
    )
    tried = {
        profile: record for profile, record in zip(profiles, found, strict=True) if isinstance(record, Record)
    }
    if len(tried) < len(profiles):
        remedy = "" if scope.advise else " --advise takes the time for all."
        remarks.notes.append(f"The advice rests on {len(tried)} of {len(profiles)} profiles.{remedy}")
    return advise(findings, tried)
