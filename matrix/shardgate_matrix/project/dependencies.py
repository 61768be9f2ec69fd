"""The ranges that a project declares for its own dependencies, wherever it keeps them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_matrix.common.wording import shortened
from shardgate_matrix.config.document import Document
from shardgate_matrix.project.manifest import read_manifest, strings, text_of

__all__ = ["cleaned", "declared_range", "project_requirements", "requirement_lines"]

_MAX_FILES = 50
_QUOTED_RANGE = re.compile(r"""["']([A-Za-z][\w.-]*(?:\[[\w,-]*\])? ?[<>=~!]=[^"'\n]+)["']""")


def project_requirements(pyproject: Document) -> dict[str, tuple[Requirement, ...]]:
    """By package, from the first place that names it. The working directory is the project's."""
    found: dict[str, tuple[Requirement, ...]] = {}
    for lines in _places(pyproject):
        here: dict[str, tuple[Requirement, ...]] = {}
        for line in cleaned(strings(lines)):
            with contextlib.suppress(InvalidRequirement):
                requirement = Requirement(line)
                name = canonicalize_name(requirement.name)
                here[name] = (*here.get(name, ()), requirement)
        found = {**here, **found}
    return found


def declared_range(requirements: tuple[Requirement, ...], python: str) -> SpecifierSet:
    """What those of the requirements allow whose markers hold on Python X.Y."""
    values = {"python_version": python, "python_full_version": f"{python}.99", "extra": ""}
    holding = (each for each in requirements if each.marker is None or each.marker.evaluate(values))
    return SpecifierSet(",".join(str(each.specifier) for each in holding))


def _places(pyproject: Document) -> Iterator[Any]:
    """What the project cannot run without comes before what is optional. A broken file is passed over."""
    yield pyproject.get("project", "dependencies")
    script = ""
    with contextlib.suppress(BadInput):
        manifest = read_manifest(Path())
        script = manifest.setup_py.text
        yield manifest.option("options", "install_requires").splitlines()
        yield manifest.literal("install_requires")
    yield _lines(Path("requirements.txt"))
    for key in (("project", "optional-dependencies"), ("dependency-groups",)):
        if isinstance(groups := pyproject.get(*key), dict):
            yield from groups.values()
    yield from map(_lines, sorted([*Path().glob("requirements?*.txt"), *Path().glob("requirements/*.txt")]))
    # Where setup.py computes its lists, the ranges are still written somewhere in it.
    yield from ([text] for text in _QUOTED_RANGE.findall(script))


def _lines(file: Path) -> list[str]:
    lines: list[str] = []
    with contextlib.suppress(BadInput):
        lines.extend(requirement_lines([file]))
    return lines


def requirement_lines(files: list[Path]) -> Iterator[str]:
    """Of requirements files, and of those that they include."""
    for file in files:  # It grows.
        if not file.is_file() or len(files) > _MAX_FILES:
            raise BadInput(f"{shortened(file.name)} is missing, or includes itself")
        text = text_of(file)
        files += (file.parent / name for name in re.findall(r"(?m)^(?:-r|--requirement)[ =]*(\S+)", text))
        yield from cleaned(text.splitlines())


def cleaned(lines: Iterable[str]) -> list[str]:
    """Without comments, options and hashes."""
    bare = (re.split(r"(?:^|\s)(?:#|--)|\\", line)[0].strip() for line in lines)
    return [line for line in bare if line and not line.startswith("-")]
