"""The records and JUnit files of real runs: which job each is of, and whether it is of today's code."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardgate_compat.audit.record import SUFFIX, Entry, Record, decode
from shardgate_compat.protocol import BadInput
from shardgate_matrix.audit.junit import read_junit
from shardgate_matrix.audit.names import Names
from shardgate_matrix.audit.settings import CiJob
from shardgate_matrix.cells.cache import digest
from shardgate_matrix.common.files import read_text
from shardgate_matrix.common.git import head_commit, is_dirty
from shardgate_matrix.common.wording import listed
from shardgate_matrix.matrix.inputs import project_digest
from shardgate_matrix.project import Project

#: The column of the reports that name no job.
UNNAMED = "reports"
MAX_RECORD_BYTES = 1 << 30
_JUNIT_DOUBT = "JUnit XML does not say whether the run had uncommitted changes; pytest --audit-record does"
_COMMIT = re.compile(r"(?<![^._-])[0-9a-f]{7,64}(?![^._-])")
_PROFILE = re.compile(r"(?<![a-z0-9])(cpu|[1-9][0-9]*x[a-z]+[0-9]+[a-z]*)(?![a-z0-9])", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class RunReport:
    path: Path
    #: The name of a job, or of a column of its own.
    job: str
    record: Record

    @property
    def is_junit(self) -> bool:
        return self.path.suffix != SUFFIX

    def entries(self, names: Names) -> Iterator[tuple[str, Entry]]:
        """JUnit's entries lose their own name, by which they are told from a record's."""
        if self.is_junit:
            return ((names.of_case(entry), entry._replace(test="")) for entry in self.record.entries)
        return ((names.of_entry(entry), entry) for entry in self.record.entries)


@dataclass(frozen=True)
class Freshness:
    """Holds reports against the working directory. Each fact is looked up when it is first needed."""

    project: Project | None
    #: Whether a report must be known to be of a clean checkout of this commit.
    same_commit: bool = False

    @functools.cached_property
    def commit(self) -> str:
        return head_commit()

    @functools.cached_property
    def dirty(self) -> bool:
        return is_dirty()

    @functools.cached_property
    def code(self) -> str:
        return code_of(self.project) if self.project else ""

    def staleness(self, report: RunReport) -> str:
        """Why the report cannot be taken to be of this code. Empty if it can."""
        record = report.record
        if record.code and self.code:
            return "" if record.code == self.code else "the code or the jobs have changed since"
        commits = _COMMIT.findall(report.path.name) if report.is_junit else record.commit.split()
        if not commits:
            return "it names no commit"
        if not any(map(self.commit.startswith, commits)):
            return f"it is of commit {commits[0][:12]}"
        return "tracked files differ from its commit" if record.dirty or self.dirty else ""

    def refusal(self, report: RunReport) -> str:
        """Why same-commit refuses a report of this code. It never hides a run that failed."""
        if not self.same_commit or (record := report.record).exit_status:
            return ""
        if report.is_junit:
            return f"same-commit demands a clean checkout. {_JUNIT_DOUBT}"
        is_same = record.commit and record.commit == self.commit and not (record.dirty or self.dirty)
        return "" if is_same else "it is not from a clean checkout of this commit, as same-commit demands"


def code_of(project: Project) -> str:
    """A change to what is accepted leaves it as it is, and so does a new baseline."""
    audit = project.document.get("tool", "shardgate", "audit") or {}
    ignored = [Path(str(audit.get("baseline"))), *project.evidence.rglob("*")]
    return digest([project_digest(project, ignored), audit.get("jobs"), project.pytest])


def record_file(project: Project, job: CiJob) -> Path:
    return project.evidence.absolute() / f"{job.name}.{digest(str(job.cell))[:8]}{SUFFIX}"


def reports_in(folder: Path) -> list[Path]:
    return sorted(file for suffix in (SUFFIX, ".xml") for file in folder.rglob(f"[!.]*{suffix}"))


def read_report(path: Path, jobs: Sequence[CiJob], job: str = "") -> RunReport:
    """`job` overrules what the report and its name say."""
    try:
        record = (
            decode(read_text(path, limit=MAX_RECORD_BYTES)) if path.suffix == SUFFIX else read_junit(path)
        )
    except ValueError as error:
        raise BadInput(f"{path}: {error}.") from None
    if not record.entries:
        raise BadInput(f"{path}: holds no test. Its run selected none, or stopped before the first.")
    job = job or record.job
    return RunReport(path, _job_called(job, jobs) if job else _job_in(path, jobs), record)


def _job_called(name: str, jobs: Sequence[CiJob]) -> str:
    """A profile stands for the only job that has it."""
    by_name = [job for job in jobs if job.name.lower() == name.lower()]
    found = by_name or [job for job in jobs if job.profile.name.lower() == name.lower()]
    return found[0].name if len(found) == 1 else name


def _job_in(path: Path, jobs: Sequence[CiJob]) -> str:
    """Runners put the job into the name of the file, or of its folder."""
    for text in (path.stem, path.parent.name):
        named = [
            job.name
            for job in jobs
            if re.search(rf"(?<![a-z0-9]){re.escape(job.name)}(?![a-z0-9])", text, re.IGNORECASE)
        ]
        if named and all(name in max(named, key=len) for name in named):
            return max(named, key=len)
        if not named and (profile := _PROFILE.search(text)):
            return _job_called(profile[0], jobs)
    return jobs[0].name if len(jobs) == 1 else UNNAMED


def evidence_reports(
    folder: Path, jobs: Sequence[CiJob], freshness: Freshness
) -> tuple[list[RunReport], list[str], list[str]]:
    """The fresh ones, a gap for each that cannot be read, and notes on the stale ones."""
    fresh, gaps = [], []
    stale: dict[str, list[str]] = {}
    for path in reports_in(folder):
        try:
            report = read_report(path, jobs)
        except BadInput as error:
            gaps.append(str(error))
            continue
        if why := freshness.staleness(report) or freshness.refusal(report):
            stale.setdefault(why, []).append(str(path))
        else:
            fresh.append(report)
    notes = [f"Left out {listed(paths)}, because {why}." for why, paths in stale.items()]
    if junit := [report.path for report in fresh if report.is_junit]:
        notes.append(f"Only the file name ties {listed(junit)} to this commit. {_JUNIT_DOUBT}.")
    return fresh, gaps, notes
