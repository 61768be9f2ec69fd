"""``shardgate validate``."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from shardgate_compat.protocol import BadInput
from shardgate_matrix.common.terminal import say


def command(
    files: Annotated[
        list[Path] | None,
        Argument(metavar="FILE..", help="Configs, or a pyproject.toml. Default: the nearest pyproject.toml."),
    ] = None,
) -> int:
    """Find mistakes in configs and in [tool.shardgate] at once, without running anything.

    Exit status: 0 valid, perhaps with warnings, 2 not valid.
    """
    status = 0
    for file in files or [None]:  # type: ignore[list-item]
        try:
            for warning in _warnings(file):
                say(f"warning: {warning}")
        except BadInput as error:
            say(str(error))
            status = 2
    return status


def _warnings(file: Path | None) -> tuple[str, ...]:
    from shardgate_matrix.audit.settings import read_settings as read_audit
    from shardgate_matrix.bump.settings import read_settings as read_bump
    from shardgate_matrix.config import load_config
    from shardgate_matrix.gate.policy import read_policy
    from shardgate_matrix.project import open_project

    if file and file.name != "pyproject.toml":
        return load_config(file).warnings
    with open_project(file) as project:
        read_audit(project)
        read_bump(project.document)
        read_policy(project.document)
    return tuple(warning for request in project.requests for warning in request.config.warnings)
