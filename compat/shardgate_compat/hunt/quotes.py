"""Copies our own functions and classes into a script, with whatever they refer to."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any


def quote(roots: Iterable[Any]) -> tuple[set[str], list[str]]:
    """The import lines and the definitions that `roots` need, without annotations or any shardgate import."""
    imports: set[str] = set()
    definitions: dict[str, str] = {}

    def visit(name: str, value: Any) -> None:
        if name in definitions:
            return
        if isinstance(value, ModuleType):
            parent, _, last = value.__name__.rpartition(".")
            alias = "" if last == name else f" as {name}"
            imports.add(f"from {parent} import {last}{alias}" if parent else f"import {last}{alias}")
        elif not (inspect.isfunction(value) or inspect.isclass(value)):
            definitions[name] = f"{name} = {value!r}"
        elif not value.__module__.startswith("shardgate_"):
            imports.add(f"from {value.__module__} import {name}")
        else:
            definitions[name] = ""
            tree = _Plain().visit(_definition(value))
            scope = vars(sys.modules[value.__module__])
            for used in dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name)):
                if used in scope:
                    visit(used, scope[used])
            # Last, after what it needs.
            del definitions[name]
            definitions[name] = ast.unparse(ast.fix_missing_locations(tree))

    for root in roots:
        visit(root.__name__, root)
    return imports, list(definitions.values())


def _definition(value: Any) -> ast.stmt:
    """Found by name. Line numbers go stale if the file is edited or upgraded during a long hunt."""
    body = ast.parse(inspect.getsource(sys.modules[value.__module__])).body
    return next(node for node in body if getattr(node, "name", None) == value.__name__)


class _Plain(ast.NodeTransformer):
    """Drops annotations, docstrings, and a shim's bookkeeping: its argument `used`, and the calls of it."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        node.args.args = [argument for argument in node.args.args if argument.arg != "used"]
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return ast.Assign([node.target], self.visit(node.value)) if node.value else None

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        is_noise = isinstance(node.value, ast.Constant) or ast.unparse(node) == "used()"
        return None if is_noise else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        node.args = [argument for argument in node.args if ast.unparse(argument) != "used"]
        return self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        node = super().generic_visit(node)
        if not isinstance(node, ast.Module) and getattr(node, "body", None) == []:
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        return node
