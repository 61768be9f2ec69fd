"""``shardgate init``."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", exists=True, file_okay=False, help="The top of the repository.")
    ] = Path(),
    dry_run: Annotated[bool, Option("--dry-run", help="Print the table and write nothing.")] = False,
) -> int:
    """Add [tool.shardgate] to pyproject.toml, from the scripts, tests and configs that are found."""
    from shardgate_matrix.common.terminal import say, show
    from shardgate_matrix.project import inside
    from shardgate_matrix.project.starter import add_table, first_table

    with inside(folder):
        table = first_table()
        if not dry_run:
            add_table(table)
    show(([(line, "")] for line in table.splitlines()), sys.stdout)
    if not dry_run:
        say(f"\nAdded to {folder / 'pyproject.toml'}. Have git ignore .shardgate/.")
        say("Next: `shardgate matrix list`, then `matrix run`.")
    return 0
