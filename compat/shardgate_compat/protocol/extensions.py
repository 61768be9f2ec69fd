"""Subjects and checks that other packages add through entry points. Imports no torch.

See docs/reference/api.md.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from shardgate_compat.protocol import BadInput

SUBJECT_GROUP, CHECK_GROUP = "shardgate.subjects", "shardgate.checks"

T = TypeVar("T")


def declared() -> list[EntryPoint]:
    return [point for group in (SUBJECT_GROUP, CHECK_GROUP) for point in entry_points(group=group)]


def added(
    group: str, kind: type[T], taken: Collection[str], bases: Mapping[str, T] | None = None
) -> dict[str, T]:
    """The entries of this group. Each entry point names a dict with the fields of the dataclass `kind`.

    It is a dict, so that the declaring module need not import the catalog that is loading it. With
    ``like``, which names one of `bases`, it has that entry's fields wherever it gives none.
    """
    found: dict[str, T] = {}
    for point in entry_points(group=group):
        try:
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", point.name):
                raise ValueError("a name has only lower-case letters, digits, - and _")
            if point.name in (*taken, *found, "all", "config"):
                raise ValueError("that name is taken")
            found[point.name] = kind(**_fields(point.load(), kind, bases or {}))
        except Exception as error:
            owner = point.dist.name if point.dist else "its package"
            why = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise BadInput(
                f"The entry point {point.name} = {point.value} in [{group}] of {owner} is broken: {why}. "
                f"Fix or uninstall {owner}."
            ) from None
    return found


def _fields(given: object, kind: Any, bases: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise ValueError(f"it is a {type(given).__name__}, and must be a dict")
    known = {field.name: field for field in dataclasses.fields(kind)}
    if bases and "like" in given:
        if given["like"] not in list(bases):
            raise ValueError(f"'like' is {given['like']!r}, and must be {' or '.join(bases)}")
        base = vars(bases[given["like"]])
        given = {**{name: base[name] for name in base.keys() - {"summary", "module"}}, **given}
        if not _misfit(given["packages"], "tuple"):
            given["packages"] = tuple(dict.fromkeys((*base["packages"], *given["packages"])))
    for name, field in known.items():
        if name not in given and field.default is dataclasses.MISSING:
            raise ValueError(f"it has no {name!r}")
    for name, value in given.items():
        if name not in known:
            raise ValueError(f"{name!r} is not one of {', '.join(known)}")
        if wanted := _misfit(value, str(known[name].type)):
            raise ValueError(f"{name!r} is {value!r}, and must be {wanted}")
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def _misfit(value: object, annotation: str) -> str:
    """What a field with this annotation must be, if `value` is not that."""
    if annotation.startswith("tuple"):
        names = isinstance(value, (list, tuple)) and all(isinstance(item, str) for item in value)
        if "Backend" not in annotation:
            return "" if names else "a list of names"
        fits = names and value and set(value) <= {"ddp", "deepspeed", "fsdp"}  # type: ignore[call-overload]
        return "" if fits else "a list of ddp, deepspeed or fsdp"
    if annotation.startswith("Callable"):
        return "" if callable(value) else "a function"
    return (
        "" if annotation not in ("str", "bool") or type(value).__name__ == annotation else f"a {annotation}"
    )
