"""Poetry's tables of dependencies as standard requirements."""

from __future__ import annotations

import re
from typing import Any

__all__ = ["poetry_lines"]

_BOUND = re.compile(r"([<>=!^~]*)\s*v?([0-9][\w.*+]*)")


def poetry_lines(table: Any, *, optional: bool = False) -> list[str]:
    """A choice of ranges has no standard form, and gives the bare name. A path or a URL is left out."""
    lines = []
    for name, value in table.items() if isinstance(table, dict) else ():
        entry = value if isinstance(value, dict) else {"version": value}
        if name == "python" or "version" not in entry or bool(entry.get("optional")) != optional:
            continue
        constraint = entry["version"]
        is_one_range = isinstance(constraint, str) and "|" not in constraint
        bounds = _BOUND.findall(constraint) if is_one_range else []
        lines.append(name + ",".join(_specifier(sign, version) for sign, version in bounds))
    return lines


def _specifier(sign: str, version: str) -> str:
    if sign not in ("^", "~"):
        return f"{'==' if sign in ('', '=') else sign}{version}"
    numbers = [int(number) for number in re.findall(r"(?:^|\.)([0-9]{1,9})", version)]
    if sign == "~":
        fixed = min(1, len(numbers) - 1)
    else:
        fixed = next((index for index, number in enumerate(numbers) if number), len(numbers) - 1)
    ceiling = [*numbers[:fixed], numbers[fixed] + 1]
    return f">={version},<{'.'.join(map(str, ceiling))}"
