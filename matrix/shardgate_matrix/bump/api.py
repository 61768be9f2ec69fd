"""The breaks in a project's public API, found in its source. Nothing is imported."""

from __future__ import annotations

import logging
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import griffe

from shardgate_compat.protocol.wording import some
from shardgate_matrix.bump.breaks import Break, breaks_between
from shardgate_matrix.bump.layout import NOT_SHIPPED, find_packages
from shardgate_matrix.bump.results import CannotCompare
from shardgate_matrix.bump.scripts import removed_entry_points
from shardgate_matrix.bump.settings import BumpSettings
from shardgate_matrix.bump.sources import TESTS, load, loaded_files
from shardgate_matrix.common.git import source_files
from shardgate_matrix.project.manifest import Manifest, read_source

_UNSTABLE = re.compile(r"[\w.]+?\.(alpha|beta|contrib|experimental|internal|labs|prototype|unstable)\b")

# What griffe and the parser have to say of the project's style is not our subject.
logging.getLogger("griffe").setLevel(logging.CRITICAL)


def api_breaks(before: Manifest, now: Manifest, settings: BumpSettings) -> list[str] | None:
    """None if the earlier release had no package, and has lost no command."""
    in_code = _in_packages(before, now, settings)
    found = [*(in_code or ()), *removed_entry_points(before, now, settings)]
    if in_code is None and not found:
        return None
    return sorted({f"{path}: {what}" for path, what in found if not settings.ignores(path)})


def _in_packages(before: Manifest, now: Manifest, settings: BumpSettings) -> list[Break] | None:
    old, new = ({p.stem: p for p in find_packages(manifest, settings.packages)} for manifest in (before, now))
    if not old:
        marks = (file.relative_to(before.folder) for file in source_files(before.folder, "__init__.py"))
        if stray := next((mark for mark in marks if not any(map(NOT_SHIPPED.fullmatch, mark.parts))), None):
            raise CannotCompare(
                f"it is not clear whether {stray.parent} is shipped. If so, name it in `packages`"
            )
        return None
    earlier, later = _sources(old), _sources(new)
    if earlier == later:
        return []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            old_modules = _loaded(before, old, {name for name, _ in earlier.items() - later.items()})
            new_modules = _loaded(now, new, {name for name, _ in later.items() - earlier.items()})
            return list(breaks_between(old_modules, new_modules))
    except (griffe.GriffeError, ImportError, RecursionError) as error:
        raise CannotCompare(f"griffe failed: {str(error).partition(chr(10))[0]}") from None


def _loaded(
    manifest: Manifest, packages: dict[str, Path], changed: set[tuple[str, Path]]
) -> griffe.ModulesCollection:
    """griffe passes over a file that it cannot parse, and all that it defines. Here that is an error."""
    suspects = {packages[package] / name for package, name in changed if not set(TESTS) & set(name.parts)}
    try:
        modules = load(packages)
        suspects -= loaded_files(modules)
    finally:  # Even if griffe fails, this says better why.
        for file in sorted(suspects):
            read_source(manifest.folder, os.path.relpath(file, manifest.folder))
    return modules


def unstable_package(line: str) -> str:
    """The package that a break is in, if its name says that it may change."""
    return found[0] if (found := _UNSTABLE.match(line)) else ""


def grouped(breaks: Sequence[str]) -> list[str]:
    """A line for each class, and one for the rest of each module. Unstable packages come last."""
    groups: dict[str, dict[str, list[str]]] = {}
    for line in sorted(breaks, key=unstable_package):
        path, _, rest = line.partition(": ")
        what, _, parameter = rest.removesuffix(")").partition(" (")
        in_class = re.match(r".*?\.[A-Z]\w*(?=\.)", path)
        owner = in_class[0] if in_class else path.rpartition(".")[0] or path
        member = path[len(owner) + 1 :].removeprefix("__init__")
        name = f"{member}({parameter})" if member and parameter else member or parameter or path
        groups.setdefault(owner, {}).setdefault(what, []).append(name)
    return [
        f"{owner}: " + "; ".join(f"{what}: {some(names)}" for what, names in kinds.items())
        for owner, kinds in groups.items()
    ]


def _sources(packages: dict[str, Path]) -> dict[tuple[str, Path], bytes]:
    return {
        (name, file.relative_to(path)): file.read_bytes()
        for name, path in packages.items()
        for file in (source_files(path, ".py", ".pyi") if path.is_dir() else [path])
        if file.is_file()
    }
