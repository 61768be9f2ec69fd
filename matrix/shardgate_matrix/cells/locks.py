"""The versions in a lock file: ``uv.lock``, ``pylock.toml``, ``poetry.lock`` or a requirements file."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_matrix.cells.sources import redact
from shardgate_matrix.cells.wants import Want, parse_wants
from shardgate_matrix.common.files import read_text
from shardgate_matrix.common.wording import shortened

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = ["Lock", "Locked", "is_for_gpus", "read_lock"]

MAX_BYTES = 32 << 20
_MAX_FILES = 50
_FOR_GPUS = re.compile(r"nvidia-|.*cuda|.*-cu\d+$|(pytorch-)?triton|flash-?(attn|infer)|xformers|vllm|apex$")
#: A URL with no name before it has one after ``#egg=``, in its wheel's name, or in its repository's.
_NAME_IN_URL = re.compile(
    r"^.*egg=([\w.-]+)|^.*/(\w+)-[^/]*\.whl|^git\+\w+://[^/]+/[^@#]*?([\w-]+)(?:\.git)?(?:[@#]|$)"
)


@dataclass(frozen=True)
class Locked:
    want: Want
    #: As the file has it: a version with its local label, a range, or a URL.
    version: str
    file: Path
    line: int
    #: What it depends on, and what depends on it, as far as the file says.
    requires: tuple[str, ...] = ()
    required_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lock:
    path: Path
    #: Those that are for this platform and Python, by normalised name.
    packages: dict[str, Locked] = field(default_factory=dict)
    #: Local folders and archives. They are not installed, since their own pins would undo any comparison.
    local: tuple[str, ...] = ()


def is_for_gpus(name: str) -> bool:
    return _FOR_GPUS.match(name) is not None


def read_lock(path: Path, python: str, text_of: Callable[[Path], str] | None = None) -> Lock:
    """`python` is the version that markers are held against. `text_of` may give another commit's files."""
    text_of = text_of or (lambda file: read_text(file, limit=MAX_BYTES))
    is_toml = path.suffix in (".lock", ".toml") and not path.name.startswith("requirements")
    packages: dict[str, Locked] = {}
    local = []
    for entry in _tables(path, text_of(path), python) if is_toml else _lines(path, text_of, python):
        if isinstance(entry, str):
            local.append(entry)
        # A pin says more than a range. Of two pins, for extras that exclude each other, the later counts.
        elif entry.want.kind != "range" or entry.want.name not in packages:
            packages[entry.want.name] = entry
    return Lock(path, packages, tuple(local))


def _locked(requirement: Requirement, file: Path, line: int) -> Locked:
    version = requirement.url or str(requirement.specifier).removeprefix("==") or "any"
    requirement.marker = None
    # The build that suits this machine is taken, whichever one the lock has.
    text = str(requirement) if requirement.url else re.sub(r"\+[\w.]+", "", str(requirement))
    return Locked(parse_wants([text])[0], redact(version), file, line)


def _holds(marker: object, python: str) -> bool:
    """Every extra and group counts, since any of them may hold what training needs."""
    if isinstance(marker, list | dict):
        markers = marker.values() if isinstance(marker, dict) else marker
        return any(_holds(each, python) for each in markers)
    values = {"python_full_version": python, "python_version": ".".join(python.split(".")[:2])}
    anything = "python_version > '0'"
    optional = r"""extra ?[=!]= ?(['"]).*?\1|(['"])[\w.-]+\2 (not )?in (extras|dependency_groups)"""
    return Marker(re.sub(optional, anything, str(marker or anything))).evaluate(values)


def _lines(path: Path, text_of: Callable[[Path], str], python: str) -> Iterator[Locked | str]:
    files = [path]
    for file in files:  # It grows.
        if len(files) > _MAX_FILES:
            raise BadInput(f"{path}: includes more than {_MAX_FILES} files.")
        lines = text_of(file).splitlines()
        for number, written in enumerate(lines, 1):
            text = re.split(r"(?:^|\s)#|\s--(?!req|cons)|\\$", written)[0].strip()
            if included := re.fullmatch(r"(?:-[rc]|--requirement|--constraint)[ =]*(.+)", text):
                files += {Path(os.path.normpath(file.parent / included[1]))} - set(files)
                continue
            text = re.sub(r"^(-e|--editable)[ =]*", "", text)
            if re.match(r"(\w+\+\w+|https?)://", text) and (name := _NAME_IN_URL.search(text)):
                text = f"{name[name.lastindex or 0]} @ {re.sub('#egg=[^&]*$', '', text)}"
            if re.match(r"[./~]|file:|[\w.-]+ ?@ ?file:|[^@;]*\.whl$|[\w+]+://|[\w-]+/", text):
                yield redact(text)
            elif text and not text.startswith("-"):
                try:
                    requirement = Requirement(text)
                    if _holds(requirement.marker, python):
                        yield replace(_locked(requirement, file, number), required_by=_via(lines, number))
                except (InvalidRequirement, BadInput):
                    problem = "is not a requirement, such as transformers==5.5.4"
                    raise BadInput(f"{file}:{number}: {shortened(redact(text))} {problem}.") from None


def _via(lines: list[str], number: int) -> tuple[str, ...]:
    """The packages in the comments that pip-compile and uv write below a requirement."""
    below = re.match(r"(\s.*\n)*", "\n".join(lines[number : number + 400]) + "\n")
    assert below
    return tuple(map(canonicalize_name, re.findall(r"(?m)^\s+#(?: via|  ) ([\w.-]+)$", below[0])))


def _tables(path: Path, text: str, python: str) -> list[Locked | str]:
    try:
        data = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path}: is not valid TOML: {error}") from None
    if not data.keys() & {"package", "packages", "lock-version", "requires-python", "metadata"}:
        raise BadInput(f"{path}: is not a uv.lock, a pylock.toml, a poetry.lock or a requirements file.")
    # Each table's version stands two lines below its head, and that is the line that a pull request changes.
    heads = [n + 2 for n, line in enumerate(text.splitlines(), 1) if re.match(r"\[\[packages?\]\]", line)]
    try:
        tables = data.get("package", data.get("packages", []))
        edges = [edge for table in tables for edge in table.get("dependencies", ()) if isinstance(edge, dict)]
        # uv says on each edge which platforms it is for.
        elsewhere = {edge["name"] for edge in edges}
        elsewhere -= {edge["name"] for edge in edges if _holds(edge.get("marker"), python)}
        return [
            _package(table, path, heads[index] if index < len(heads) else 1)
            for index, table in enumerate(tables)
            if table["name"] not in elsewhere
            if all(_holds(table.get(key), python) for key in ("marker", "markers", "resolution-markers"))
        ]
    except (AttributeError, BadInput, KeyError, TypeError, ValueError) as error:
        said = shortened(redact(f"{type(error).__name__}: {error}"), 160)
        raise BadInput(f"{path}: has a package that cannot be read ({said}). Lock it again.") from None


def _package(table: dict[str, Any], path: Path, line: int) -> Locked | str:
    name = str(table["name"])
    source = table.get("source") or table.get("vcs") or table.get("archive") or {}
    kind = source.get("type")
    if {"editable", "virtual", "directory", "path"} & {*source, *table} or kind in ("directory", "file"):
        return name
    if "git" in source:
        address, _, commit = source["git"].partition("#")
        folder = re.search(r"subdirectory=[^&]+", address)
        pin = f" @ git+{address.partition('?')[0]}@{commit}" + (f"#{folder[0]}" if folder else "")
    elif kind == "git":
        pin = f" @ git+{source['url']}@{source.get('commit-id') or source['resolved_reference']}"
        pin += f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
    elif "url" in source and kind != "legacy" and not ("version" in table and name.startswith("torch")):
        pin = f" @ {source['url']}"
    else:
        pin = f"=={table['version']}"
    requires = (each["name"] if isinstance(each, dict) else each for each in table.get("dependencies", ()))
    return replace(
        _locked(Requirement(name + pin), path, line), requires=tuple(map(canonicalize_name, requires))
    )
