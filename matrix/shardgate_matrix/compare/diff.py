"""``shardgate diff``: whether two commands, two configs or two states of the code, compute the same thing."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from shardgate_compat.protocol import BadInput, Result
from shardgate_compat.protocol.catalog import DRIFT
from shardgate_compat.protocol.verdict import Verdict
from shardgate_matrix.cells.interpreters import version_of
from shardgate_matrix.cells.locks import read_lock
from shardgate_matrix.check.acceptance import with_accepted
from shardgate_matrix.check.report import Report
from shardgate_matrix.check.request import Request
from shardgate_matrix.check.run import needs_for, not_run
from shardgate_matrix.common.scratch import scratch_folder
from shardgate_matrix.compare.attempts import attempt, with_lock
from shardgate_matrix.compare.drift import following, leading, with_drift
from shardgate_matrix.compare.trees import Trees, commit_of
from shardgate_matrix.compare.written import compare_written

#: If one of these has changed and no --lock is given, each side gets its own.
_LOCKS = ("uv.lock", "poetry.lock", "pylock.toml", "requirements.txt")


def diff_commands(
    first: Request, second: Request, progress: Callable[[str], None], known: Sequence[Verdict] = ()
) -> Report:
    """`known` are differences that were found without a run."""
    with scratch_folder() as scratch:
        return _compare(_as_lead(first, scratch), second, progress, known)


def diff_configs(first: Request, second: Request, progress: Callable[[str], None]) -> Report:
    """Both run with the first one's batches, on the same subjects."""
    known = list(compare_written(first.config, second.config))
    subjects = first.subjects
    if not subjects and first.config.backend != second.config.backend:
        subjects = ("accelerate",)  # It runs on every backend.
    first = replace(first, subjects=subjects)
    second = replace(second, subjects=subjects, config=replace(second.config, batch=first.config.batch))
    return diff_commands(first, second, progress, known)


def diff_with_base(request: Request, ref: str, progress: Callable[[str], None]) -> Report:
    """The earlier side runs in a view of the checkout, so it has the data that git does not track."""
    commit = commit_of(ref)
    with scratch_folder() as scratch:
        overlay = scratch.resolve() / "overlay"
        locks = [request.options.lock] if request.options.lock else [Path(name) for name in _LOCKS]
        trees = Trees(commit, scratch.resolve(), [lock for lock in locks if lock.exists()])
        overlay.mkdir()
        for path in sorted(trees.edited):
            if path.is_dir() and not path.is_symlink():
                raise BadInput(
                    f"--base: the submodule {os.path.relpath(path)} has changed, and cannot be compared."
                )
        trees.write_earlier(trees.edited, overlay / trees.top.relative_to("/"))
        absent = map(str, sorted(trees.edited - trees.earlier.keys()))
        earlier = _as_lead(request, scratch)
        assert earlier.side is not None
        earlier = replace(earlier, side=replace(earlier.side, overlay=str(overlay), absent=tuple(absent)))
        for lock in locks:
            if lock.exists() and lock.resolve() in trees.edited & trees.earlier.keys():
                python = version_of(request.options.python)
                request = with_lock(request, read_lock(lock, python))
                earlier = with_lock(earlier, read_lock(trees.before / os.path.relpath(lock), python))
                break
        return _compare(earlier, request, progress)


def _as_lead(request: Request, scratch: Path) -> Request:
    """The earlier side is only recorded, whatever --only asks of the later one."""
    return leading(replace(request, checks=(DRIFT,)), scratch / "trace")


def _compare(
    lead: Request, other: Request, progress: Callable[[str], None], known: Sequence[Verdict] = ()
) -> Report:
    """Without --only, the sides are compared and not judged."""
    other = following(with_drift(other) if other.options.only else replace(other, checks=(DRIFT,)), lead)
    first = attempt(lead, needs_for(lead), lambda doing: progress(f"Before: {doing}"))
    if first.refusal:
        raise BadInput(first.refusal)
    for result in first.report.results:
        if result.status != "pass":
            report = not_run(other, f"The earlier side could not be run. {result.reason}")
            results = tuple(replace(lost, stacks=result.stacks) for lost in report.results)
            return _with_known(replace(report, results=results), known)
    second = attempt(other, needs_for(other), lambda doing: progress(f"After: {doing}"))
    if second.refusal:
        raise BadInput(second.refusal)
    return with_accepted(_with_known(second.report, known), second.installed)


def _with_known(report: Report, known: Sequence[Verdict]) -> Report:
    """They are shown in the row of the first run that was compared."""
    run = next((result for result in report.results if result.check == DRIFT), None)
    if run is None:
        return report
    blank = Result(
        DRIFT, run.subject, run.model, run.world, "pass", precision=run.precision, device=run.device
    )
    found = (
        replace(blank, status=verdict.status, reason=verdict.reason, cause=verdict.cause) for verdict in known
    )
    return replace(report, results=(*found, *report.results))
