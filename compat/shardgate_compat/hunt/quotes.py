"""Copies our own functions and classes into a script, with whatever they refer to."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

_OURS = "shardgate_compat."


def quote(roots: Iterable[Any], stand_ins: Mapping[str, Any]) -> tuple[set[str], list[str]]:
    """The import lines and the definitions that `roots` need, without annotations or any import of ours.

    `stand_ins` has what to use in place of a name, as the code spells it, or None to drop each call of it.
    """
    imports: set[str] = set()
    definitions: dict[str, str] = {}
    met: dict[str, Any] = {}

    def visit(name: str, value: Any) -> None:
        if name in met:
            assert met[name] == value, f"Two things in one script are called {name}."
            return
        met[name] = value
        if isinstance(value, ModuleType):
            parent, _, last = value.__name__.rpartition(".")
            alias = "" if last == name else f" as {name}"
            imports.add(f"from {parent} import {last}{alias}" if parent else f"import {last}{alias}")
        elif not (inspect.isfunction(value) or inspect.isclass(value)):
            definitions[name] = f"{name} = {value!r}"
        elif value.__module__.startswith(_OURS):
            plain = _Plain(vars(sys.modules[value.__module__]), stand_ins)
            tree = plain.visit(_definition(value))
            for used in plain.needs.items():
                visit(*used)
            definitions[name] = ast.unparse(ast.fix_missing_locations(tree))
        elif value.__module__ != "builtins":
            imports.add(f"from {value.__module__} import {name}")

    for root in roots:
        visit(root.__name__, root)
    return imports, list(definitions.values())


def _definition(value: Any) -> ast.stmt:
    """Found by name. Line numbers go stale if the file is edited or upgraded during a long hunt."""
    body = ast.parse(inspect.getsource(sys.modules[value.__module__])).body
    return next(node for node in body if getattr(node, "name", None) == value.__name__)


class _Plain(ast.NodeTransformer):
    """Drops annotations and a shim's argument `used`, puts in the stand-ins, and lists the globals needed."""

    def __init__(self, scope: Mapping[str, Any], stand_ins: Mapping[str, Any]) -> None:
        self._scope, self._stand_ins = scope, stand_ins
        self.needs: dict[str, Any] = {}

    def _need(self, name: str, value: Any) -> ast.AST:
        self.needs[name] = value
        return ast.Name(name)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if stand_in := self._stand_ins.get(node.id):
            return self._need(stand_in.__name__, stand_in)
        if node.id in self._scope and isinstance(node.ctx, ast.Load):
            return self._need(node.id, self._scope[node.id])
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if stand_in := self._stand_ins.get(ast.unparse(node)):
            return self._need(stand_in.__name__, stand_in)
        owner = self._scope.get(ast.unparse(node.value))
        if isinstance(owner, ModuleType) and owner.__name__.startswith(_OURS):
            return self._need(node.attr, getattr(owner, node.attr))
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        node.args.args = [argument for argument in node.args.args if argument.arg != "used"]
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value:
            return ast.Assign([node.target], self.visit(node.value))
        return ast.AnnAssign(node.target, ast.Name("object"), simple=1)  # A dataclass needs its fields.

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        called = ast.unparse(node.value.func) if isinstance(node.value, ast.Call) else ""
        return None if self._stand_ins.get(called, called) is None else self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        node = super().generic_visit(node)
        if getattr(node, "body", None) == []:
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        return node
