"""The versions that a project's built wheels and source archives carry."""

from __future__ import annotations

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import pkginfo
from packaging.utils import canonicalize_name
from packaging.version import Version

from shardgate_matrix.bump.steps import parse
from shardgate_matrix.common.wording import shortened

__all__ = ["built_files", "disagreements"]

_FILE = re.compile(r"([^-]+)-([^-]+)-.*\.whl|(.+)-([0-9][^-]*)\.(?:tar\.gz|zip)")
_DAMAGE = (EOFError, OSError, RuntimeError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def built_files(dist: Path, name: str) -> dict[Path, str]:
    """The project's, each with the version in its name. Without `name`, every one."""
    files = {}
    for file in sorted(dist.glob("*")):
        found = _FILE.fullmatch(file.name)
        if found and (not name or canonicalize_name(found[1] or found[3]) == canonicalize_name(name)):
            files[file] = found[2] or found[4]
    return files


def disagreements(files: dict[Path, str], version: Version) -> Iterator[str]:
    for file, named in files.items():
        if parse(named) != version:
            yield f"{file.name} is named for {named}"
            continue
        try:
            inside = (pkginfo.Wheel if file.suffix == ".whl" else pkginfo.SDist)(str(file)).version
        except (ValueError, *_DAMAGE):
            inside = None
        if inside is None:
            yield f"{file.name} is damaged, or holds no metadata with a version"
        elif parse(inside) != version:
            yield f"{file.name} says {shortened(inside)} inside"
