"""``shardgate check``."""

from dataclasses import replace
from functools import partial

from shardgate_compat.protocol import Status
from shardgate_matrix.check.options import Options
from shardgate_matrix.cli import shared


@shared.takes_a_command
def command(
    options: Options,
    config: shared.ScriptOrConfig = None,
    accept: shared.Accept = None,
    json_file: shared.JsonFile = None,
    markdown: shared.Markdown = None,
    html: shared.Html = None,
    junit: shared.Junit = None,
    verbose: shared.Verbose = False,
) -> Status:
    """Check that your training command, or a config, trains correctly.

    A command runs unedited for a few steps, scaled down to this machine. With a config, a miniature model is
    trained, and under torchrun it uses the ranks that torchrun started.

    Exit status: 0 all passed, 1 a fault, 2 bad input, 3 something could not be checked.
    """
    from shardgate_matrix.check.display import render
    from shardgate_matrix.check.exports import report_html, report_junit, report_markdown
    from shardgate_matrix.check.report import report_data
    from shardgate_matrix.check.request import make_request
    from shardgate_matrix.check.run import run_check
    from shardgate_matrix.check.torchrun import delay_termination, find_seat, run_quietly
    from shardgate_matrix.common.terminal import progress_line

    options = shared.accepting(options, accept)
    if seat := find_seat():
        delay_termination()
    request = seat.adopt(make_request(options)) if seat else make_request(options)
    if seat and seat.rank:
        return run_quietly(request, seat)
    files = shared.prepare_files(config, json=json_file, markdown=markdown, html=html, junit=junit)
    with progress_line() as progress:
        report = run_check(request, progress)
    if seat:
        report = replace(report, notes=(seat.note, *report.notes))
    shared.publish(
        partial(render, report, verbose=verbose),
        files,
        report_data(report),
        markdown=partial(report_markdown, report),
        html=partial(report_html, report),
        junit=partial(report_junit, report),
    )
    return report.status
