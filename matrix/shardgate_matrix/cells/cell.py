"""What a cell is."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path


class CellUnavailable(Exception):
    """The versions asked for cannot be resolved or built. Whatever needed them is unchecked."""


@dataclass(frozen=True)
class Cell:
    python: Path
    #: Everything that is installed, by normalised distribution name.
    versions: dict[str, str]
    #: Sentences to show, such as which local versions had to move.
    notes: tuple[str, ...] = ()
    #: Whether this is the environment that shardgate runs in, of which ``PYTHONPATH`` is a part.
    local: bool = False
    #: Whether shardgate built it, and so chose its versions.
    is_built: bool = False
    #: The folders in which its packages' metadata lies.
    sites: tuple[Path, ...] = ()
    #: If it was built, those of the environment whose versions it kept.
    baseline_sites: tuple[Path, ...] = ()


def foreign_variables() -> dict[str, str]:
    """Our environment variables, less those that would lead another interpreter to our packages."""
    leaks = ("PYTHONPATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV")
    return {name: value for name, value in os.environ.items() if name not in leaks}
