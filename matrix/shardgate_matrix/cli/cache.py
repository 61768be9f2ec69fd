"""``shardgate cache``."""

import sys
import time
from typing import Annotated

from typer import Option

from shardgate_compat.protocol import BadInput
from shardgate_matrix.common.terminal import Line, say, show

_DEFAULT_DAYS = 30


def command(
    prune: Annotated[
        bool, Option("--prune", help="Remove unused environments, and what only they needed.")
    ] = False,
    days: Annotated[
        int | None,
        Option(
            "--days",
            metavar="N",
            min=0,
            max=36_500,
            help=f"Keep those used this lately. Default: {_DEFAULT_DAYS}.",
        ),
    ] = None,
) -> int:
    """Show the cached environments, or prune them."""
    from shardgate_compat.protocol.catalog import LIBRARIES
    from shardgate_compat.protocol.wording import counted
    from shardgate_matrix.cells.cache import default_cache
    from shardgate_matrix.cells.prune import cached_cells
    from shardgate_matrix.cells.prune import prune as remove_unused
    from shardgate_matrix.cells.prune import usage as usage_of
    from shardgate_matrix.common.layout import aligned

    if days is not None and not prune:
        raise BadInput("--days goes with --prune.")
    cache = default_cache()
    try:
        if prune:
            keep = _DEFAULT_DAYS if days is None else days
            removed = remove_unused(
                cache, keep, lambda: say("Waiting for the runs that use the cache to end")
            )
            say(f"Removed {counted(removed, 'environment')}.")
        cells, usage = cached_cells(cache), usage_of(cache)
    except OSError as error:
        raise BadInput(f"{error.filename or cache.root}: {error.strerror}.") from None
    table: list[Line] = [[(title, "heading") for title in ("environment", "last used", *LIBRARIES)]]
    for cell in cells:
        versions = (cell.packages[name].version if name in cell.packages else "-" for name in LIBRARIES)
        day = time.strftime("%Y-%m-%d", time.localtime(cell.used))
        table.append([(text, "") for text in (cell.folder.name, day, *versions)])
    summary = (
        f"{cache.root.parent}: {counted(len(cells), 'environment')}, {usage.total / 1e6:,.0f} MB.",
        f"{(usage.total - usage.own) / 1e6:,.0f} MB of that is shared with uv's cache or environments.",
    )
    lines = aligned(table) if cells else []
    lines.extend([(line, "")] for line in summary)
    show(lines, sys.stdout)
    return 0
