"""Reads a requirements file, as people write one and as uv prints its answers."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_compat.protocol.wording import shortened
from shardgate_matrix.cells.locks.entries import (
    MAX_BYTES,
    Lock,
    Locked,
    from_path,
    from_requirement,
    holds,
    lock_of,
)
from shardgate_matrix.cells.sources import local_path, redact
from shardgate_matrix.common.files import read_text

_MAX_FILES = 50
_INCLUDE = re.compile(r"(?:-[rc]|--requirements?|--constraints?)[ =]*(.+)")
_INDEX = re.compile(r"(?:^|\s)(?:-[if]|--(?:extra-)?index-url|--find-links)[ =]*(\S+)")
_PATH = re.compile(
    r"(?:[\w.-]+(?:\[.*?\])? ?@ ?)?((?:[./~]|file:|[\w-]+/|[^@;:]*\.(?:whl|tar\.gz|zip)\b)[^;]*)(?:;(.*))?"
)
#: A URL with no name before it has one after ``#egg=``, in its wheel's name, or in its repository's.
_NAME_IN_URL = re.compile(
    r"^.*egg=([\w.-]+)|^.*/(\w+)-[^/]*\.whl|^git\+\w+://[^/]+/[^@#]*?([\w-]+)(?:\.git)?(?:[@#]|$)"
)


def read_requirements(path: Path, python: str, folder: Path) -> Lock:
    files = [path]
    entries: list[Locked | str] = []
    indexes: list[str] = []
    for file in files:  # It grows.
        if len(files) > _MAX_FILES:
            raise BadInput(f"{path}: includes more than {_MAX_FILES} files.")
        text = read_text(folder / file, limit=MAX_BYTES)
        entries += entries_in(text, file, python, folder)
        for name in includes_in(text):
            if "://" in name:
                entries.append(redact(name))
            else:
                files += {Path(os.path.normpath(file.parent / name))} - set(files)
        for _, line, _ in _statements(text):
            if line.startswith("-"):
                indexes += map(redact, _INDEX.findall(line))
    lock = lock_of(path, entries)
    is_annotated = any(entry.required_by for entry in lock.packages.values())
    is_pinned = all(entry.want.kind != "range" for entry in lock.packages.values())
    return replace(
        lock, included=tuple(files[1:]), indexes=tuple(indexes), is_complete=is_annotated and is_pinned
    )


def entries_in(text: str, file: Path, python: str, folder: Path) -> Iterator[Locked | str]:
    for number, line, required_by in _statements(text):
        line = re.sub(r"^(-e|--editable)[ =]*", "", line)
        if line.startswith("-"):
            continue
        entry = entry_of(_without_options(line), file, number, python, folder)
        yield entry if isinstance(entry, str) else replace(entry, required_by=required_by)


def requirements_in(text: str) -> list[str]:
    """As they are written, without comments, options and hashes."""
    return [_without_options(line) for _, line, _ in _statements(text) if not line.startswith("-")]


def includes_in(text: str, *, constraints: bool = True) -> Iterator[str]:
    """The paths and URLs of the files that it takes in."""
    for _, line, _ in _statements(text):
        if (included := _INCLUDE.fullmatch(line)) and (constraints or line.lstrip("-").startswith("r")):
            yield included[1]


def _without_options(line: str) -> str:
    return re.split(r"\s--", line)[0].strip()


def entry_of(written: str, file: Path, number: int, python: str, folder: Path) -> Locked | str:
    """Of one requirement, URL or path."""
    try:
        if local := _PATH.fullmatch(written):
            place = re.sub(r"\[.*\]$|#.*", "", local[1].strip())
            entry = from_path(local_path(place) or Path(place), file, number, folder)
            return entry if isinstance(entry, str) else replace(entry, applies=holds(local[2], python))
        if re.match(r"[\w+]+://", written):
            name = _NAME_IN_URL.search(written)
            if name is None:
                return redact(written)
            text = f"{name[name.lastindex or 0]} @ {re.sub('#egg=[^&]*$', '', written)}"
        elif "://" in written:
            text = written  # Its variables may hold a login, and uv fills them in.
        else:
            text = os.path.expandvars(written)
        return from_requirement(text, file, number, python)
    except (BadInput, ValueError):
        problem = "is not a requirement, such as transformers==5.5.4"
        raise BadInput(f"{file}:{number}: {shortened(redact(written))} {problem}.") from None


def _statements(text: str) -> Iterator[tuple[int, str, tuple[str, ...]]]:
    """The number of each line, its text, and the packages in the ``# via`` comments that stand below it."""
    number, text = 1, "\n".join(line.rstrip() for line in text.split("\n"))
    for found in re.finditer(r"((?:(?!\s*#).*\\\n)*.*)\n((?:[ \t]+#.*\n)*)", text + "\n"):
        line = re.split(r"(?:^|\s)#", found[1].replace("\\\n", ""))[0].strip()
        if line:
            names = re.findall(r"(?m)^\s+#(?: via|  ) ([\w.-]+)$", found[2])
            yield number, line, tuple(map(canonicalize_name, names))
        number += found[0].count("\n")
