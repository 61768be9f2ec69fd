"""Finds what is written as a test and is never collected."""

from __future__ import annotations

import ast
import fnmatch
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest
from _pytest.pathlib import fnmatch_ex

from shardgate_compat.audit.prediction import function_of
from shardgate_compat.audit.reach import closure_of
from shardgate_compat.audit.record import IGNORED, SHADOWED, Entry
from shardgate_compat.audit.source import (
    Function,
    definition,
    has_check,
    loaded,
    name_of,
    parsed,
    quoted,
    unwrapped,
)

_Definition = Function | ast.ClassDef


class Inventory:
    """The entries have absolute paths, and names that start with ``::``."""

    def __init__(self, config: pytest.Config, items: Sequence[pytest.Item], files: Collection[Path]) -> None:
        self._config, self._files = config, files
        self._imported = {str(space.get("__file__")) for space in loaded().values()}
        #: The definitions that some collected test runs, and the names of the classes that it inherits from.
        self._live: set[ast.AST | None] = set()
        self._bases: set[str] = set()
        self._names = {(item.path, getattr(item, "originalname", item.name)) for item in items}
        for function in {id(test): test for item in items for test in unwrapped(function_of(item))}.values():
            self._add(function, 0)
        for owner in {getattr(item, "cls", None) for item in items}:
            self._bases.update(base.__name__ for base in getattr(owner, "__mro__", ()))

    def _add(self, function: Any, depth: int) -> None:
        for layer in unwrapped(function):
            self._live.add(definition(layer.__code__))
            # Not every decorator says what it wraps.
            for inner in closure_of(layer).values() if depth < 3 else ():
                if type(inner) is type(layer):
                    self._add(inner, depth + 1)

    def in_module(self, file: Path, module: Any) -> Iterator[Entry]:
        """Of a module that pytest has collected."""
        tree = parsed(str(file))
        if tree is None or vars(module).get("__test__") is False:
            return
        for name, node, reason, cause in self._missing(tree.body, file, module, _read_names(tree)):
            yield Entry(f"::{name}", "absent", reason, str(file), node.lineno, cause)

    def in_other_file(self, file: Path) -> Iterator[Entry]:
        """Of a file that pytest passed over. A script that a test names is not meant to be collected."""
        if str(file) in self._imported or file.name == "conftest.py" or "test" not in _text(file).lower():
            return
        tree = parsed(str(file)) or ast.Module([], [])
        tests = [
            node
            for node in tree.body
            if isinstance(node, _Definition) and self._is_named_test(node) and self._checks(node)
            if node.name not in _read_names(tree)
        ]
        if tests and not self._is_elsewhere(r"\b", file.stem, file):
            patterns = " or ".join(self._config.getini("python_files"))
            reason = f"the file holds tests, and its name does not match {patterns}"
            yield Entry("", "absent", reason, str(file), tests[0].lineno)

    def in_ignored(self, path: Path) -> Iterator[Entry]:
        """Of a file or folder that pytest is told to ignore. It is read, and never imported."""
        if path.is_dir():
            patterns = self._config.getini("norecursedirs")
            if not (
                path.is_symlink()
                or (path / "pyvenv.cfg").exists()
                or any(fnmatch_ex(p, path) for p in patterns)
            ):
                for inner in sorted(path.glob("*")):
                    yield from self.in_ignored(inner)
            return
        is_test_file = any(fnmatch_ex(pattern, path) for pattern in self._config.getini("python_files"))
        if path.suffix == ".py" and is_test_file and (tree := parsed(str(path))):
            reason = "its file is ignored, by --ignore, collect_ignore or a hook"
            for name, line in self._written_tests(tree.body):
                yield Entry(f"::{name}", "absent", reason, str(path), line, IGNORED)

    def _written_tests(self, body: Sequence[ast.stmt]) -> Iterator[tuple[str, int]]:
        for node, _ in _definitions(body):
            if isinstance(node, Function) and self._tests_in(node):
                yield node.name, node.lineno
            elif isinstance(node, ast.ClassDef) and (self._is_named_test(node) or node.bases):
                inner = list(self._written_tests(node.body))
                yield from ((f"{node.name}::{name}", line) for name, line in inner)
                if not inner and node.bases and self._is_named_test(node):  # It inherits its tests.
                    yield node.name, node.lineno

    def _missing(
        self, body: Sequence[ast.stmt], file: Path, holder: Any, read: Collection[str]
    ) -> Iterator[tuple[str, _Definition, str, str]]:
        for node, condition in _definitions(body):
            tests = self._tests_in(node)
            if not tests:
                continue
            if any(test in self._live for test in tests):
                inner = (
                    self._nested(node)
                    if isinstance(node, Function)
                    else self._missing(node.body, file, vars(holder).get(node.name) if holder else None, read)
                )
                yield from ((f"{node.name}::{name}", *rest) for name, *rest in inner)  # type: ignore[misc]
                continue
            later = (other for other in body if isinstance(other, _Definition) and other.lineno > node.lineno)
            namesake = next((other for other in later if other.name == node.name), None)
            found = getattr(holder, "__dict__", {}).get(node.name, _ABSENT)
            if namesake and not condition and self._is_named_test(node):
                yield node.name, node, f"line {namesake.lineno} defines the same name again", SHADOWED
            elif reason := self._why(node, found, condition, file, read):
                yield node.name, node, reason, ""

    def _why(self, node: _Definition, found: Any, condition: str, file: Path, read: Collection[str]) -> str:
        """Why a definition of which no test is live counts as lost. Empty if it does not."""
        if condition:
            is_lost = found is _ABSENT and self._is_named_test(node) and "__main__" not in condition
            return f"it is defined under `{condition}`" if is_lost else ""
        # What is used, switched off or replaced by a decorator's own tests is meant to be as it is.
        if node.name in read or found is None or getattr(found, "__test__", True) is False:
            return ""
        if isinstance(node, Function):
            is_lost = (
                (file, node.name) not in self._names and not node.decorator_list and found is not _ABSENT
            )
            return "its name is bound to something else" if is_lost and not callable(found) else ""
        if node.name in self._bases or self._is_elsewhere(r"class \w+\([^)]*\b", node.name, file):
            return ""
        if found is _ABSENT:
            return "the class is removed from its module, and no test is made from it"
        if not self._is_named_test(node):
            is_test_like = "test" in node.name.lower() or not node.bases
            if is_test_like and self._checks(node):
                patterns = " or ".join(self._config.getini("python_classes"))
                return f"the class is no TestCase, is not named {patterns}, and no test inherits from it"
            return ""
        is_plain = isinstance(found, type) and not hasattr(found, "assertEqual")
        for name in ("__init__", "__new__") if is_plain else ():
            if getattr(found, name) is not getattr(object, name):
                return f"pytest passes over a class with {name}"
        is_abstract = getattr(found, "__abstractmethods__", None)
        return "the class is abstract, and no test inherits from it" if is_abstract else ""

    def _nested(self, test: Function) -> Iterator[tuple[str, _Definition, str, str]]:
        for node in test.body:
            is_plain = isinstance(node, Function) and not node.decorator_list and self._is_named_test(node)
            if isinstance(node, Function) and is_plain and node.name not in _read_names(test):
                yield node.name, node, "it is defined inside another test, which never calls it", ""

    def _is_elsewhere(self, before: str, name: str, file: Path) -> bool:
        """Whether `name` follows the pattern `before` in another file, which this job may not collect."""
        texts = (_text(other) for other in self._files if other != file)
        # The plain search is many times faster, and rules out nearly all.
        return any(name in text and re.search(rf"{before}{re.escape(name)}\b", text) for text in texts)

    def _checks(self, node: _Definition) -> bool:
        return any(has_check(statement) for test in self._tests_in(node) for statement in test.body)

    def _tests_in(self, node: _Definition) -> list[Function]:
        if isinstance(node, ast.ClassDef):
            return [test for inner, _ in _definitions(node.body) for test in self._tests_in(inner)]
        is_fixture = any(
            "fixture" in name_of(decorator) or name_of(decorator) == "property"
            for decorator in node.decorator_list
        )
        return [node] if self._is_named_test(node) and not is_fixture else []

    def _is_named_test(self, node: _Definition) -> bool:
        is_class = isinstance(node, ast.ClassDef)
        if isinstance(node, ast.ClassDef) and any("TestCase" in name_of(base) for base in node.bases):
            return True
        patterns = self._config.getini("python_classes" if is_class else "python_functions")
        return any(
            node.name.startswith(pattern) or fnmatch.fnmatchcase(node.name, pattern) for pattern in patterns
        )


_ABSENT = object()


def _definitions(body: Sequence[ast.stmt], condition: str = "") -> Iterator[tuple[_Definition, str]]:
    """Each with the condition that it stands under, if any."""
    for node in body:
        if isinstance(node, _Definition):
            yield node, condition
        elif isinstance(node, ast.If):
            yield from _definitions([*node.body, *node.orelse], condition or f"if {quoted(node.test)}")


@functools.cache
def _read_names(tree: ast.AST) -> frozenset[str]:
    """The names that are used other than as a base class or to make tests from."""
    idle = {base for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases}
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    idle.update(
        argument for call in calls if name_of(call).startswith("instantiate_") for argument in call.args
    )
    return frozenset(
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node not in idle
    )


@functools.cache
def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
