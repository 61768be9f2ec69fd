"""``shardgate upgrade``."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardgate_matrix.check.options import Options
from shardgate_matrix.cli import shared

_Candidates = Annotated[
    list[str],
    Argument(
        metavar="REQUIREMENT..", help="What to move to, such as transformers==5.27.1.", show_default=False
    ),
]
_Config = Annotated[
    Path | None,
    Option("--config", metavar="CONFIG", help="A DeepSpeed JSON or an accelerate YAML.", show_default=False),
]


@shared.takes_a_command
def command(
    options: Options,
    candidates: _Candidates,
    config: _Config = None,
    json_file: shared.JsonFile = None,
    markdown: shared.Markdown = None,
    verbose: shared.Verbose = False,
) -> int:
    """Compare today's versions with candidates: new, fixed and unchanged faults.

    Today's versions are those of this environment, or those that --with and --python describe.
    To check your own job, put its command last, after --.

    Exit status: 0 no new fault, 1 a new fault, 2 bad input, 3 something could not be checked.
    """
    from shardgate_matrix.check.report import EXIT_STATUS
    from shardgate_matrix.check.request import make_request
    from shardgate_matrix.common.terminal import progress_line
    from shardgate_matrix.compare.display import render_upgrade
    from shardgate_matrix.compare.markdown import upgrade_markdown
    from shardgate_matrix.compare.upgrade import run_upgrade, upgrade_data

    request = make_request(options)
    files = shared.prepare_files(config, json=json_file, markdown=markdown)
    with progress_line() as progress:
        upgrade = run_upgrade(request, candidates, progress)
    shared.publish(
        partial(render_upgrade, upgrade, verbose=verbose),
        files,
        upgrade_data(upgrade),
        markdown=partial(upgrade_markdown, upgrade),
    )
    return EXIT_STATUS[upgrade.status]
