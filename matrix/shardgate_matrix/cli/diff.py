"""``shardgate diff``."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardgate_compat.protocol import BadInput, Status
from shardgate_matrix.check.options import Options
from shardgate_matrix.cli import shared

_Commands = Annotated[
    list[str] | None,
    Argument(
        metavar='["COMMAND" "OTHER COMMAND" | CONFIG CONFIG | -- COMMAND]',
        help="Two commands, each in quotes, two configs, or with --base the command that starts your job.",
        show_default=False,
    ),
]
_Base = Annotated[
    str | None,
    Option(
        "--base", metavar="REF", help="Compare the code and lock file at this git ref with the working tree."
    ),
]
_USAGE = (
    'Name either two commands, as in diff "python a.py" "python b.py", two configs, or --base REF -- COMMAND.'
)


@shared.takes_a_command
def command(
    options: Options,
    commands: _Commands = None,
    config: Annotated[Path | None, Option("--config", hidden=True)] = None,
    base: _Base = None,
    accept: shared.Accept = None,
    json_file: shared.JsonFile = None,
    markdown: shared.Markdown = None,
    html: shared.Html = None,
    verbose: shared.Verbose = False,
) -> Status:
    """Say whether two commands, two configs, or your code before and after a change, compute the same thing.

    Exit status: 0 the same, 1 a change, 2 bad input, 3 they could not be compared.
    """
    from shardgate_matrix.check.command import is_config, words_of
    from shardgate_matrix.check.exports import report_html, report_markdown
    from shardgate_matrix.check.report import report_data
    from shardgate_matrix.check.request import make_request
    from shardgate_matrix.common.terminal import progress_line
    from shardgate_matrix.compare.diff import diff_commands, diff_configs, diff_with_base
    from shardgate_matrix.compare.display import render_diff

    configs = [Path(text) for text in commands or () if is_config(text)]
    typed = [words_of(text, "COMMAND") for text in commands or () if not is_config(text)]
    if options.command:
        typed.append(options.command)
    sides = [replace(options, command=words) for words in typed]
    sides += (replace(options, config=path) for path in configs)
    if base is None:
        is_well_formed = len(sides) == 2 and not (typed and configs)
    else:
        is_well_formed = len(typed) == 1 and not configs
    if config or not is_well_formed:
        raise BadInput(_USAGE)
    for side in sides:  # No report may be written over a config or a script of either.
        files = shared.prepare_files(side.config, json=json_file, markdown=markdown, html=html)
        shared.require_apart(side, files.values())
    requests = [make_request(shared.accepting(side, accept)) for side in sides]
    with progress_line() as progress:
        if configs:
            report = diff_configs(requests[0], requests[1], progress)
        elif base is None:
            report = diff_commands(requests[0], requests[1], progress)
        else:
            report = diff_with_base(requests[0], base, progress)
    render = partial(render_diff, report, verbose=verbose)
    as_markdown, as_html = partial(report_markdown, report), partial(report_html, report)
    shared.publish(render, files, report_data(report), markdown=as_markdown, html=as_html)
    return report.status
