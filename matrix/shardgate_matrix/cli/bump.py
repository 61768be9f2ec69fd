"""``shardgate bump check``, ``next`` and ``apply``."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardgate_compat.protocol import BadInput, Status
from shardgate_matrix.cli import shared
from shardgate_matrix.common.terminal import say, show, width_of

Place = Annotated[
    Path | None, Option("--project", metavar="PATH", help="The project's folder. Default: the nearest.")
]


def check_command(
    version: Annotated[
        str | None, Argument(metavar="VERSION", help="Default: HEAD's tag, or what the files say.")
    ] = None,
    place: Place = None,
    dist: Annotated[
        Path | None, Option("--dist", metavar="DIR", help="Require built files here. Default: any in dist.")
    ] = None,
    json_file: shared.JsonFile = None,
) -> Status:
    """Check that a version may be released.

    Exit status: 0 all passed, 1 a fault, 2 bad input, 3 something could not be checked.
    """
    from shardgate_matrix.bump.check import check_version
    from shardgate_matrix.bump.display import render_report
    from shardgate_matrix.bump.results import bump_data
    from shardgate_matrix.bump.survey import project_folder

    files = shared.prepare_files(json=json_file)
    report = check_version(project_folder(place), version, dist=dist)
    shared.publish(partial(render_report, report), files, bump_data(report))
    return report.status


def next_command(place: Place = None, json_file: shared.JsonFile = None) -> Status:
    """Print the least release that is allowed. The reasons go to stderr.

    Exit status 3 if something could not be checked.
    """
    from shardgate_matrix.bump.display import render_reasons
    from shardgate_matrix.bump.next import choose
    from shardgate_matrix.bump.results import BumpReport, bump_data
    from shardgate_matrix.bump.survey import project_folder, survey_project

    files = shared.prepare_files(json=json_file)
    survey = survey_project(project_folder(place))
    choice = choose(survey)
    version, last = str(choice.version or ""), str(choice.base.last.version) if choice.base else ""
    report = BumpReport(survey.manifest.name, version, last, survey.history.commit, choice.reasons)
    shared.publish(lambda _: [[(version, "")]] if version else [], files, bump_data(report))
    show(render_reasons(choice.reasons, width_of(sys.stderr)), sys.stderr)
    return report.status


def apply_command(
    version: Annotated[
        str | None,
        Argument(metavar="VERSION", help="Default: the next release or, on a tagged commit, as --dev."),
    ] = None,
    dev: Annotated[bool, Option("--dev", help="Write the next development version.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the changes, and write nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Write VERSION even if it is not allowed.")] = False,
    place: Place = None,
) -> Status:
    """Write a version into every place that states it. Nothing is committed or tagged.

    Exit status: 0 done, 1 the version is not allowed, 2 bad input, 3 no version can be chosen.
    """
    from packaging.version import Version

    from shardgate_compat.protocol.wording import counted
    from shardgate_matrix.bump.apply import find_target, plan_edits, write_edits
    from shardgate_matrix.bump.display import render_results
    from shardgate_matrix.bump.survey import project_folder, survey_project

    if dev and version is not None:
        raise BadInput("--dev chooses the version. Leave out one of the two.")
    if force and version is None:
        raise BadInput("--force goes with a VERSION.")
    survey = survey_project(project_folder(place))
    target = find_target(survey, version, dev)
    show(render_results(target.objections, width_of(sys.stderr)), sys.stderr)
    if not target.text:
        say("Nothing was written. Fix that, or name the version: `shardgate bump apply VERSION`.")
        return "unchecked"
    if not force and any(result.status == "fault" for result in target.objections):
        say(f"Nothing was written. --force writes {target.text} all the same.")
        return "fault"
    stale = [place for place in survey.stated.places if place.text != target.text]
    edits = plan_edits(survey.manifest.folder, stale, target.text)
    if not dry_run:
        write_edits(edits)
    done = f"{'Would change' if dry_run else 'Changed'} {counted(len(edits), 'file')}."
    if survey.stated.from_git and not edits:
        tag = survey.tag_for(Version(target.text))
        done = f"The version comes from git, so there is nothing to write. To release it, tag {tag}."
    lines = [
        *(f"{place}: {place.text} -> {target.text}" for place in stale),
        f"{target.text}, {target.why}. {done}",
    ]
    show(([(line, "")] for line in lines), sys.stdout)
    return "pass"


HELP = "Check, choose or write the version of a Python project."
COMMANDS = {"check": check_command, "next": next_command, "apply": apply_command}
