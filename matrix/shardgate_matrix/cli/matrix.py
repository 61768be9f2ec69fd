"""``shardgate matrix list``, ``run`` and ``show``."""

import json
import sys
from datetime import datetime, timezone
from functools import partial
from typing import Annotated

from typer import Option

from shardgate_compat.protocol import BadInput, Status, to_data
from shardgate_compat.protocol.wording import listed, shortened
from shardgate_matrix.cli import shared
from shardgate_matrix.common.terminal import emit, progress_line, say

Cells = Annotated[
    list[str] | None, Option("--cell", metavar="NAME", help="Only this environment. May be repeated.")
]
Shard = Annotated[
    str | None, Option("--shard", metavar="I/N", help="Only every Nth environment, from the Ith.")
]
Profile = Annotated[str | None, Option("--profile", metavar="P", help="One of the declared profiles.")]


def list_command(
    place: shared.Place = None,
    cells: Cells = None,
    shard: Shard = None,
    until: shared.Until = None,
    resolve: Annotated[bool, Option(help="Ask the resolver whether each environment can exist.")] = True,
    github: Annotated[bool, Option("--github", help="Print only a matrix for GitHub Actions.")] = False,
    json_file: shared.JsonFile = None,
) -> Status:
    """List the environments. Exit status 3 if one cannot be resolved or the index does not answer."""
    from shardgate_matrix.check.report import SCHEMA
    from shardgate_matrix.matrix.cell_list import list_cells, part_of
    from shardgate_matrix.matrix.display import render_listing
    from shardgate_matrix.matrix.machine import cells_at_once, side_by_side
    from shardgate_matrix.matrix.runners import github_matrix
    from shardgate_matrix.matrix.tasks import obstacle_to
    from shardgate_matrix.project import open_project

    if github and json_file:
        raise BadInput("--github prints its own JSON. Leave out --json.")
    files, moment = shared.prepare_files(json=json_file), shared.moment_of(until)
    with open_project(place) as project:
        if github:
            moment = moment or datetime.now(timezone.utc).replace(microsecond=0)
            listing = part_of(list_cells(project, moment), cells or (), shard)
            if listing.gaps:
                say("\n".join(listing.gaps))
                return "unchecked"
            emit(json.dumps(github_matrix(listing, project.profiles, moment)) + "\n", sys.stdout)
            return "pass"
        listing = part_of(list_cells(project, moment), cells or (), shard)
        specs = list(listing.cells) if resolve else []
        with progress_line() as progress:
            if specs:
                progress("Resolving the environments")
            found = side_by_side(
                lambda spec, _: obstacle_to(spec, project), specs, cells_at_once(1), progress
            )
    obstacles = dict(zip(specs, found, strict=True))
    data = {
        "schema": SCHEMA,
        "cells": [
            {"cell": spec.name, "labels": spec.labels, "selected_by": why, "obstacle": obstacles.get(spec)}
            for spec, why in listing.cells.items()
        ],
        "left_out": to_data(listing.omitted),
        "gaps": list(listing.gaps),
    }
    shared.publish(partial(render_listing, listing, obstacles), files, data)
    return "unchecked" if listing.gaps or any(found) else "pass"


def run_command(
    place: shared.Place = None,
    cells: Cells = None,
    shard: Shard = None,
    until: shared.Until = None,
    profile: Profile = None,
    jobs: Annotated[
        int | None,
        Option(
            "--jobs",
            metavar="N",
            min=1,
            max=256,
            help="Environments at once. Default: what cores and memory allow.",
        ),
    ] = None,
    force: Annotated[bool, Option("--force", help="Also run what has not changed.")] = False,
    bounds: Annotated[bool, Option(help="After a crash, find the version bound that fixes it.")] = True,
    json_file: shared.JsonFile = None,
) -> Status:
    """Run the checks in every environment that has changed, and leave evidence.

    Exit status: 0 all passed, 1 a fault, 2 bad input, 3 something could not be checked.
    """
    from shardgate_matrix.matrix.cell_list import list_cells, part_of
    from shardgate_matrix.matrix.display import render_grid
    from shardgate_matrix.matrix.rows import grid_data
    from shardgate_matrix.matrix.run import run_matrix
    from shardgate_matrix.project import open_project

    files, moment = shared.prepare_files(json=json_file), shared.moment_of(until)
    with open_project(place) as project, progress_line() as progress:
        profile = _profiles(profile, project.profiles)[0]
        listing = part_of(list_cells(project, moment), cells or (), shard)
        grid = run_matrix(project, listing, profile, progress, jobs=jobs, force=force, bounds=bounds)
    shared.publish(partial(render_grid, grid), files, grid_data(grid))
    if grid.unsaved:
        raise BadInput(
            f"{grid.unsaved[0]}\nNot all of the evidence was saved. What is missing will be run again."
        )
    return grid.status


def show_command(
    place: shared.Place = None,
    cells: Cells = None,
    until: shared.Until = None,
    profile: Profile = None,
    json_file: shared.JsonFile = None,
) -> Status:
    """Show the grid that the evidence folder gives, and run nothing. The exit status is that of run."""
    from shardgate_matrix.matrix.cell_list import list_cells, part_of
    from shardgate_matrix.matrix.display import render_grid
    from shardgate_matrix.matrix.rows import grid_data, judge_evidence
    from shardgate_matrix.project import open_project

    files, moment = shared.prepare_files(json=json_file), shared.moment_of(until)
    with open_project(place) as project:
        profiles = _profiles(profile, project.profiles)
        grid = judge_evidence(project, part_of(list_cells(project, moment), cells or (), None), profiles)
    shared.publish(partial(render_grid, grid), files, grid_data(grid))
    return grid.status


def _profiles(asked: str | None, declared: tuple[str, ...]) -> tuple[str, ...]:
    if asked is not None and asked not in declared:
        raise BadInput(f"--profile: {shortened(asked)} is not declared. The profiles are {listed(declared)}.")
    return (asked,) if asked else declared


HELP = "Check every environment that [tool.shardgate] in pyproject.toml declares."
COMMANDS = {"list": list_command, "run": run_command, "show": show_command}
