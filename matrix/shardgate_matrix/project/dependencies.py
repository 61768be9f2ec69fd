"""The ranges that a project declares for its own dependencies, wherever it keeps them."""

from __future__ import annotations

import ast
import configparser
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from shardgate_compat.protocol import BadInput
from shardgate_matrix.common.files import read_text
from shardgate_matrix.config.document import Document

__all__ = ["INCLUDED", "declared_range", "project_requirements"]

_MAX_BYTES = 1 << 20
#: The files that a requirements file names.
INCLUDED = re.compile(r"(?m)^(?:-r|--requirement)[ =]*(\S+)")


def project_requirements(pyproject: Document) -> dict[str, tuple[Requirement, ...]]:
    """By package, from the first place that names it. The working directory is the project's."""
    found: dict[str, tuple[Requirement, ...]] = {}
    for lines in _places(pyproject):
        here: dict[str, tuple[Requirement, ...]] = {}
        for line in lines if isinstance(lines, list) else ():
            # Options, comments and hashes, as a requirements file has them.
            with contextlib.suppress(InvalidRequirement):
                requirement = Requirement(re.split(r"\s#|\s--|\\", str(line))[0].strip())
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
    """What the project cannot run without comes before what is optional."""
    yield pyproject.get("project", "dependencies")
    yield _setup_cfg()
    yield _setup_py()
    yield _requirements_file(Path("requirements.txt"))
    for key in (("project", "optional-dependencies"), ("dependency-groups",)):
        if isinstance(groups := pyproject.get(*key), dict):
            yield from groups.values()
    for file in sorted([*Path().glob("requirements?*.txt"), *Path().glob("requirements/*.txt")]):
        yield _requirements_file(file)
    yield from ([text] for text in _ranges_in_setup_py())


def _requirements_file(file: Path) -> list[str]:
    """With the lines of the files that it includes itself."""
    text = _text(file)
    included = (_text(file.parent / name) for name in INCLUDED.findall(text))
    return "\n".join([text, *included]).splitlines()


def _text(file: Path) -> str:
    try:
        return read_text(file, limit=_MAX_BYTES)
    except BadInput:
        return ""


def _setup_cfg() -> list[str]:
    parser = configparser.RawConfigParser()
    with contextlib.suppress(configparser.Error):
        parser.read_string(_text(Path("setup.cfg")))
    return parser.get("options", "install_requires", fallback="").splitlines()


def _setup_py() -> Any:
    """The file is never run, so only a list that is written out is found."""
    with contextlib.suppress(RecursionError, SyntaxError, TypeError, ValueError):
        for node in ast.walk(ast.parse(_text(Path("setup.py")))):
            if isinstance(node, ast.keyword) and node.arg == "install_requires":
                return ast.literal_eval(node.value)
    return None


def _ranges_in_setup_py() -> list[str]:
    """Where it computes its lists, the ranges are still written somewhere in it."""
    return re.findall(
        r"""["']([A-Za-z][\w.-]*(?:\[[\w,-]*\])? ?[<>=~!]=[^"'\n]+)["']""", _text(Path("setup.py"))
    )
