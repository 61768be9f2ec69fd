"""The text that an expression in a project's source stands for, followed through its own imports."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardgate_matrix.project.manifest import PythonFile, read_source

_MOST_HOPS = 8
_FIELD = re.compile(r"%[sd]|\{\d*\}")


@dataclass(frozen=True)
class Module:
    folder: Path
    #: The folders that a dotted name may start from.
    roots: Sequence[Path]
    #: From `folder`.
    name: str
    source: PythonFile
    #: How many names were followed to get here. Names can go in circles.
    hops: int = 0

    def origin(self, node: ast.expr) -> tuple[Module, ast.expr]:
        """Where a name or a dotted name gets its value. Anything else is its own origin."""
        first, *rest = ast.unparse(node).split(".")
        if not isinstance(node, ast.Name | ast.Attribute) or self.hops == _MOST_HOPS:
            return self, node
        if not rest and (value := self.source.assigned(first)):
            return replace(self, hops=self.hops + 1).origin(value)
        starts, path = self._import_of(first)
        *modules, variable = [*path, *rest]
        for folder in (start.joinpath(*modules) for start in starts):
            for file in (folder / "__init__.py", folder.parent / f"{folder.name}.py"):
                if file.is_file():
                    name = os.path.relpath(file, self.folder)
                    other = Module(
                        self.folder, self.roots, name, read_source(self.folder, name), self.hops + 1
                    )
                    return other.origin(ast.Name(variable))
        return self, node

    def _import_of(self, name: str) -> tuple[Sequence[Path], list[str]]:
        """The folders that its import starts from, and the dotted name from there."""
        statements = list(self.source.tree.body)
        statements += [inner for node in statements if isinstance(node, ast.Try) for inner in node.body]
        for node in reversed(statements):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if (alias.asname or alias.name.partition(".")[0]) != name:
                    continue
                if not isinstance(node, ast.ImportFrom):
                    return self.roots, alias.name.split(".") if alias.asname else [name]
                path = [*filter(None, (node.module or "").split(".")), alias.name]
                above = (self.folder / self.name).parents
                return above[node.level - 1 : node.level] if node.level else self.roots, path
        return (), [name]

    def text(self, written: ast.expr) -> str | None:
        """None unless it is a constant, or is put together from constants."""
        module, node = self.origin(written)
        match node:
            case ast.Constant(value=str() | int() as value):
                return str(value)
            case ast.FormattedValue(value=inner, format_spec=None) | ast.Call(ast.Name("str"), [inner]):
                return module.text(inner)
            case ast.JoinedStr(parts):
                return module._joined("", parts)
            case ast.BinOp(left, ast.Add(), right):
                return module._joined("", [left, right])
            case ast.Call(ast.Attribute(ast.Constant(str() as separator), "join"), [parts]):
                return module._joined(separator, [ast.Starred(parts)])
            case ast.BinOp(ast.Constant(str() as template), ast.Mod(), parts):
                return module._filled(template, [ast.Starred(parts)])
            case ast.Call(ast.Attribute(ast.Constant(str() as template), "format"), parts, []):
                return module._filled(template, parts)
        return None

    def _joined(self, separator: str, parts: Sequence[ast.expr]) -> str | None:
        texts = self._texts(parts)
        return None if texts is None else separator.join(texts)

    def _filled(self, template: str, parts: Sequence[ast.expr]) -> str | None:
        texts = self._texts(parts)
        if texts is None or len(texts) != len(_FIELD.findall(template)):
            return None
        return _FIELD.sub(lambda _: texts.pop(0), template)

    def _texts(self, parts: Sequence[ast.expr]) -> list[str] | None:
        texts: list[str] = []
        for part in parts:
            found = self._items(part.value) if isinstance(part, ast.Starred) else [self.text(part)]
            if found is None or None in found:
                return None
            texts += map(str, found)
        return texts

    def _items(self, written: ast.expr) -> Sequence[str | None] | None:
        module, node = self.origin(written)
        match node:
            case ast.Tuple(items) | ast.List(items):
                return module._texts(items)
            case ast.Call(ast.Name("map"), [ast.Name("str"), inner]):
                return module._items(inner)
            case ast.GeneratorExp(item, [loop]) | ast.ListComp(item, [loop]):
                if not loop.ifs and ast.unparse(item) == f"str({ast.unparse(loop.target)})":
                    return module._items(loop.iter)
        return None
