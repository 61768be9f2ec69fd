"""What a caller of the old API would notice in the new one. Names are followed to what they stand for."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from typing import Any

import griffe

from shardgate_matrix.bump.sources import ancestry, is_unedited, passed_to_base, registered, set_on_instances

#: The path of an object, and what happened to it.
Break = tuple[str, str]

_REMOVED = "public object was removed"
_MOST_HOPS = 8
#: No caller notices an annotation, and griffe compares defaults by how they are spelt.
_NOT_FROM_GRIFFE = (griffe.BreakageKind.RETURN_CHANGED_TYPE, griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT)
_UNRESOLVED = (griffe.AliasResolutionError, griffe.CyclicAliasError, KeyError, ValueError)
_VARIADIC = (griffe.ParameterKind.var_positional, griffe.ParameterKind.var_keyword)
_NO_LITERAL = object()
_ON_THE_CLASS = {"classmethod", "staticmethod"}
_OF_EVERY_OBJECT = vars(object).keys() - {"__init__", "__new__", "__lt__", "__le__", "__gt__", "__ge__"}


def breaks_between(old: griffe.ModulesCollection, new: griffe.ModulesCollection) -> Iterator[Break]:
    seen: set[tuple[str, str]] = set()
    for name, package in old.members.items():
        if name.startswith("_"):
            continue
        if name in new.members:
            yield from _in_object(package, new.members[name], seen)
        else:
            yield name, "package was removed"


def _in_object(old_member: Any, new_member: Any, seen: set[tuple[str, str]]) -> Iterator[Break]:
    old, new = _target(old_member), _target(new_member)
    if old and new and old.kind != new.kind:
        old, new = _named_by(old), _named_by(new)
    if old is None or new is None or (old.path, new.path) in seen:
        return
    seen.add((old.path, new.path))
    if old.kind != new.kind:
        if not (_may_be_callable(old) and _may_be_callable(new) and (old.is_attribute or new.is_attribute)):
            yield new.path, griffe.BreakageKind.OBJECT_CHANGED_KIND.value.lower()
    elif isinstance(old, griffe.Function) and isinstance(new, griffe.Function):
        yield from _in_function(old, new)
    elif not old.is_attribute:
        yield from _in_members(old, new, seen)
    elif "writable" in old.labels and "property" in new.labels and "writable" not in new.labels:
        yield new.path, "property can no longer be set"
    if isinstance(old, griffe.Class) and isinstance(new, griffe.Class):
        yield from _in_bases(old, new)
        yield from _in_new_constructor(old, new)


def _in_members(old: griffe.Object, new: griffe.Object, seen: set[tuple[str, str]]) -> Iterator[Break]:
    members = new.all_members
    missing = {}
    for name in () if is_unedited(old, new) else registered(old):
        if name not in members and not name.startswith("_"):
            missing[name] = f"{old.path}.{name}"
    for name, member in old.all_members.items():
        target = _target(member)
        is_inherited = isinstance(member, griffe.Alias) and member.inherited
        if not member.is_public or (is_inherited and target and not target.is_public):
            continue
        if name in members:
            yield from _in_object(member, members[name], seen)
        elif name == "__init__" and isinstance(target, griffe.Function) and len(target.parameters) == 1:
            continue  # It took nothing but self.
        elif name in _OF_EVERY_OBJECT and old.is_class:
            continue
        else:
            missing[name] = member.path
    attributes = set_on_instances(new) if missing and isinstance(new, griffe.Class) else set()
    for name in missing.keys() - attributes:
        yield missing[name], _REMOVED


def _in_bases(old: griffe.Class, new: griffe.Class) -> Iterator[Break]:
    """A base may move further up, to another module, or behind its old name."""

    def path_now(base: str | griffe.Expr) -> str:
        path = str(getattr(base, "canonical_path", base))
        found = _find(new, path)
        return _named_by(found).path if found else path

    ancestors = {path_now(base) for owner in ancestry(new) for base in owner.bases}
    names = {path.rpartition(".")[2] for path in ancestors}
    for path in map(path_now, old.bases):
        name = path.rpartition(".")[2]
        has_moved = name in names and path.partition(".")[0] in new.modules_collection.members
        if path not in ancestors and path != "object" and not name.startswith("_") and not has_moved:
            yield new.path, "base class was removed"


def _in_new_constructor(old: griffe.Class, new: griffe.Class) -> Iterator[Break]:
    """What it only hands on to a base class from another library was needed before."""
    constructor = _target(new.all_members.get("__init__"))
    if {"__init__", "__new__"} & old.all_members.keys() or not isinstance(constructor, griffe.Function):
        return
    for parameter in list(constructor.parameters)[1:]:
        if parameter.required and parameter.name not in passed_to_base(constructor):
            yield f"{new.path}.__init__", f"parameter was added as required ({parameter.name})"


def _in_function(old: griffe.Function, new: griffe.Function) -> Iterator[Break]:
    if ("async" in old.labels) != ("async" in new.labels):
        yield new.path, "function became async" if "async" in new.labels else "function is no longer async"
    if old.labels & _ON_THE_CLASS and _is_method(new) and not new.labels & _ON_THE_CLASS:
        yield new.path, "method now needs an instance"
    old, new = _as_called(old, new), _as_called(new, old)
    is_alike = _signature(old) == _signature(new)  # As nearly all are, and griffe takes long to say so.
    for breakage in () if is_alike else griffe.find_breaking_changes(_holding(old), _holding(new)):
        if breakage.kind not in _NOT_FROM_GRIFFE:
            values = (breakage.old_value, breakage.new_value)
            name = next((f" ({value.name})" for value in values if isinstance(value, griffe.Parameter)), "")
            yield new.path, breakage.kind.value.lower() + name
    for parameter in old.parameters:
        if parameter.name in new.parameters and _default_differs(old, new, parameter.name):
            yield new.path, f"parameter default was changed ({parameter.name})"


def _signature(function: griffe.Function) -> list[tuple[object, ...]]:
    return [(parameter.name, parameter.kind, parameter.required) for parameter in function.parameters]


def _is_method(function: griffe.Function) -> bool:
    return isinstance(function.parent, griffe.Class)


def _as_called(function: griffe.Function, other: griffe.Function) -> griffe.Function:
    """Without ``self`` or ``cls``, if it and the one that it is compared with are both methods."""
    parameters = list(function.parameters)
    is_bound = _is_method(function) and _is_method(other) and "staticmethod" not in function.labels
    if is_bound and parameters and parameters[0].kind not in _VARIADIC:
        function = copy.copy(function)
        function.parameters = griffe.Parameters(*parameters[1:])
    return function


def _holding(function: griffe.Function) -> griffe.Module:
    """griffe compares signatures only as those of a module's public members."""
    holder = griffe.Module("holder")
    holder.members["function"] = griffe.Alias("function", function, parent=holder)
    holder.members["function"].public = True
    return holder


def _default_differs(old: griffe.Function, new: griffe.Function, name: str) -> bool:
    before, now = old.parameters[name], new.parameters[name]
    is_variadic = before.kind in _VARIADIC or now.kind in _VARIADIC
    if before.default is None or now.default is None or is_variadic:
        return False
    texts = _spelt_out(before.default, old), _spelt_out(now.default, new)
    if texts[0] == texts[1]:
        return False
    first, second = map(_literal, texts)
    if first is not _NO_LITERAL and second is not _NO_LITERAL:
        return bool(first != second)
    return str(before.default) != str(now.default)


def _spelt_out(expression: str | griffe.Expr, owner: griffe.Object, hops: int = 0) -> str:
    """With the value in the place of each of the project's constants."""
    if isinstance(expression, str):
        return expression
    if not isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
        return "".join(_spelt_out(part, owner, hops) for part in expression.iterate(flat=False))
    found = _find(owner, expression.canonical_path)
    if found is None:
        is_dotted = all(part.isidentifier() for part in str(expression).split("."))
        return expression.canonical_path if is_dotted else str(expression)
    # A member of an enum is more than its value, and the version is new in every release.
    is_enum = any(str(base).endswith(("Enum", "Flag")) for base in getattr(found.parent, "bases", ()))
    value = found.value if isinstance(found, griffe.Attribute) else None
    if value is None or is_enum or found.name.strip("_").lower() == "version" or hops == _MOST_HOPS:
        return found.name
    return _spelt_out(value, owner, hops + 1)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        return _NO_LITERAL


def _target(member: griffe.Object | griffe.Alias | None) -> griffe.Object | None:
    """None if it is imported from another library."""
    try:
        return member.final_target if isinstance(member, griffe.Alias) else member
    except _UNRESOLVED:
        return None


def _find(owner: griffe.Object, path: str) -> griffe.Object | None:
    """In the release that `owner` is of."""
    try:
        return _target(owner.modules_collection[path])
    except _UNRESOLVED:
        return None


def _named_by(found: griffe.Object) -> griffe.Object:
    """What `found` stands for after ``old_name = new_name``. Anything else stands for itself."""
    for _ in range(_MOST_HOPS):
        value = found.value if isinstance(found, griffe.Attribute) else None
        if isinstance(value, griffe.ExprName | griffe.ExprAttribute):
            found = _find(found, value.canonical_path) or found
    return found


def _may_be_callable(found: griffe.Object) -> bool:
    """As ``deprecated(new_name)`` is. A literal and a property are not."""
    if isinstance(found, griffe.Attribute):
        kinds = (
            griffe.ExprCall | griffe.ExprLambda | griffe.ExprName | griffe.ExprAttribute | griffe.ExprIfExp
        )
        return isinstance(found.value, kinds)
    return not found.is_module
