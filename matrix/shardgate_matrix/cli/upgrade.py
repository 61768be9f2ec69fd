"""``shardgate upgrade``."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardgate_compat.protocol import BadInput
from shardgate_matrix.check.options import Options
from shardgate_matrix.cli import shared

_Candidates = Annotated[
    list[str] | None,
    Argument(
        metavar="[REQUIREMENT..] [-- COMMAND]",
        help="What to move to, such as transformers==5.27.1, and the command that starts your job.",
        show_default=False,
    ),
]
_Config = Annotated[
    Path | None,
    Option("--config", metavar="CONFIG", help="A DeepSpeed JSON or an accelerate YAML.", show_default=False),
]
_Base = Annotated[
    str | None,
    Option("--base", metavar="REF", help="Compare the lock file at this git ref with the working tree's."),
]
_GitHub = Annotated[bool, Option("--github", help="Also print new faults as annotations for GitHub Actions.")]


@shared.takes_a_command
def command(
    options: Options,
    candidates: _Candidates = None,
    config: _Config = None,
    base: _Base = None,
    accept: shared.Accept = None,
    json_file: shared.JsonFile = None,
    markdown: shared.Markdown = None,
    github: _GitHub = False,
    verbose: shared.Verbose = False,
) -> int:
    """Compare today's versions with candidates: new, fixed and unchanged faults.

    Today's versions are those of this environment, or those that --with, --lock and --python describe.
    With --base, lock files give both sides, and [tool.shardgate] says what to check if you do not.

    Exit status: 0 no new fault, 1 a new fault, 2 bad input, 3 something could not be checked.
    """
    from shardgate_matrix.check.report import EXIT_STATUS
    from shardgate_matrix.check.request import make_request
    from shardgate_matrix.common.terminal import emit, progress_line
    from shardgate_matrix.compare.annotations import annotations_of
    from shardgate_matrix.compare.base import review_data, run_review
    from shardgate_matrix.compare.display import render_review, render_upgrade
    from shardgate_matrix.compare.markdown import review_markdown, upgrade_markdown
    from shardgate_matrix.compare.upgrade import run_upgrade, upgrade_data
    from shardgate_matrix.project import declared_requests

    if (base is None) == (not candidates):
        raise BadInput("Name either what to move to, such as transformers==5.27.1, or a git ref with --base.")
    options = shared.accepting(options, accept)
    files = shared.prepare_files(config, json=json_file, markdown=markdown)
    if base is None:
        with progress_line() as progress:
            upgrade = run_upgrade(make_request(options), candidates or (), progress)
        render, data = partial(render_upgrade, upgrade, verbose=verbose), upgrade_data(upgrade)
        text, upgrades, status = partial(upgrade_markdown, upgrade), [upgrade], upgrade.status
    else:
        with progress_line() as progress:
            review = run_review(declared_requests(options), base, progress)
        render, data = partial(render_review, review, verbose=verbose), review_data(review)
        text, upgrades, status = partial(review_markdown, review), [*review.upgrades], review.status
    if github:
        emit("".join(line for each in upgrades for line in annotations_of(each)), shared.text_stream(files))
    shared.publish(render, files, data, markdown=text)
    return EXIT_STATUS[status]
