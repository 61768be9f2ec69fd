"""``shardgate audit``."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardgate_compat.protocol import Status
from shardgate_matrix.cli import shared
from shardgate_matrix.common.terminal import progress_line

_Many = list[str] | None


def command(
    path: Annotated[
        Path | None, Argument(metavar="PATH", help="A folder or file of tests. Default: the whole suite.")
    ] = None,
    profiles: Annotated[
        _Many,
        Option(
            "--profile", metavar="P,..", help="cpu, 2xA100 and so on, or a job. Default: the jobs, or cpu."
        ),
    ] = None,
    reports: Annotated[
        _Many,
        Option(
            "--junit", metavar="[JOB=]FILE", help="A real run's JUnit XML or record, or a folder of them."
        ),
    ] = None,
    previous: Annotated[
        _Many, Option("--previous", metavar="FILE", help="The same, of the last release.")
    ] = None,
    requirements: shared.Requirements = None,
    lock: shared.LockFile = None,
    python: shared.Python = None,
    baseline: Annotated[
        Path | None, Option("--baseline", metavar="FILE", help="Fail only on findings that are not in it.")
    ] = None,
    write_baseline: Annotated[
        bool, Option("--write-baseline", help="Make today's findings the baseline.")
    ] = False,
    run: Annotated[
        bool, Option("--run", help="First run the jobs that fit this machine and have no report.")
    ] = False,
    advise: Annotated[
        bool | None, Option(help="Try every profile, or none. Default: as many as a short time allows.")
    ] = None,
    deadline: Annotated[
        float | None,
        Option("--deadline", metavar="SECONDS", help="Stop then. What is not finished counts as unchecked."),
    ] = None,
    everything: Annotated[bool, Option("--all", help="List every test and every finding.")] = False,
    json_file: shared.JsonFile = None,
) -> Status:
    """Find the tests that run on no GPU configuration.

    Exit status: 0 no new finding, 1 a finding, 2 bad input, 3 something could not be checked.
    """
    from shardgate_matrix.audit.display import render_audit
    from shardgate_matrix.audit.outcome import audit_data
    from shardgate_matrix.audit.request import AuditOptions, open_suite
    from shardgate_matrix.audit.run import audit_suite

    files = shared.prepare_files(json=json_file)
    lists = (profiles or (), reports or (), previous or (), requirements or ())
    with (
        open_suite(
            AuditOptions(path, *lists, python, baseline, write_baseline, run, advise, deadline, lock)
        ) as scope,
        progress_line() as progress,
    ):
        audit = audit_suite(scope, progress)
    render = partial(render_audit, audit, everything=everything)
    shared.publish(render, files, audit_data(audit) if json_file else {})
    return audit.status
