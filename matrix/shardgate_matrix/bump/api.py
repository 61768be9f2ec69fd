"""The breaks in a project's public API, as griffe finds them in the source. Nothing is imported."""

from __future__ import annotations

import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import griffe

from shardgate_matrix.bump.layout import NOT_SHIPPED, find_packages
from shardgate_matrix.bump.results import CannotCompare
from shardgate_matrix.bump.settings import BumpSettings
from shardgate_matrix.common.git import source_files
from shardgate_matrix.common.wording import some
from shardgate_matrix.project.manifest import Manifest, read_source

#: No caller notices an annotation that is gone, and ``__version__`` has a new value in every release.
_HARMLESS = (griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE, griffe.BreakageKind.RETURN_CHANGED_TYPE)
_Modules = dict[str, griffe.Object | griffe.Alias]
_TESTS = ("test", "tests", "conftest")
_UNSTABLE = re.compile(r"[\w.]+?\.(alpha|beta|contrib|experimental|internal|labs|prototype|unstable)\b")

# What griffe and the parser have to say of the project's style is not our subject.
logging.getLogger("griffe").setLevel(logging.CRITICAL)


def api_breaks(before: Manifest, now: Manifest, settings: BumpSettings) -> list[str] | None:
    """None if the earlier release had no package."""
    old, new = ({p.stem: p for p in find_packages(each, settings.packages)} for each in (before, now))
    if not old:
        marks = (file.relative_to(before.folder) for file in source_files(before.folder, "__init__.py"))
        if stray := next((each for each in marks if not any(map(NOT_SHIPPED.fullmatch, each.parts))), None):
            raise CannotCompare(
                f"it is not clear whether {stray.parent} is shipped. If so, name it in `packages`"
            )
        return None
    earlier, later = _sources(old), _sources(new)
    if earlier == later:
        return []
    # griffe passes over a file that it cannot parse, and all that the file defines.
    for manifest, packages, mine, other in ((before, old, earlier, later), (now, new, later, earlier)):
        for (package, name), content in mine.items():
            if other.get((package, name)) != content and not set(_TESTS) & set(name.parts):
                read_source(manifest.folder, os.path.relpath(packages[package] / name, manifest.folder))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = list(_compare(_load(old), _load(new)))
    except (griffe.GriffeError, ImportError, RecursionError) as error:
        raise CannotCompare(f"griffe failed: {str(error).partition(chr(10))[0]}") from None
    return sorted({f"{path}: {what}" for path, what in found if not settings.ignores(path)})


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


def _load(packages: dict[str, Path]) -> _Modules:
    roots = list(dict.fromkeys(path.parent for path in packages.values()))
    loader = griffe.GriffeLoader(search_paths=roots, allow_inspection=False, store_source=False)
    modules = {name: loader.load(name, try_relative_path=False) for name in packages}
    loader.resolve_aliases(implicit=True, external=False)
    for module in modules.values():
        _mark(module, set(packages))
    return modules


def _mark(module: griffe.Object | griffe.Alias, own: set[str]) -> None:
    """Without ``__all__``, griffe takes what an ``__init__.py`` imports for private. Its users do not."""
    offers = module.is_init_module and not module.exports
    for name, member in module.members.items():
        if isinstance(member, griffe.Alias):
            if offers and not name.startswith("_") and member.target_path.partition(".")[0] in own:
                member.public = True
        elif member.is_module and name in _TESTS:
            member.public = False
        elif member.is_module:
            _mark(member, own)


def _compare(old: _Modules, new: _Modules) -> Iterator[tuple[str, str]]:
    for name, module in old.items():
        if name.startswith("_"):
            continue
        if name not in new:
            yield name, "package was removed"
            continue
        for breakage in griffe.find_breaking_changes(module, new[name]):
            if breakage.kind not in _HARMLESS and not _still_inherited(breakage):
                values = (breakage.old_value, breakage.new_value)
                parameter = next((f" ({v.name})" for v in values if isinstance(v, griffe.Parameter)), "")
                yield breakage.obj.path, breakage.kind.value.lower() + parameter


def _still_inherited(breakage: griffe.Breakage) -> bool:
    """Whether a base class only moved further up, behind a new one."""
    new = breakage.obj
    if breakage.kind is not griffe.BreakageKind.CLASS_REMOVED_BASE or not isinstance(new, griffe.Class):
        return False
    ancestors = {getattr(base, "canonical_path", base) for each in (new, *new.mro()) for base in each.bases}
    return all(getattr(base, "canonical_path", base) in ancestors for base in breakage.old_value)
