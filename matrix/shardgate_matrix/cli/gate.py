"""``shardgate gate``."""

from typing import Annotated

from typer import Option

from shardgate_compat.protocol import Status
from shardgate_matrix.cli import report, shared
from shardgate_matrix.common.terminal import show, width_of


def command(
    version: report.Release = None,
    place: shared.Place = None,
    run: Annotated[
        bool, Option(help="Run what is missing, or only judge the evidence that there is.")
    ] = True,
    until: shared.Until = None,
    json_file: shared.JsonFile = None,
    html: shared.Html = None,
    markdown: shared.Markdown = None,
    junit: shared.Junit = None,
) -> Status:
    """Say whether this may be released, from the matrix, the audit and the version check.

    Exit status: 0 it may, 1 a fault blocks it, 2 bad input, 3 it is blocked by what could not be checked.
    """
    from shardgate_matrix.gate.display import render_verdict

    files = shared.prepare_files(json=json_file, html=html, markdown=markdown, junit=junit)
    stream = shared.text_stream(files)
    verdict = report.verdict_of(place, run=run, version=version, until=until)
    try:
        show(render_verdict(verdict, width_of(stream)), stream)
    finally:
        report.write(verdict, files)
    return verdict.status
