"""Poetry's way to write requirements, as the standard way."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from packaging.specifiers import Specifier, SpecifierSet

from shardgate_matrix.bump.steps import parse

_BOUND = re.compile(r"([<>=!^~]*)\s*v?([0-9][\w.*]*)")


def poetry_lines(table: dict[str, Any]) -> Iterator[str]:
    """The required dependencies, each with its lowest version and its marker."""
    for name, value in table.items():
        for choice in value if isinstance(value, list) else [value]:
            entry = choice if isinstance(choice, dict) else {"version": choice}
            if name == "python" or entry.get("optional"):
                continue
            # Of several ranges, the lowest is the one that counts.
            line = name + str(min(poetry_ranges(str(entry.get("version", "*"))), key=_floor))
            marker = " and ".join(f"({condition})" for condition in _conditions(entry) if condition)
            yield f"{line}; {marker}" if marker else line


def poetry_ranges(constraint: str) -> list[SpecifierSet]:
    """One for each alternative of a constraint such as ``^1.2 || ~2.0``. Raises `InvalidSpecifier`."""
    choices = [_BOUND.findall(choice) for choice in re.split(r"\|+", constraint)]
    return [SpecifierSet(",".join(_standard(*bound) for bound in bounds)) for bounds in choices]


def _standard(sign: str, text: str) -> str:
    if sign in ("", "="):
        return f"=={text}"
    if sign not in ("^", "~") or not (version := parse(text.removesuffix(".*"))):
        return sign + (text if sign in ("==", "!=") else text.removesuffix(".*"))
    numbers = version.release
    fixed = min(2, len(numbers))
    if sign == "^":  # Up to the first number that is not 0.
        fixed = next((place for place, number in enumerate(numbers, 1) if number), len(numbers))
    ceiling = ".".join(map(str, [*numbers[: fixed - 1], numbers[fixed - 1] + 1]))
    return f">={version},<{ceiling}"


def _floor(allowed: SpecifierSet) -> tuple[int, ...]:
    bounds = [parse(bound.version.removesuffix(".*")) for bound in allowed if bound.operator[0] in ">=~"]
    return max((bound.release for bound in bounds if bound), default=())


def _conditions(entry: dict[str, Any]) -> Iterator[str]:
    yield str(entry.get("markers", ""))
    platforms = re.findall(r"(!=)?\s*(\w+)", str(entry.get("platform", "")))
    yield " or ".join(f'sys_platform {sign or "=="} "{name}"' for sign, name in platforms)
    ranges = poetry_ranges(str(entry.get("python", "*")))
    if all(map(len, ranges)):
        yield " or ".join(" and ".join(map(_on_python, allowed)) for allowed in ranges)


def _on_python(bound: Specifier) -> str:
    variable = "python_full_version" if bound.version.count(".") > 1 else "python_version"
    return f'{variable} {bound.operator} "{bound.version}"'
