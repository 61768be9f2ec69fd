"""``shardgate report``, and the options that ``shardgate gate`` shares with it."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cli import shared
from shardgate_matrix.common.files import require_writable, write_atomic
from shardgate_matrix.common.terminal import emit, progress_line, say
from shardgate_matrix.common.wording import listed

if TYPE_CHECKING:
    from shardgate_matrix.gate.verdict import Verdict

Release = Annotated[
    str | None,
    Argument(metavar="[VERSION]", help="The one to be released. Default: the project's.", show_default=False),
]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Write a page that needs no network.")]
Markdown = Annotated[
    Path | None,
    Option("--markdown", metavar="FILE", help="Write Markdown for a pull request or a job summary."),
]
Junit = Annotated[Path | None, Option("--junit", metavar="FILE", help="Write JUnit XML.")]

STDOUT = Path("-")
_DEFAULT = Path("shardgate-report.html")


def command(
    version: Release = None,
    place: shared.Place = None,
    until: shared.Until = None,
    html: Html = None,
    markdown: Markdown = None,
    junit: Junit = None,
) -> int:
    """Write the gate's verdict on the evidence that there is, and run nothing.

    With no format it writes shardgate-report.html. A FILE of - is stdout. The exit status is 0 whatever
    the verdict: it is `shardgate gate` that blocks.
    """
    files = prepare(html=html or (None if markdown or junit else _DEFAULT), markdown=markdown, junit=junit)
    verdict = verdict_of(place, run=False, version=version, until=until)
    write(verdict, files)
    written = listed(path for path in files.values() if path != STDOUT)
    say(f"{verdict.word}: {verdict.summary}" + (f" Wrote {written}." if written else ""))
    return 0


def prepare(**asked: Path | None) -> dict[str, Path]:
    """The file of each format that has one. A bad one is refused now, and not after the run."""
    files = {name: path for name, path in asked.items() if path is not None}
    owners: dict[str, str] = {}
    for name, path in files.items():
        if path != STDOUT:
            require_writable(path)
        if path.name == "pyproject.toml":
            raise BadInput(f"--{name}: {path} is a project's own file. Name another.")
        if (owner := owners.setdefault(os.path.realpath(path), name)) != name:
            raise BadInput(f"--{owner} and --{name} both name {path}. Give each a file of its own.")
    return files


def verdict_of(place: Path | None, *, run: bool, version: str | None, until: str | None) -> "Verdict":
    from shardgate_matrix.gate.inputs import run_gate
    from shardgate_matrix.project import open_project

    moment = shared.moment_of(until)
    with open_project(place) as project, progress_line() as progress:
        return run_gate(project, run=run, version=version, until=moment, progress=progress)


def write(verdict: "Verdict", files: dict[str, Path]) -> None:
    """No file is lost because another cannot be written."""
    from shardgate_matrix.gate.formats import FORMATS

    errors = []
    for name, path in files.items():
        text = FORMATS[name](verdict)
        try:
            emit(text, sys.stdout) if path == STDOUT else write_atomic(path, text)
        except BadInput as error:
            errors.append(str(error))
    if errors:
        raise BadInput("\n".join(errors))
