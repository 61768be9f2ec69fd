"""What the readers of every format make: one entry for each package, and of those a lock."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_sdist_filename, parse_wheel_filename

from shardgate_matrix.cells.sources import redact
from shardgate_matrix.cells.wants import Want, parse_wants

MAX_BYTES = 32 << 20
_FOR_GPUS = re.compile(r"nvidia-|.*cuda|.*-cu\d+$|(pytorch-)?triton|flash-?(attn|infer)|xformers|vllm|apex$")
_EXTRA_OR_GROUP = r"""extra ?[=!]= ?(['"]).*?\1|(['"])[\w.-]+\2 (not )?in (extras|dependency_groups)"""
_ALWAYS = "python_version > '0'"


@dataclass(frozen=True, kw_only=True)
class Locked:
    want: Want
    #: As the file has it: a version with its local label, a range, or a URL.
    version: str
    file: Path
    line: int
    #: Whether it is for this platform and Python.
    applies: bool = True
    #: The index that it is locked to, if the file says.
    index: str = ""
    #: What it depends on, and what depends on it, as far as the file says.
    requires: tuple[str, ...] = ()
    required_by: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Lock:
    path: Path
    #: Those that are for this platform and Python, by normalised name.
    packages: dict[str, Locked] = field(default_factory=dict)
    #: The entries that are not in `packages`: for another platform or Python, or overruled by a later one.
    elsewhere: tuple[Locked, ...] = ()
    #: Local folders, and absent archives. None is installed, since its own pins would undo any comparison.
    local: tuple[str, ...] = ()
    #: The files that it includes.
    included: tuple[Path, ...] = ()
    #: The indexes and find-links places that it names for all of its packages.
    indexes: tuple[str, ...] = ()
    #: Whether a resolver wrote it, so that it pins all that its packages require.
    is_complete: bool = False
    #: Where its extras or groups cannot all be had at once, a lock for each choice among them.
    choices: dict[str, Lock] = field(default_factory=dict)


def is_for_gpus(name: str) -> bool:
    return _FOR_GPUS.match(name) is not None


def holds(marker: object, python: str) -> bool:
    """Every extra and group counts, since any of them may hold what training needs."""
    if isinstance(marker, dict):
        return any(holds(of_group, python) for of_group in marker.values())
    values = {"python_full_version": python, "python_version": ".".join(python.split(".")[:2])}
    return Marker(re.sub(_EXTRA_OR_GROUP, _ALWAYS, str(marker or _ALWAYS))).evaluate(values)


def from_requirement(text: str, file: Path, line: int, python: str) -> Locked:
    requirement = Requirement(text)
    applies = holds(requirement.marker, python)
    requirement.marker = None
    version = requirement.url or str(requirement.specifier).removeprefix("==") or "any"
    text = str(requirement)
    if not requirement.url:
        # The build that suits this machine is taken, whichever one the lock has.
        text = re.sub(r"\+[\w.]+", "", text)
    (want,) = parse_wants([text])
    return Locked(want=want, version=redact(version), file=file, line=line, applies=applies)


def archive_of(path: Path) -> tuple[str, str] | None:
    """The package and version, if this is the name of a wheel or a source archive."""
    try:
        parse = parse_wheel_filename if path.suffix == ".whl" else parse_sdist_filename
        name, version, *_ = parse(path.name)
    except ValueError:
        return None
    return name, str(version)


def from_path(path: Path, file: Path, line: int, folder: Path) -> Locked | str:
    """An archive that is there can be installed. Of anything else, only its path from `folder` is kept."""
    place = folder / path
    archive = archive_of(place)
    if archive is None or not place.is_file():
        is_outside = path.is_absolute() and not path.is_relative_to(folder.absolute())
        return str(path) if is_outside else os.path.relpath(place, folder)
    name, version = archive
    (local,) = parse_wants([str(place.absolute())])
    want = Want(f"{name} @ {local.line}", "local", name, SpecifierSet(f"=={version}"), digest=local.digest)
    # An archive may be built again under the same version.
    return Locked(want=want, version=f"{version} (file {local.digest[:8]})", file=file, line=line)


def lock_of(path: Path, entries: Iterable[Locked | str]) -> Lock:
    """A pin says more than a range, two ranges both hold, and of two pins the later counts."""
    packages: dict[str, Locked] = {}
    elsewhere, local = [], []
    for entry in entries:
        if isinstance(entry, str):
            local.append(entry)
            continue
        name = entry.want.name
        earlier = packages.get(name)
        if not entry.applies:
            elsewhere.append(entry)
        elif earlier is None:
            packages[name] = entry
        elif entry.want.kind != "range":
            packages[name] = entry
            if earlier.want.kind != "range" and earlier.version != entry.version:
                elsewhere.append(earlier)
        elif earlier.want.kind == "range":
            packages[name] = _within_both(earlier, entry)
    return Lock(path=path, packages=packages, elsewhere=tuple(elsewhere), local=tuple(local))


def _within_both(first: Locked, second: Locked) -> Locked:
    requirement = Requirement(first.want.line)
    requirement.specifier &= second.want.specifier
    (want,) = parse_wants([str(requirement)])
    return replace(second, want=want, version=str(want.specifier) or "any")
