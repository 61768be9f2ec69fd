"""``shardgate bisect``."""

from functools import partial
from typing import Annotated

from typer import Argument, Option

from shardgate_compat.protocol import Status
from shardgate_matrix.check.options import Options
from shardgate_matrix.cli import shared


@shared.takes_a_command
def command(
    options: Options,
    package: Annotated[str, Argument(metavar="PACKAGE", help="Whose releases to search.")],
    good: Annotated[str, Option("--good", metavar="V", help="A release without the fault.")],
    bad: Annotated[str, Option("--bad", metavar="V", help="A release with it, later or earlier.")],
    config: shared.ScriptOrConfig = None,
    scan: Annotated[
        bool, Option("--all", help="Run every release in between, and list each change.")
    ] = False,
    json_file: shared.JsonFile = None,
    markdown: shared.Markdown = None,
    verbose: shared.Verbose = False,
) -> Status:
    """Find the release of a package that brought a fault in.

    Exit status: 1 found, 2 bad input, 3 the ends could not be confirmed, 0 (with --all) every release passed.
    """
    from shardgate_matrix.check.request import make_request
    from shardgate_matrix.common.terminal import progress_line
    from shardgate_matrix.compare.bisect import run_bisect
    from shardgate_matrix.compare.display import render_bisection
    from shardgate_matrix.compare.history import bisection_data
    from shardgate_matrix.compare.markdown import bisection_markdown

    request = make_request(options)
    files = shared.prepare_files(config, json=json_file, markdown=markdown)
    with progress_line() as progress:
        found = run_bisect(request, package, good, bad, scan=scan, progress=progress)
    shared.publish(
        partial(render_bisection, found, verbose=verbose),
        files,
        bisection_data(found),
        markdown=partial(bisection_markdown, found),
    )
    return found.status
