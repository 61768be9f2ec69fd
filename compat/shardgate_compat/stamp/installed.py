"""Tells when a package has been installed, upgraded or removed, without starting the environment's Python."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from shardgate_compat.stamp.digests import digest_of


def installed_in(folders: Iterable[Path]) -> dict[str, str]:
    """A digest for each of these folders that holds packages."""
    found = {}
    for folder in folders:
        if packages := sorted([*folder.glob("[!~]*.dist-info"), *folder.glob("*.egg-info")]):
            found[str(folder.absolute())] = digest_of(map(_release, packages))
    return found


def have_changed(installed: Mapping[str, str]) -> bool:
    """An environment that has been thrown away, as nox and a pruned cache do, says nothing against a run."""
    return any(installed[folder] != now for folder, now in installed_in(map(Path, installed)).items())


def _release(metadata: Path) -> str:
    """The folder's name has the version, but not the commit of a package that came from git."""
    with contextlib.suppress(OSError):
        return f"{metadata.name} {(metadata / 'direct_url.json').read_bytes()!r}"
    return metadata.name
