"""``shardgate upgrade``."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardgate_compat.protocol import BadInput, Status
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
) -> Status:
    """Compare today's versions with candidates: what a job computes, and new, fixed and old faults.

    Today's versions are those of this environment, or those that --with, --lock and --python describe.
    With --base, lock files give both sides, and [tool.shardgate] says what to check if you do not.

    Exit status: 0 nothing new, 1 a change or a new fault, 2 bad input, 3 something was not checked.
    """
    from shardgate_matrix.check.request import make_request
    from shardgate_matrix.common.terminal import emit, progress_line
    from shardgate_matrix.compare.annotations import annotations_of
    from shardgate_matrix.compare.display import render_upgrade
    from shardgate_matrix.compare.markdown import upgrade_markdown
    from shardgate_matrix.compare.upgrade import run_upgrade, upgrade_data

    if (base is None) == (not candidates):
        raise BadInput("Name either what to move to, such as transformers==5.27.1, or a git ref with --base.")
    options = shared.accepting(options, accept)
    files = shared.prepare_files(config, json=json_file, markdown=markdown)
    if base is not None:
        return _review(options, base, files, github=github, verbose=verbose)
    with progress_line() as progress:
        upgrade = run_upgrade(make_request(options), candidates or (), progress)
    if github:
        emit("".join(annotations_of(upgrade)), shared.text_stream(files))
    render = partial(render_upgrade, upgrade, verbose=verbose)
    shared.publish(render, files, upgrade_data(upgrade), markdown=partial(upgrade_markdown, upgrade))
    return upgrade.status


def _review(options: Options, base: str, files: dict[str, Path], *, github: bool, verbose: bool) -> Status:
    """The verdict is given before the search for its cause, so that a job that runs out of time has it."""
    from shardgate_matrix.common.scratch import scratch_folder
    from shardgate_matrix.common.terminal import emit, progress_line
    from shardgate_matrix.compare.annotations import annotations_of, culprit_annotations
    from shardgate_matrix.compare.base import review_data, run_review, with_culprits
    from shardgate_matrix.compare.display import render_causes, render_review
    from shardgate_matrix.compare.markdown import review_markdown
    from shardgate_matrix.project import declared_requests

    requests, stream = declared_requests(replace(options, lock=None)), shared.text_stream(files)
    # What is written to stdout or to a pipe cannot be replaced, so it waits for the search.
    early = {name: path for name, path in files.items() if path.is_file() or not path.exists()}
    early = {name: path for name, path in early.items() if path != shared.STDOUT}
    with scratch_folder() as scratch:
        with progress_line() as progress:
            review = run_review(requests, base, options.lock, scratch, progress)
        if github:
            emit("".join(line for upgrade in review.upgrades for line in annotations_of(upgrade)), stream)
        render = partial(render_review, review, verbose=verbose)
        markdown = partial(review_markdown, review)
        shared.publish(render, early, review_data(review), stream, markdown=markdown)
        with progress_line() as progress:
            review = with_culprits(review, progress)
    if github:
        emit("".join(line for upgrade in review.upgrades for line in culprit_annotations(upgrade)), stream)
    render = partial(render_causes, review)
    shared.publish(render, files, review_data(review), markdown=partial(review_markdown, review))
    return review.status
