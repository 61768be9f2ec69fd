"""What is installed in an environment that exists: our own, or one that ``--python`` names."""

from __future__ import annotations

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells import survey
from shardgate_matrix.cells.cell import Cell, foreign_variables


@dataclass(frozen=True)
class Installed:
    name: str
    version: str
    #: Its ``.dist-info`` folder.
    metadata: Path


@dataclass(frozen=True)
class Environment:
    python: Path
    version: str
    #: Environments with the same value can share compiled packages.
    abi: str
    #: The installation of Python that it was made from.
    base: str
    packages: dict[str, Installed]

    @property
    def versions(self) -> dict[str, str]:
        return {name: package.version for name, package in self.packages.items()}

    @property
    def sites(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(package.metadata.parent for package in self.packages.values()))


def by_name(rows: list[tuple[str, str, str]]) -> dict[str, Installed]:
    """Index what `survey.distributions` found. Of two copies, the one that would be imported wins."""
    packages: dict[str, Installed] = {}
    for written, version, folder in rows:
        name = canonicalize_name(written)
        packages.setdefault(name, Installed(name, version, Path(folder)))
    return packages


def packages_of(cell: Cell) -> dict[str, Installed]:
    return by_name(survey.distributions([str(site) for site in cell.sites]))


def _environment(python: Path, found: dict[str, Any]) -> Environment:
    return Environment(python, found["version"], found["abi"], found["base"], by_name(found["distributions"]))


def local_environment() -> Environment:
    # `python -m` puts the working directory on our path, but it is not on the worker's.
    paths = [path for path in sys.path if Path(path).absolute() != Path.cwd()]
    return _environment(Path(sys.executable), survey.describe(paths))


def local_versions() -> dict[str, str]:
    """The version of everything that is installed beside shardgate, by normalised name."""
    return local_environment().versions


def environment_of(python: Path) -> Environment:
    """Ask another interpreter what it has."""
    try:
        answer = subprocess.run(
            [python, survey.__file__],
            env=foreign_variables(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
        )
        # A .pth file or sitecustomize may have printed first.
        return _environment(python, json.loads(answer.stdout.splitlines()[-1]))
    except OSError as error:
        raise BadInput(f"--python {python} cannot be run: {error.strerror}.") from None
    except (subprocess.TimeoutExpired, LookupError, TypeError, ValueError):
        raise BadInput(f"--python {python} is not a working Python 3.10 or later.") from None
